"""Choose the volume's frame and an affine from it to each section, by the references or else without drift."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bigcount.errors import BigcountError
from bigcount.registration.affine.pairwise import CHANCE, StackMatches
from bigcount.registration.sections import Stack
from bigcount.registration.transforms import (
    Flag,
    Floats,
    angle_of,
    apply_affine,
    corners,
    rotation,
    scale_of,
    scaling,
    translation,
)

_STRAYS = 2  # so few sections that match only each other are no part of the stack
_ANCHORS = 5  # references near a section that have a say in where it lies
_AGREEMENT = 0.15  # of a section's side
_WIDEST = 3  # times the largest section that belongs to the stack
_SAME_RESOLUTION = 1.25

_MOST_BENDS = 8  # terms of an object's own curve
_WANDERING = 0.01  # of a section's side
_CAREFUL = np.radians(3)  # the most scatter in angle of sections that were mounted the same way up
_SECTIONS_A_TERM = 4
_SHORTEST = 5  # fewer sections show no trend, only a mean
_FEW = 8  # sections or series, which tell little of their scatter
_MOST_TERMS = 400
_FALSE_ALARMS = 1e-4

Group = dict[int, Floats]  #: for sections that match each other, by plane: the affine from a frame of their own


@dataclass(frozen=True)
class Layout:
    """The volume's (y, x) shape, and by plane the affine from it to each section and any flag."""

    shape: tuple[int, int]
    affines: dict[int, Floats]
    flags: dict[int, Flag]
    magnification: float | None = None


def place_sections(stack: Stack, matches: StackMatches) -> Layout:
    """Join the pairwise matches into one frame, and flag the sections that do not fit into it."""
    extents = {z: np.array(section.shape, float) for z, section in enumerate(stack.sections) if section}
    groups = _groups(matches)
    flags: dict[int, Flag] = {z: "blank" for z in extents if z not in matches.centres}
    largest = max(len(group) + _STRAYS * bool(group.keys() & matches.references.keys()) for group in groups)
    for group in groups:
        if len(group) <= min(_STRAYS, largest / 2) and group.keys().isdisjoint(matches.references):
            flags |= dict.fromkeys(group, "unrelated")
    groups = [group for group in groups if min(group) not in flags]
    if stack.references:
        shape, affines, magnification = _on_references(stack, matches, groups, extents)
        flags |= {z: "reference" for z in affines if z not in matches.references}
    else:
        (shape, affines), magnification = _on_each_other(matches, groups, extents), None
        flags |= {min(group): "break" for group in groups[1:]}
    pixel = float(np.median([scale_of(affine) for affine in affines.values()]))
    for z in extents.keys() - affines.keys():
        affines[z] = translation(extents[z] / 2) @ scaling(pixel) @ translation(-np.array(shape) / 2)
    return Layout(shape, affines, flags, magnification)


def _groups(matches: StackMatches) -> list[Group]:
    """Join sections by their best matches first, as in Kruskal's spanning tree."""
    group_of: dict[int, Group] = {z: {z: np.eye(3)} for z in matches.centres}
    for (a, b), match in sorted(matches.neighbours.items(), key=lambda item: -item[1].score):
        if match.score >= matches.least and group_of[a] is not group_of[b]:
            kept, joining = group_of[a], group_of[b]
            between = np.linalg.inv(joining[b]) @ match.affine @ kept[a]
            if len(kept) < len(joining):
                kept, joining, between = joining, kept, np.linalg.inv(between)
            kept |= {z: pose @ between for z, pose in joining.items()}
            group_of |= dict.fromkeys(joining, kept)
    return sorted({id(group): group for group in group_of.values()}.values(), key=min)


def _without_drift(group: Group, matches: StackMatches, extents: dict[int, Floats]) -> Group:
    planes = sorted(group)
    poses = remove_drift(*([values[z] for z in planes] for values in (group, matches.centres, extents)))
    return dict(zip(planes, poses, strict=True))


def _on_each_other(
    matches: StackMatches, groups: list[Group], extents: dict[int, Floats]
) -> tuple[tuple[int, int], Group]:
    """Without references, chain the groups, and return a frame that holds them all and the affines from it."""
    affines = _without_drift(groups[0], matches, extents)
    for group in (_without_drift(group, matches, extents) for group in groups[1:]):
        first = min(group)
        last = max(z for z in affines if z < first)
        # Across a break, a poor match is still better than none. Failing that, the tissue's centres meet.
        if (match := matches.neighbours.get((last, first))) and match.score >= CHANCE:
            between = np.linalg.inv(group[first]) @ match.affine @ affines[last]
        else:
            here = apply_affine(np.linalg.inv(group[first]), matches.centres[first])
            there = apply_affine(np.linalg.inv(affines[last]), matches.centres[last])
            between = translation(here - there)
        affines |= {z: pose @ between for z, pose in group.items()}
    reached = np.vstack([apply_affine(np.linalg.inv(affine), corners(extents[z])) for z, affine in affines.items()])
    middle, widest = np.median(reached, axis=0), _WIDEST * max(extents[z].max() for z in affines)
    low, high = np.clip([reached.min(0), reached.max(0)], middle - widest / 2, middle + widest / 2).round()
    height, width = map(int, high - low)
    return (height, width), {z: affine @ translation(low) for z, affine in affines.items()}


def _on_references(
    stack: Stack, matches: StackMatches, groups: list[Group], extents: dict[int, Floats]
) -> tuple[tuple[int, int], Group, float]:
    """Return the references' frame at the sections' resolution, the affines from it, and its magnification."""
    if not matches.references:
        raise BigcountError(
            "No reference resembles its section; check that they show the same tissue and are not mirror images, "
            "or leave out --reference."
        )
    pixels = float(np.median([scale_of(match.affine) for match in matches.references.values()]))
    whole = round(pixels)
    magnification = 1.0 if pixels < _SAME_RESOLUTION else float(whole) if abs(pixels / whole - 1) < 0.1 else pixels
    extent = np.max([stack.references[z].shape for z in matches.references], axis=0)  # type: ignore[index, union-attr]
    affines: Group = {}
    for group in groups:
        if anchors := sorted(group.keys() & matches.references.keys()):
            affines |= {z: _consensus(z, group, anchors, matches, extents[z]) for z in group}
        else:
            poses = _without_drift(group, matches, extents)
            affines |= {z: pose @ scaling(pixels) @ translation(-extent / 2) for z, pose in poses.items()}
    height, width = (round(side * magnification) for side in extent.tolist())
    return (height, width), {z: affine @ scaling(1 / magnification) for z, affine in affines.items()}, magnification


def _consensus(z: int, group: Group, anchors: list[int], matches: StackMatches, extent: Floats) -> Floats:
    """Return the affine from the references to a section, by way of the nearest reference that most others bear out.

    That is its own, unless that one is missing, or has so little to show that it matched the wrong way round.
    """
    nearest = [anchors[i] for i in np.argsort(np.abs(np.array(anchors) - z), kind="stable")[:_ANCHORS]]
    affines = [group[z] @ np.linalg.inv(group[other]) @ matches.references[other].affine for other in nearest]
    ends = np.array([apply_affine(np.linalg.inv(affine), (corners(extent) + extent / 2) / 2) for affine in affines])
    agree = np.linalg.norm(ends[:, None] - ends, axis=-1).max(-1) < _AGREEMENT * extent.max() / scale_of(affines[0])
    support = agree @ [matches.references[other].score for other in nearest]
    return affines[int(agree[support.argmax()].argmax())]


def remove_drift(poses: list[Floats], centres: list[Floats], extents: list[Floats]) -> list[Floats]:
    """Return chained affines without their drift, which gives the object its shape back, centred on the origin.

    Chaining makes every section look like the one before, which turns a cone into a cylinder and a banana into a
    rod. But the knife and the mounting act on each section on its own, so whatever changes steadily from section
    to section belongs to the object. ``centres`` are the tissue's, and ``extents`` the sections'.
    """
    angles = np.array([angle_of(pose) for pose in poses])
    strains = np.array([(rotation(-angle) @ pose)[:2, :2].ravel() for angle, pose in zip(angles, poses, strict=True)])
    trends = np.tile(np.eye(3), (len(poses), 1, 1))
    trends[:, :2, :2] = find_trend(strains).reshape(-1, 2, 2)
    typical = angles[np.cos(angles[:: len(angles) // 500 + 1, None] - angles).sum(0).argmax()]
    turns = typical + _twist((angles - typical + np.pi) % (2 * np.pi) - np.pi)
    moved: list[Floats] = []
    before = np.eye(3)
    for pose, centre, strain, angle in zip(poses, centres, trends, turns, strict=True):
        # Each section's correction agrees with the one before at the tissue, so that it shifts nothing there.
        pivot = apply_affine(np.linalg.inv(pose), centre)
        before = translation(apply_affine(before, pivot)) @ rotation(angle) @ strain @ translation(-pivot)
        moved.append(pose @ np.linalg.inv(before))
    middles = [apply_affine(np.linalg.inv(pose), extent / 2) for pose, extent in zip(moved, extents, strict=True)]
    path = _path(np.array(middles), _WANDERING * float(np.median(extents)))
    return [pose @ translation(middle) for pose, middle in zip(moved, path, strict=True)]


def _twist(angles: Floats) -> Floats:
    """Return the steady part of the angles. Sections that were mounted at any angle say nothing of a twist."""
    twist = _path(angles[:, None], 2 * _WANDERING)[:, 0]
    return twist if np.median(np.abs(angles - twist)) < _CAREFUL else np.full_like(twist, np.median(angles))


def _path(values: Floats, tolerance: float) -> Floats:
    """Return the trend of how the sections lie on their slides, if they scatter evenly about it.

    If they lie in runs, as when each slide or batch has its own offset, the trend is not the object's.
    """
    middle = np.median(values, axis=0)
    path = find_trend(values, _MOST_BENDS)
    for _ in range(3):  # a few sections may lie anywhere
        limit = 4 * np.median(np.abs(values - path), axis=0) + tolerance / 10
        tame = path + np.clip(values - path, -limit, limit)
        path = find_trend(tame, _MOST_BENDS)
    scatter = tame - path
    is_even = (scatter[1:] * scatter[:-1]).sum() < 0.2 * np.square(scatter).sum() or scatter.std() < tolerance
    return path if is_even else np.tile(middle, (len(values), 1))


def find_trend(values: Floats, most_terms: int = _MOST_TERMS) -> Floats:
    """Return the part of (sections, series) values that changes steadily through the stack.

    It has as many smooth terms as stand out from the scatter between sections.
    """
    count, series = values.shape
    mean = values.mean(axis=0, dtype=float)
    if count < _SHORTEST:
        return np.tile(mean, (count, 1))
    terms = min(max(count // _SECTIONS_A_TERM, 2), most_terms)
    along = (np.arange(count) + 0.5) / count
    curves = [along**0, along, along**2, along**3, *(np.cos(np.pi * k * along) for k in range(3, terms))]
    shapes = np.linalg.qr(np.column_stack(curves[: terms + 1]))[0][:, 1:]
    amounts = shapes.T @ (values - mean)
    freedom = count - 1 - terms
    scatter = np.square(values - mean - shapes @ amounts).sum() / freedom
    explained = np.append(0, np.cumsum(np.square(amounts).sum(axis=1)))
    kept = int((explained - np.arange(terms + 1) * scatter * (6 if series < _FEW else 2)).argmax())
    if kept and min(count, series) < _FEW:  # Fisher's F-test
        independent = min(series, 4)
        critical = special.fdtri(independent * kept, independent * freedom, 1 - _FALSE_ALARMS)
        kept *= bool(explained[kept] > critical * kept * scatter)
    smooth: Floats = mean + shapes[:, :kept] @ amounts[:kept]
    return smooth
