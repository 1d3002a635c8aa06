"""Pre-alignment: choose the volume's frame, and an affine from it to each section."""

from dataclasses import dataclass

import numpy as np

from bigcount.errors import BigcountError
from bigcount.registration.alignment import Flag
from bigcount.registration.estimation.affines import apply, corners, scale_of, shift, zoom
from bigcount.registration.estimation.chaining import steadied
from bigcount.registration.estimation.linking import CHANCE, Links
from bigcount.registration.spline import Floats
from bigcount.registration.stack import Stack

_STRAYS = 2  # so few sections that match only each other are no part of the stack
_WITNESSES = 5  # references near a section that have a say in where it lies
_AGREEMENT = 0.15  # of a section's side
_WIDEST = 3  # times the largest section that belongs to the stack
_SAME_RESOLUTION = 1.25

Group = dict[int, Floats]  #: for sections that match each other, by plane: the affine from a frame of their own


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    affines: dict[int, Floats]
    flags: dict[int, Flag]
    magnification: float | None = None


def place(stack: Stack, links: Links) -> Layout:
    extents = {z: np.array(section.shape, float) for z, section in enumerate(stack.sections) if section}
    groups = _groups(links)
    flags: dict[int, Flag] = {z: "blank" for z in extents if z not in links.centres}
    largest = max(len(group) + _STRAYS * bool(group.keys() & links.references.keys()) for group in groups)
    for group in groups:
        if len(group) <= min(_STRAYS, largest / 2) and group.keys().isdisjoint(links.references):
            flags |= dict.fromkeys(group, "unrelated")
    groups = [group for group in groups if min(group) not in flags]
    if stack.references:
        shape, affines, magnification = _on_references(stack, links, groups, extents)
        flags |= {z: "reference" for z in affines if z not in links.references}
    else:
        (shape, affines), magnification = _on_each_other(links, groups, extents), None
        flags |= {min(group): "break" for group in groups[1:]}
    pixel = float(np.median([scale_of(affine) for affine in affines.values()]))
    for z in extents.keys() - affines.keys():
        affines[z] = shift(extents[z] / 2) @ zoom(pixel) @ shift(-np.array(shape) / 2)
    return Layout(shape, affines, flags, magnification)


def _groups(links: Links) -> list[Group]:
    """Join sections by their best matches first, as in Kruskal's spanning tree."""
    group_of: dict[int, Group] = {z: {z: np.eye(3)} for z in links.centres}
    for (a, b), match in sorted(links.neighbours.items(), key=lambda item: -item[1].score):
        if match.score >= links.least and group_of[a] is not group_of[b]:
            kept, joining = group_of[a], group_of[b]
            between = np.linalg.inv(joining[b]) @ match.affine @ kept[a]
            if len(kept) < len(joining):
                kept, joining, between = joining, kept, np.linalg.inv(between)
            kept |= {z: pose @ between for z, pose in joining.items()}
            group_of |= dict.fromkeys(joining, kept)
    return sorted({id(group): group for group in group_of.values()}.values(), key=min)


def _steadied(group: Group, links: Links, extents: dict[int, Floats]) -> Group:
    planes = sorted(group)
    poses = steadied(*([values[z] for z in planes] for values in (group, links.centres, extents)))
    return dict(zip(planes, poses, strict=True))


def _on_each_other(links: Links, groups: list[Group], extents: dict[int, Floats]) -> tuple[tuple[int, int], Group]:
    affines = _steadied(groups[0], links, extents)
    for group in (_steadied(group, links, extents) for group in groups[1:]):
        first = min(group)
        last = max(z for z in affines if z < first)
        # Across a break, a poor match is still better than none. Failing that, the tissue's centres meet.
        if (match := links.neighbours.get((last, first))) and match.score >= CHANCE:
            between = np.linalg.inv(group[first]) @ match.affine @ affines[last]
        else:
            here, there = (apply(np.linalg.inv(p[z]), links.centres[z]) for p, z in ((group, first), (affines, last)))
            between = shift(here - there)
        affines |= {z: pose @ between for z, pose in group.items()}
    reached = np.vstack([apply(np.linalg.inv(affine), corners(extents[z])) for z, affine in affines.items()])
    middle, widest = np.median(reached, axis=0), _WIDEST * max(extents[z].max() for z in affines)
    low, high = (
        np.clip(ends, middle - widest / 2, middle + widest / 2).round() for ends in (reached.min(0), reached.max(0))
    )
    height, width = map(int, high - low)
    return (height, width), {z: affine @ shift(low) for z, affine in affines.items()}


def _on_references(
    stack: Stack, links: Links, groups: list[Group], extents: dict[int, Floats]
) -> tuple[tuple[int, int], Group, float]:
    if not links.references:
        raise BigcountError(
            "No reference resembles its section; check that they show the same tissue and are not mirror images, "
            "or leave out --reference."
        )
    pixels = float(np.median([scale_of(match.affine) for match in links.references.values()]))
    whole = round(pixels)
    magnification = 1.0 if pixels < _SAME_RESOLUTION else float(whole) if abs(pixels / whole - 1) < 0.1 else pixels
    extent = np.max([stack.references[z].shape for z in links.references], axis=0)  # type: ignore[index, union-attr]
    affines: Group = {}
    for group in groups:
        if witnesses := sorted(group.keys() & links.references.keys()):
            affines |= {z: _consensus(z, group, witnesses, links, extents[z]) for z in group}
        else:
            affines |= {
                z: pose @ zoom(pixels) @ shift(-extent / 2) for z, pose in _steadied(group, links, extents).items()
            }
    height, width = (round(side * magnification) for side in extent.tolist())
    return (height, width), {z: affine @ zoom(1 / magnification) for z, affine in affines.items()}, magnification


def _consensus(z: int, group: Group, witnesses: list[int], links: Links, extent: Floats) -> Floats:
    """Return the affine from the references to a section, by way of the nearest reference that most others bear out.

    That is its own, unless that one is missing, or has so little to show that it matched the wrong way round.
    """
    nearest = [witnesses[i] for i in np.argsort(np.abs(np.array(witnesses) - z), kind="stable")[:_WITNESSES]]
    affines = [group[z] @ np.linalg.inv(group[other]) @ links.references[other].affine for other in nearest]
    ends = np.array([apply(np.linalg.inv(affine), (corners(extent) + extent / 2) / 2) for affine in affines])
    agree = np.linalg.norm(ends[:, None] - ends, axis=-1).max(-1) < _AGREEMENT * extent.max() / scale_of(affines[0])
    support = agree @ [links.references[other].score for other in nearest]
    return affines[int(agree[support.argmax()].argmax())]
