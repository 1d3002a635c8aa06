"""Count error, MAPE, precision, recall and F1: equations 7 and 8 of Han et al. One that would divide by 0 is None."""

from dataclasses import asdict, astuple, dataclass
from statistics import fmean
from typing import Any

import pandas as pd

from bigcount.geometry import Lengths

_FIGURES = ("found", "true", "count_error", "precision", "recall", "f1")


@dataclass(frozen=True)
class Score:
    """The outcome of matching found nuclei with true ones."""

    matched: int  #: true positives
    extra: int  #: false positives
    missed: int  #: false negatives
    ignored_found: int = 0  #: objects that the rule leaves out of every figure
    ignored_true: int = 0

    @property
    def found(self) -> int:
        """The number of found nuclei that count."""
        return self.matched + self.extra

    @property
    def true(self) -> int:
        """The number of true nuclei that count."""
        return self.matched + self.missed

    @property
    def count_error(self) -> float | None:
        """The count's error as a fraction of the true count, which is negative where too few were found."""
        return _ratio(self.found - self.true, self.true)

    @property
    def precision(self) -> float | None:
        """The fraction of found nuclei that match a true one."""
        return _ratio(self.matched, self.found)

    @property
    def recall(self) -> float | None:
        """The fraction of true nuclei that were found."""
        return _ratio(self.matched, self.true)

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall."""
        return _ratio(2 * self.matched, self.found + self.true)

    @property
    def summary(self) -> dict[str, Any]:
        """All figures by name."""
        return {name: getattr(self, name) for name in _FIGURES} | asdict(self)


@dataclass(frozen=True)
class Pair:
    """The score of one volume, with the names of its two sources."""

    found_in: str
    truth_in: str
    diameter_voxels: Lengths | None  #: None where the score did not depend on one
    score: Score


@dataclass(frozen=True)
class Evaluation:
    """What ``evaluate`` returns: the ``rule``, and the ``pairs`` with a score each. It prints as a table."""

    rule: str
    pairs: tuple[Pair, ...]

    @property
    def overall(self) -> Score:
        """The score of all pairs' nuclei together."""
        return Score(*map(sum, zip(*(astuple(pair.score) for pair in self.pairs), strict=True)))

    @property
    def mape(self) -> float | None:
        """The mean absolute count error, as a fraction, of the pairs that have any true nuclei."""
        errors = [abs(pair.score.count_error) for pair in self.pairs if pair.score.count_error is not None]
        return fmean(errors) if errors else None

    @property
    def summary(self) -> dict[str, Any]:
        """All figures by name, as ``--json`` prints them."""
        pairs = [
            {"found_in": pair.found_in, "truth_in": pair.truth_in, "diameter_voxels": pair.diameter_voxels}
            | pair.score.summary
            for pair in self.pairs
        ]
        return {"rule": self.rule, "mape": self.mape, "overall": self.overall.summary, "pairs": pairs}

    def __str__(self) -> str:
        rows = [_row(pair.score, None) for pair in self.pairs] + [_row(self.overall, self.mape)]
        headings = ["found", "true", "matched", "extra", "missed", "precision", "recall", "F1", "error", "MAPE"]
        table = pd.DataFrame(rows, [pair.found_in for pair in self.pairs] + ["overall"], headings)
        return "\n".join(line.rstrip() for line in table.to_string().splitlines())


def _row(score: Score, mape: float | None) -> list[object]:
    shares = ["-" if share is None else f"{share:.3f}" for share in (score.precision, score.recall, score.f1)]
    errors = ["-" if score.count_error is None else f"{score.count_error:+.1%}", "" if mape is None else f"{mape:.1%}"]
    return [score.found, score.true, score.matched, score.extra, score.missed, *shares, *errors]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
