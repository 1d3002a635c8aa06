"""The two steps of an audit: draw a sample to mark, and score the marks."""

from __future__ import annotations

import logging
import os
import shlex
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.auditing import sampling
from bigcount.auditing.estimator import ESTIMATOR, FEWEST_BOXES, Tally, read_marks
from bigcount.auditing.page import brightness, make_page, with_context
from bigcount.auditing.sampling import BRIGHT, FORMAT_VERSION, MOST_BOXES, STRATA, Design, Keys, Sample
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, as_lengths, per_axis
from bigcount.io.output import AUDIT_PAGE, AUDIT_RESULT, OutputFolder, summary_text
from bigcount.results.result import Result, load_stored
from bigcount.text import Progress, show, title, tracked

_MARGINS = (0.2, 0.1, 0.05, 0.03, 0.02, 0.01)
_SAMPLE, _WRITTEN = "audit-sample", "audited"
_SCORING = "--marks audit-marks.json"
logger = logging.getLogger("bigcount")


def draw_audit(
    out: Result | str | os.PathLike[str],
    *,
    source: Any = None,
    boxes: int | None = None,
    more: int | None = None,
    seed: int | None = None,
    diameter: PerAxis | None = None,
    progress: Progress = False,
) -> AuditPage:
    """Draw a random sample of boxes from a count, and write the page for marking them into its folder.

    Parameters
    ----------
    out
        The folder of a count, or a ``Result`` that has one.
    source
        The counted image, if it has moved or was an array.
    boxes, more
        The sample's size, or how many boxes to add. A sample never shrinks and keeps its boxes, so marks stay valid.
    seed
        Another seed starts a new sample. By default it is that of the earlier one, or 0.
    diameter, progress
        As for ``count``. The diameter sizes the boxes, and is by default the count's.
    """
    if boxes is not None and more is not None:
        raise BigcountError("--boxes and --more both set the size of the sample; give only one of them.")
    if boxes is not None and boxes < FEWEST_BOXES:
        raise BigcountError(f"--boxes {boxes} is too few for an estimate; give {FEWEST_BOXES} or more.")
    if more is not None and more < 1:
        raise BigcountError(f"--more must be 1 or more, not {more}.")
    result = load_stored(out)
    out = result.folder.path
    volume, whole, count = result.open_image(source), Box.spanning(result.summary["box"]), result.summary["count"]
    with result.folder.locked() as output, sampling.spooled(sampling.read_positions(result), output.work) as positions:
        output.require_replaceable(out / AUDIT_PAGE, _WRITTEN)
        if source is None and (stamp := output.cache.get("stamp")) and stamp != result.open_image(boxed=True).stamp():
            raise BigcountError(
                f"{volume.name} has been changed or touched since it was counted; run the same count again, "
                "or name it with --input if its voxels are the same."
            )
        run, earlier = sampling.fingerprint(result, positions), _load_sample(output)
        earlier = earlier if earlier and earlier.run == run else None
        seed = int(seed) if seed is not None else earlier.seed if earlier else 0
        voxels = earlier.diameter if earlier and diameter is None else _diameter(result, diameter)

        grid = sampling.choose_grid(whole, voxels, positions, count)
        design = Design.of(grid, sampling.find_layers(grid, positions), count)
        kept = earlier.boxes if earlier and (earlier.seed, earlier.across) == (seed, grid.across) else []
        size = _size(design, len(kept), boxes, more)
        logger.info("Boxes     %s of about %s voxels", f"{len(grid):,}", show(grid.boxes(np.zeros(1, int))[0].shape))

        def brightness_of(far: Keys) -> list[float]:
            searched = tracked(grid.boxes(far), progress, "Searching empty space", len(far), " boxes")
            return [brightness(volume, box, voxels) for box in searched]

        drawn = grid.boxes(
            sampling.draw(grid, sampling.find_layers(grid, positions), design, size, seed, brightness_of)
        )
        if drawn[: len(kept)] != kept:
            raise BigcountError(
                f"{volume.name} is not the image that the sample in {out} was drawn from; "
                "give that with --input, or start anew with another --seed."
            )
        views = with_context(drawn, voxels, whole)
        found = sampling.find_detections(positions, whole, drawn + views)
        ids = [[each.id for each in detections] for detections in found[:size]]
        sample = Sample(run, seed, voxels, grid.across, design, drawn, ids)
        about = {
            "name": title(volume.source, volume.well, volume.scene, volume.timepoint),
            "count": count,
            "spacing_um": result.summary["spacing_um"],
            "command": _command(out, _SCORING),
        }
        page = make_page(volume, sample, tracked(views, progress, "Reading", size, " boxes"), found[size:], about)
        _write_text(output, AUDIT_PAGE, page)
        output.cache.set(_SAMPLE, {"format_version": FORMAT_VERSION, **asdict(sample)})
    return AuditPage(out / AUDIT_PAGE, size, sum(map(len, ids)), size == len(grid), seed)


def score_audit(out: Result | str | os.PathLike[str], marks: str | os.PathLike[str]) -> Audit:
    """Correct a count by the marks that its audit page saved, and write ``audit.json`` into its folder.

    Parameters
    ----------
    out, marks
        What ``draw_audit`` was given, and the file from the page's "Save marks".
    """
    result = load_stored(out)
    out = result.folder.path
    with result.folder.locked() as output:
        if not (sample := _load_sample(output)):
            raise BigcountError(f"No sample has been drawn in {out}; first run `{_command(out)}`.")
        if sample.run != sampling.fingerprint(result, sampling.read_positions(result)):
            raise BigcountError(
                f"The count in {out} has changed since its sample was drawn; "
                "repeat the earlier count, or draw and mark a new sample."
            )
        audit = Audit.of(sample, read_marks(Path(marks), sample), out)
        _write_text(output, AUDIT_RESULT, summary_text(audit.summary))
    return audit


def _load_sample(output: OutputFolder) -> Sample | None:
    saved = output.cache.get(_SAMPLE)
    return Sample.from_dict(saved) if saved and saved["format_version"] == FORMAT_VERSION else None


def _write_text(output: OutputFolder, name: str, text: str) -> None:
    with output.deriving(output.path / name, _WRITTEN) as draft:
        draft.write_bytes(text.encode())


def _diameter(result: Result, given: PerAxis | None) -> Lengths:
    if given is not None:
        return as_lengths(np.divide(per_axis("--diameter", given), result.summary["spacing_um"] or 1))
    if not result.summary["diameter_voxels"]:
        raise BigcountError(f"The count in {result.path} has no size of a nucleus; give one with --diameter.")
    return as_lengths(result.summary["diameter_voxels"])


def _size(design: Design, kept: int, boxes: int | None, more: int | None) -> int:
    size = min(boxes or (kept or max(design.default_boxes, FEWEST_BOXES)) + (more or 0), sum(design.sizes))
    if size > MOST_BOXES:
        raise BigcountError(f"A page holds at most {MOST_BOXES} boxes, not {size}; ask for fewer.")
    if size < kept:
        logger.warning("The sample keeps its %d boxes, which may have marks; you can stop marking at any box.", kept)
    return max(size, kept)


def _command(out: Path, *options: str) -> str:
    folder = subprocess.list2cmdline([out]) if os.name == "nt" else shlex.quote(str(out))
    return " ".join(["bigcount audit", folder, *options])


@dataclass(frozen=True)
class AuditPage:
    """What ``draw_audit`` returns. It prints as the next steps to take."""

    path: Path  #: of the page
    boxes: int
    detections: int  #: in those boxes
    census: bool  #: the boxes fill the volume
    seed: int

    @property
    def summary(self) -> dict[str, Any]:
        """The fields by name, as ``--json`` prints them."""
        return {"format_version": FORMAT_VERSION, **vars(self), "path": str(self.path)}

    def __str__(self) -> str:
        return (
            f"{_boxes(self.boxes)} with {self.detections:,} detections"
            f"{', which is the whole volume' if self.census else f', drawn with seed {self.seed}'}.\n"
            f"1. Open {self.path} in a browser, and check the boxes.\n"
            '2. Press "Save marks" there.\n'
            f"3. Give the saved file to: {_command(self.path.parent, _SCORING)}"
        )


@dataclass(frozen=True)
class Audit:
    """What ``score_audit`` returns: the corrected count with its interval. It prints as a table."""

    total: int  #: the corrected count
    interval: tuple[int, int]  #: of 95%
    precision: float | None
    recall: float | None
    summary: dict[str, Any] = field(repr=False)  #: the content of ``audit.json``
    _out: Path = field(repr=False)

    @classmethod
    def of(cls, sample: Sample, tally: Tally, out: Path) -> Audit:
        """Estimate the total from what was marked in a sample of the count in ``out``."""
        design, result, done = sample.design, tally.estimate(), len(tally.found)
        strata = design.order(done)
        seen = {"boxes_done": np.ones(done, int), "found": tally.found, "false": tally.false, "missed": tally.missed}
        tighter = [margin for margin in _MARGINS if margin < round(result.margin or 0, 3)][:2]
        needed = {margin: tally.boxes_for(margin) for margin in tighter}
        summary = {
            "format_version": FORMAT_VERSION,
            "count": design.count,
            "total": round(result.total),
            "interval": [result.low, result.high],
            "margin": result.margin,
            "precision": result.precision,
            "recall": result.recall,
            "census": done == sum(design.sizes),
            "estimator": ESTIMATOR,
            "boxes_drawn": len(sample.boxes),
            **{key: int(values.sum()) for key, values in seen.items()},
            "tighter": [{"margin": margin, "more_boxes": boxes and boxes - done} for margin, boxes in needed.items()],
            "strata": [
                {"name": name, "boxes": size} | {key: int(values[strata == at].sum()) for key, values in seen.items()}
                for at, (name, size) in enumerate(zip(STRATA, design.sizes, strict=True))
            ],
            "run": sample.run,
            "sample": sample.name,
            "seed": sample.seed,
        }
        return cls(round(result.total), (result.low, result.high), result.precision, result.recall, summary, out)

    def __str__(self) -> str:
        summary = self.summary
        margin = f" (±{summary['margin']:.1%})" if summary["margin"] else ""
        interval = f"{self.interval[0]:,} to {self.interval[1]:,}{margin}"
        checked = "{boxes_done:,} of {0}: {found:,} detections, {false:,} false, {missed:,} missed"
        rows = [
            ("Counted", f"{summary['count']:,}"),
            ("Corrected", f"{self.total:,}"),
            ("95% interval", "none needed: the whole volume was checked" if summary["census"] else interval),
            ("Precision", "-" if self.precision is None else f"{self.precision:.3f}"),
            ("Recall", "-" if self.recall is None else f"{self.recall:.3f}"),
            ("Checked", checked.format(_boxes(summary["boxes_drawn"]), **summary)),
            *([] if summary["census"] else [("Method", ESTIMATOR)]),
            *((f"For ±{each['margin']:.0%}", self._way_to(each["more_boxes"])) for each in summary["tighter"]),
            *self._caveat(),
        ]
        return "\n".join(f"{label:<14}{text}" for label, text in rows)

    def _way_to(self, more: int | None) -> str:
        if more is None:
            return f"more than the {MOST_BOXES:,} boxes that a page holds"
        boxes = self.summary["boxes_done"] + more
        way = "the page has them" if boxes <= self.summary["boxes_drawn"] else _command(self._out, f"--boxes {boxes}")
        return f"about {more:,} more {'box' if more == 1 else 'boxes'}: {way}"

    def _caveat(self) -> list[tuple[str, str]]:
        strata = self.summary["strata"]
        far, done, missed = (sum(each[key] for each in strata[BRIGHT:]) for key in ("boxes", "boxes_done", "missed"))
        if missed or done == far or not self.summary["count"]:
            return []
        share = far / sum(each["boxes"] for each in strata)
        return [
            ("Assumed", f"no tissue was missed whole in the {share:.1%} of the volume that is far from any detection;"),
            ("", f"the {_boxes(done)} checked there held no nucleus"),
        ]


def _boxes(many: int) -> str:
    return f"{many:,} {'box' if many == 1 else 'boxes'}"
