"""Read the file of marks that the page saves, and check it against the sample."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.auditing.estimator import FEWEST_BOXES, Tally
from bigcount.auditing.sampling import FORMAT_VERSION, Sample
from bigcount.errors import BigcountError
from bigcount.geometry import Box

logger = logging.getLogger("bigcount")

FORMAT = "bigcount audit marks"
_SAVE_AGAIN = 'press "Save marks" in the audit page, and give that file'
_LARGEST_BYTES = 2**26


def read_marks(path: Path, sample: Sample) -> Tally:
    """Tally the finished boxes up to the first unfinished one.

    People put off hard boxes, so those after a gap are no random sample.
    """
    try:
        finished = _finished(path, _load(path, sample), sample)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BigcountError(f"{path} is damaged, cut short or no file of marks; {_SAVE_AGAIN}.") from error
    usable, fewest = min(set(range(len(finished) + 1)) - set(finished)), min(FEWEST_BOXES, len(sample.boxes))
    if usable < fewest:
        raise BigcountError(
            f"Box {usable + 1} is not done in {path}, and an estimate needs at least boxes 1 to {fewest}; "
            "finish those, and save the marks again."
        )
    if usable < len(finished):
        logger.warning(
            "Box %d is not done, so the %d done after it are left out: skipping boxes would bias the sample.",
            usable + 1,
            len(finished) - usable,
        )
    return Tally(sample.design, *np.array([finished[at] for at in range(usable)]).T)


def _load(path: Path, sample: Sample) -> Any:
    if not path.is_file():
        raise BigcountError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; {_SAVE_AGAIN}.")
    with path.open("rb") as file:
        marks = json.loads(file.read(_LARGEST_BYTES))
    if marks["format"] != FORMAT:
        raise ValueError("format")
    if marks["format_version"] > FORMAT_VERSION:
        raise BigcountError(f"{path} was saved by the page of a newer bigcount; upgrade bigcount to use it.")
    if marks["run"] != sample.run:
        raise BigcountError(
            f"{path} holds marks on another count, whose image or detections differ; give the folder of that count."
        )
    if marks["sample"] != sample.name:
        seed = int(marks["seed"])
        option = "the --diameter that it had" if seed == sample.seed else f"--seed {seed}"
        raise BigcountError(f"{path} holds marks on another sample of this count; draw that again with {option}.")
    return marks["boxes"]


def _finished(path: Path, entries: Any, sample: Sample) -> dict[int, tuple[int, int, int]]:
    """Return the numbers of found, false and missed nuclei in each finished box."""
    numbers = [entry["box"] for entry in entries]
    if len(set(numbers)) < len(numbers) or not all(type(number) is int and number > 0 for number in numbers):
        raise ValueError("box")
    if (last := max(numbers, default=0)) > len(sample.boxes):
        raise BigcountError(
            f"{path} has marks in box {last} of a sample of {len(sample.boxes)}; first extend it with --boxes {last}."
        )
    finished = {}
    for entry in entries:
        box, ids = sample.boxes[entry["box"] - 1], sample.ids[entry["box"] - 1]
        if tuple(entry["start"]) != box.start or not set(entry["false"]) <= set(ids):
            raise BigcountError(f"The marks of box {entry['box']} in {path} do not fit that box; {_SAVE_AGAIN}.")
        if not isinstance(entry["done"], bool):
            raise TypeError("done")
        missed = sum(_holds(box, voxel) for voxel in entry["missed"])
        if entry["done"]:
            finished[entry["box"] - 1] = len(ids), len(set(entry["false"])), missed
    return finished


def _holds(box: Box, voxel: list[int]) -> bool:
    if not all(type(at) is int for at in voxel):
        raise TypeError("missed")
    return sum(start <= at < stop for at, (start, stop) in zip(voxel, box.spans, strict=True)) == 3
