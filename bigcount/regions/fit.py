"""Judge whether a label volume covers the same field as an image."""

import itertools
from collections.abc import Sequence

from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, show
from bigcount.io.volume import Volume

_ROUNDING = 0.01  # of a stated voxel size
_RESAMPLED = 1.5  # sizes that differ by less are more likely cropped than resampled

Sizes = Sequence[int]


def require_fit(labels: Volume, flat: bool, volume: Volume, spacing_um: Lengths | None) -> None:
    """A ``flat`` mask is judged by y and x alone."""
    first = int(flat)
    mine, whole = labels.shape[first:], volume.levels[volume.level][first:]
    steps = spacing_um and spacing_um[first:]
    # Many programs write 1 µm where they know no size.
    stated = None if mine == whole and labels.spacing_um == (1, 1, 1) else labels.spacing_um
    if stated and steps:
        own = stated[first:]
        # Labels that were drawn on the image have its file's voxel size, also where --spacing corrects that.
        if any(_same_extent(mine, own, whole, each[first:]) for each in (spacing_um, volume.spacing_um) if each):
            return
        turned = any(_same_extent(a, b, whole, steps) for a, b in zip(_turns(mine), _turns(own), strict=True))
        remedy = "give labels of the whole image, or correct the voxel size of either"
    else:
        own, turned = None, _is_turned(mine, whole, steps)
        if not turned and _in_proportion(mine, whole, steps):
            return
        remedy = "give labels of the whole image, and if they are, give both a voxel size"
    cause = "seems to have its axes in another order than" if turned else "does not cover the same field as"
    if turned:
        remedy = "save it as z, y, x" + ", or if it is, give both a voxel size" * (not own)
    raise BigcountError(
        f"{labels.name} ({_extent(mine, own)}) {cause} {volume.name} ({_extent(whole, steps)}); {remedy}."
    )


def _same_extent(mine: Sequence[float], own: Sequence[float], whole: Sizes, steps: Sequence[float]) -> bool:
    return all(
        abs(m * a - n * b) < max(a, b, _ROUNDING * n * b) for m, a, n, b in zip(mine, own, whole, steps, strict=True)
    )


def _is_turned(mine: Sizes, whole: Sizes, steps: Sequence[float] | None) -> bool:
    if mine != whole and sorted(mine) == sorted(whole):
        return True
    if _alike(mine[-2:], whole[-2:]) or _are_cubes(mine, whole, steps):
        return False
    # A few voxels are in proportion to almost anything, to within their rounding.
    return min(mine[-2:]) > 4 and (
        _alike(mine[:-3:-1], whole[-2:])
        or any(_alike(turn, whole) or _are_cubes(turn, whole, steps) for turn in _turns(mine))
    )


def _in_proportion(mine: Sizes, whole: Sizes, steps: Sequence[float] | None) -> bool:
    pairs = [sorted(pair) for pair in zip(mine, whole, strict=True)]
    if all(_whole_factor(small, large) for small, large in pairs):
        return True
    resampled = [large >= _RESAMPLED * small for small, large in pairs]
    return (resampled[-1] and _alike(mine[-2:], whole[-2:])) or (any(resampled) and _are_cubes(mine, whole, steps))


def _whole_factor(small: int, large: int) -> bool:
    return any(abs(large / factor - small) < 1 for factor in (large // small, large // small + 1))


def _are_cubes(mine: Sequence[float], whole: Sizes, steps: Sequence[float] | None) -> bool:
    return bool(steps and _alike(mine, [size * step for size, step in zip(whole, steps, strict=True)]))


def _alike(mine: Sequence[float], whole: Sequence[float]) -> bool:
    """Tell whether one factor gives every size, rounded up or down."""
    pairs = list(zip(mine, whole, strict=True))
    return max((m - 1) / n for m, n in pairs) < min((m + 1) / n for m, n in pairs)


def _turns(values: Sequence[float]) -> list[tuple[float, ...]]:
    return list(itertools.permutations(values))[1:]


def _extent(sizes: Sizes, steps: Sequence[float] | None) -> str:
    lengths = f", {show(size * step for size, step in zip(sizes, steps, strict=True))} µm" if steps else ""
    return f"{show(sizes)} voxels{lengths}"
