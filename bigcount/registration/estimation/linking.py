"""Match each section with its reference and its neighbours, and decide which of the matches to believe."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from bigcount.blockwise.checkpoint import Arrays
from bigcount.errors import BigcountError
from bigcount.registration.estimation import matching
from bigcount.registration.estimation.affines import scale_of
from bigcount.registration.estimation.matching import Match
from bigcount.registration.estimation.picture import Picture
from bigcount.registration.estimation.tasks import Tasks
from bigcount.registration.section import Section
from bigcount.registration.spline import Floats
from bigcount.registration.stack import Stack

#: Unrelated images score about 0.05, or up to 0.14 if their outlines are alike. Neighbours score from 0.13 in
#: different stains to 0.85 in the same. So a match must also reach a share of what is usual in its stack.
CHANCE, _SHARE = 0.1, 0.35
_REACH = 3  # sections to either side of a poor match, among which better ones are sought
_SHORT = 8  # in a stack no longer, too few matches say what is usual, so all within reach are tried
_FAINT = 0.15  # of the usual contrast
_SCALE_SAMPLES = 3
_READ_AT = 2 * matching.FINEST


@dataclass(frozen=True)
class Links:
    """All by the sections' planes."""

    neighbours: dict[tuple[int, int], Match]  #: from the first plane's section to the later one's
    references: dict[int, Match]  #: from the reference to the section; only those to be believed
    least: float  #: the score from which a match between sections is believed
    centres: dict[int, Floats]  #: of the tissue, in each section that is not blank


def link(tasks: Tasks, stack: Stack) -> Links:
    sections = {z: section for z, section in enumerate(stack.sections) if section}
    planes = list(sections)

    def match_all(pairs: list[tuple[int, int]]) -> list[Arrays]:
        return tasks.map("Matching sections", _match, [(sections[a], sections[b], 1.0) for a, b in pairs])

    # Each section is looked at as it is matched.
    pairs = list(itertools.pairwise(planes))
    found = dict(zip(pairs, match_all(pairs), strict=True))
    looks = {z: look for pair, arrays in found.items() for z, look in zip(pair, arrays["looks"], strict=True)}
    blank = _blank({z: float(look[2]) for z, look in looks.items()}, {pair: _as_match(a) for pair, a in found.items()})
    planes = [z for z in planes if z not in blank]
    if not planes:
        raise BigcountError("Every section is blank; check that these are the right files.")
    across = [pair for pair in itertools.pairwise(planes) if pair not in found]
    found |= zip(across, match_all(across), strict=True)
    neighbours = {pair: _as_match(found[pair]) for pair in itertools.pairwise(planes)}
    least = _least(neighbours)
    poor = [i for i, match in enumerate(neighbours.values()) if match.score < least or len(planes) <= _SHORT]
    spans = {(a, b) for i in poor for a in range(i + 1 - _REACH, i + 1) for b in range(i + 1, a + _REACH + 1)}
    bridges = [(planes[a], planes[b]) for a, b in sorted(spans) if a >= 0 and a + 1 < b < len(planes)]
    neighbours |= zip(bridges, map(_as_match, match_all(bridges)), strict=True)
    centres = {z: looks[z][:2] for z in planes}
    return Links(neighbours, _match_references(tasks, stack, planes), _least(neighbours), centres)


def _blank(contrasts: dict[int, float], matches: dict[tuple[int, int], Match]) -> set[int]:
    """Return the sections that show far less than most do, unless good matches join them to one that shows more."""
    usual = float(np.quantile(list(contrasts.values()), 0.75))
    faint = {z for z, contrast in contrasts.items() if contrast <= _FAINT * usual}
    scores = [match.score for pair, match in matches.items() if faint.isdisjoint(pair)]
    good = [pair for pair, match in matches.items() if match.score > max(CHANCE, np.median(scores or [0]) / 2)]
    for pair in (*good, *reversed(good)):
        if not faint.issuperset(pair):
            faint -= set(pair)
    return faint


def _least(matches: dict[tuple[int, int], Match]) -> float:
    best: dict[int, float] = {}
    for pair, match in matches.items():
        best |= {z: max(best.get(z, 0), match.score) for z in pair}
    return _threshold(list(best.values()))


def _threshold(scores: list[float]) -> float:
    return max(CHANCE, _SHARE * float(np.median(scores or [0])))


def _match_references(tasks: Tasks, stack: Stack, planes: list[int]) -> dict[int, Match]:
    if not stack.references:
        return {}
    pairs = [(stack.references[z], stack.sections[z]) for z in planes]
    some = sorted({len(pairs) * (i + 1) // (_SCALE_SAMPLES + 1) for i in range(_SCALE_SAMPLES)})
    trials = map(_as_match, tasks.map("Finding the references' scale", _match, [(*pairs[i], None) for i in some]))
    scale = scale_of(max(trials, key=lambda trial: trial.score).affine)
    matches = list(map(_as_match, tasks.map("Matching references", _match, [(*pair, scale) for pair in pairs])))
    least = _threshold([match.score for match in matches])
    return {z: match for z, match in zip(planes, matches, strict=True) if match.score >= least}


def _match(device: torch.device, fixed: Section, moving: Section, scale: float | None) -> Arrays:
    one, other = Picture(fixed, _READ_AT, device), Picture(moving, _READ_AT, device)
    found = matching.match(one, other, scale) if scale else matching.find_scale(one, other)
    looks = [[*picture.tissue[0], picture.contrast] for picture in (one, other)]
    return {"affine": found.affine, "score": np.array([found.score]), "looks": np.array(looks)}


def _as_match(arrays: Arrays) -> Match:
    return Match(arrays["affine"], arrays["score"].item())
