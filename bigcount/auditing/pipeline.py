"""The two steps of an audit: draw a sample to mark, and score the marks."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bigcount.auditing import folder
from bigcount.auditing.detections import find_detections, fingerprint, read_positions, spooled
from bigcount.auditing.estimator import FEWEST_BOXES
from bigcount.auditing.grid import Keys, choose_grid, find_layers
from bigcount.auditing.marks import read_marks
from bigcount.auditing.outcome import Audit, AuditPage, command, scoring_command
from bigcount.auditing.page import make_page, with_context
from bigcount.auditing.pictures import brightness
from bigcount.auditing.sample import Sample
from bigcount.auditing.sampling import MOST_BOXES, Design, draw
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, as_lengths, per_axis, show
from bigcount.io.counted import Counted
from bigcount.io.reopen import reopen
from bigcount.io.results import AUDIT_PAGE, AUDIT_RESULT, claim, summary_text
from bigcount.report.wording import title

logger = logging.getLogger("bigcount")


def draw_audit(
    out: str | os.PathLike[str],
    *,
    source: Any = None,
    boxes: int | None = None,
    more: int | None = None,
    seed: int | None = None,
    diameter: PerAxis | None = None,
    progress: bool = False,
) -> AuditPage:
    """Draw a random sample of boxes from the count in ``out``, and write the page for marking them there.

    ``source`` is the counted image, if it has moved or was an array. ``boxes`` is the sample's size, and ``more``
    adds to it. A sample never shrinks, and keeps its boxes as it grows, so marks stay valid.
    """
    if boxes is not None and more is not None:
        raise BigcountError("--boxes and --more both set the size of the sample; give only one of them.")
    if boxes is not None and boxes < FEWEST_BOXES:
        raise BigcountError(f"--boxes {boxes} is too few for an estimate; give {FEWEST_BOXES} or more.")
    if more is not None and more < 1:
        raise BigcountError(f"--more must be 1 or more, not {more}.")
    counted = Counted.open(out := Path(out))
    volume, whole, count = reopen(counted, source), Box.spanning(counted.summary["box"]), counted.summary["count"]
    bar = functools.partial(tqdm, unit=" boxes", disable=not progress)
    with claim(out) as output, spooled(read_positions(counted), output.work) as positions:
        folder.require_replaceable(output, AUDIT_PAGE)
        if source is None and (stamp := output.recall("stamp")) and stamp != reopen(counted, boxed=True).stamp():
            raise BigcountError(
                f"{volume.name} has been changed or touched since it was counted; run the same count again, "
                "or name it with --input if its voxels are the same."
            )
        run, earlier = fingerprint(counted, positions), folder.recall_sample(output)
        earlier = earlier if earlier and earlier.run == run else None
        seed = int(seed) if seed is not None else earlier.seed if earlier else 0
        voxels = earlier.diameter if earlier and diameter is None else _diameter(counted, diameter)

        grid = choose_grid(whole, voxels, positions, count)
        design = Design.of(grid, find_layers(grid, positions), count)
        kept = earlier.boxes if earlier and (earlier.seed, earlier.across) == (seed, grid.across) else []
        size = _size(design, len(kept), boxes, more)
        logger.info("Boxes     %s of about %s voxels", f"{len(grid):,}", show(grid.boxes(np.zeros(1, int))[0].shape))

        def light(far: Keys) -> list[float]:
            return [brightness(volume, box, voxels) for box in bar(grid.boxes(far), "Searching empty space")]

        drawn = grid.boxes(draw(grid, find_layers(grid, positions), design, size, seed, light))
        if drawn[: len(kept)] != kept:
            raise BigcountError(
                f"{volume.name} is not the image that the sample in {out} was drawn from; "
                "give that with --input, or start anew with another --seed."
            )
        views = with_context(drawn, voxels, whole)
        found = find_detections(positions, whole, drawn + views)
        ids = [[each.id for each in detections] for detections in found[:size]]
        sample = Sample(run, seed, voxels, grid.across, design, drawn, ids)
        about = {
            "name": title(volume.source, volume.well, volume.scene, volume.timepoint),
            "count": count,
            "spacing_um": counted.summary["spacing_um"],
            "command": scoring_command(out),
        }
        folder.write_own(output, AUDIT_PAGE, make_page(volume, sample, bar(views, "Reading"), found[size:], about))
        folder.note_sample(output, sample)
    return AuditPage(out / AUDIT_PAGE, size, sum(map(len, ids)), size == len(grid), seed)


def score_audit(out: str | os.PathLike[str], marks: str | os.PathLike[str]) -> Audit:
    """Correct the count in ``out`` by the marks that its audit page saved, and write ``audit.json`` there."""
    counted = Counted.open(out := Path(out))
    with claim(out) as output:
        if not (sample := folder.recall_sample(output)):
            raise BigcountError(f"No sample has been drawn in {out}; first run `{command(out, '').strip()}`.")
        if sample.run != fingerprint(counted, read_positions(counted)):
            raise BigcountError(
                f"The count in {out} has changed since its sample was drawn; "
                "repeat the earlier count, or draw and mark a new sample."
            )
        audit = Audit.of(sample, read_marks(Path(marks), sample), out)
        folder.write_own(output, AUDIT_RESULT, summary_text(audit.summary))
    return audit


def _diameter(counted: Counted, given: PerAxis | None) -> Lengths:
    if given is not None:
        return as_lengths(np.divide(per_axis("--diameter", given), counted.summary["spacing_um"] or 1))
    if not counted.summary["diameter_voxels"]:
        raise BigcountError(f"The count in {counted.folder} has no size of a nucleus; give one with --diameter.")
    return as_lengths(counted.summary["diameter_voxels"])


def _size(design: Design, kept: int, boxes: int | None, more: int | None) -> int:
    size = min(boxes or (kept or max(design.default_boxes, FEWEST_BOXES)) + (more or 0), sum(design.sizes))
    if size > MOST_BOXES:
        raise BigcountError(f"A page holds at most {MOST_BOXES} boxes, not {size}; ask for fewer.")
    if size < kept:
        logger.warning("The sample keeps its %d boxes, which may have marks; you can stop marking at any box.", kept)
    return max(size, kept)
