"""What an audit tells its user: the sample to mark, and then the corrected total."""

from __future__ import annotations

import os
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.auditing.estimator import ESTIMATOR, Tally
from bigcount.auditing.sample import FORMAT_VERSION, Sample
from bigcount.auditing.sampling import BRIGHT, MOST_BOXES, STRATA

_MARGINS = (0.2, 0.1, 0.05, 0.03, 0.02, 0.01)


def command(out: Path, options: str) -> str:
    folder = subprocess.list2cmdline([out]) if os.name == "nt" else shlex.quote(str(out))
    return f"bigcount audit {folder} {options}"


def scoring_command(out: Path) -> str:
    return command(out, "--marks audit-marks.json")


@dataclass(frozen=True)
class AuditPage:
    path: Path
    boxes: int
    detections: int  #: in those boxes
    census: bool  #: the boxes fill the volume
    seed: int

    @property
    def summary(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self), "path": str(self.path)}

    def __str__(self) -> str:
        return (
            f"{_boxes(self.boxes)} with {self.detections:,} detections"
            f"{', which is the whole volume' if self.census else f', drawn with seed {self.seed}'}.\n"
            f"1. Open {self.path} in a browser, and check the boxes.\n"
            '2. Press "Save marks" there.\n'
            f"3. Give the saved file to: {scoring_command(self.path.parent)}"
        )


@dataclass(frozen=True)
class Audit:
    total: int  #: the corrected count
    interval: tuple[int, int]  #: of 95%
    precision: float | None
    recall: float | None
    summary: dict[str, Any] = field(repr=False)  #: the content of ``audit.json``
    _out: Path = field(repr=False)

    @classmethod
    def of(cls, sample: Sample, tally: Tally, out: Path) -> Audit:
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
        rows = [
            ("Counted", f"{summary['count']:,}"),
            ("Corrected", f"{self.total:,}"),
            ("95% interval", "none needed: the whole volume was checked" if summary["census"] else interval),
            ("Precision", "-" if self.precision is None else f"{self.precision:.3f}"),
            ("Recall", "-" if self.recall is None else f"{self.recall:.3f}"),
            (
                "Checked",
                "{boxes_done:,} of {0}: {found:,} detections, {false:,} false, {missed:,} missed".format(
                    _boxes(summary["boxes_drawn"]), **summary
                ),
            ),
            *([] if summary["census"] else [("Method", ESTIMATOR)]),
            *((f"For ±{each['margin']:.0%}", self._way_to(each["more_boxes"])) for each in summary["tighter"]),
            *self._caveat(),
        ]
        return "\n".join(f"{label:<14}{text}" for label, text in rows)

    def _way_to(self, more: int | None) -> str:
        if more is None:
            return f"more than the {MOST_BOXES:,} boxes that a page holds"
        boxes = self.summary["boxes_done"] + more
        way = "the page has them" if boxes <= self.summary["boxes_drawn"] else command(self._out, f"--boxes {boxes}")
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
