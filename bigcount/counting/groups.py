"""Estimate one diameter for the volumes that belong together, so that their counts can be compared."""

import contextlib
import logging
import re
from collections import defaultdict

import numpy as np

from bigcount.blockwise.task import release
from bigcount.counting.diameter import are_alike, find_diameter
from bigcount.counting.entries import Entry
from bigcount.counting.options import Options
from bigcount.counting.workforce import Workforce
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import show
from bigcount.io.results import Output

_ESTIMATES, _TRIES = 3, 24  # volumes of a group that its diameter comes from, and that may be tried for them
logger = logging.getLogger("bigcount.batch")

Diameter = list[float]


def share_diameters(
    force: Workforce, entries: list[Entry], options: Options, output: Output | None, *, hurry: bool = False
) -> list[Diameter | None]:
    """Return a diameter for each entry, or None where no volume that was tried gave one.

    Volumes of one voxel size form a group. Groups whose nuclei are alike in µm take the largest group's diameter.
    """
    groups = defaultdict(list)
    for entry in entries:
        if entry.volume:
            groups[_group(entry)].append(entry)
    # An earlier run's diameters stand, and so come before those that may adopt them.
    settled = {name: _recall(name, members, options, output) for name, members in groups.items()}
    in_um: list[Diameter] = []
    for name, members in sorted(groups.items(), key=lambda group: (not settled[group[0]], -len(group[1]))):
        if not (diameter := settled[name]):
            diameter, sources = _estimate(force, members, options, hurry)
            if diameter and members[0].spacing_um:
                diameter = next((d for d in in_um if are_alike(d, diameter)), diameter)
            if output and sources:
                output.note(_topic(name), [_setting(options), sources, diameter])
        if diameter and members[0].spacing_um:
            in_um.append(diameter)
        if diameter:
            unit = "µm" if members[0].spacing_um else "voxels"
            logger.info("Diameter  %s %s (estimated), for %d with %s", show(diameter), unit, len(members), name)
        settled[name] = diameter
    return [settled[_group(entry)] if entry.volume else None for entry in entries]


def _group(entry: Entry) -> str:
    if not entry.spacing_um:
        return "no voxel size"
    return f"voxels of {show(float(f'{step:.2g}') for step in entry.spacing_um)} µm"


def _topic(name: str) -> str:
    return re.sub(r"[^a-z\d]+", "-", f"diameter {name}")


def _setting(options: Options) -> str:
    return repr((release(), options.weights))


def _recall(name: str, members: list[Entry], options: Options, output: Output | None) -> Diameter | None:
    """Return an earlier run's diameter while the volumes that it came from stay, so added files change no count."""
    setting, sources, diameter = (output and output.recall(_topic(name))) or (None, {}, None)
    now = {entry.require().name: _stamp(entry) for entry in members if entry.require().name in sources}
    return diameter if setting == _setting(options) and now == sources and None not in now.values() else None


def _estimate(
    force: Workforce, members: list[Entry], options: Options, hurry: bool
) -> tuple[Diameter | None, dict[str, str | None]]:
    """Return a group's diameter, and the stamps of the volumes that it came from."""
    found: list[tuple[str, str | None, Diameter]] = []
    for entry in _spread(members)[:_TRIES]:
        try:
            stamp, volume = _stamp(entry), force.admit(entry.require())
            if volume.is_blank():
                continue
            own = find_diameter(
                force.runner,
                volume,
                options.calibrating_weights,
                entry.spacing_um,
                progress=options.progress,
                hurry=hurry,
            )
            found.append((volume.name, stamp, own))
        except FatalError:
            raise
        except BigcountError:  # it is empty or damaged, which its own row will tell
            continue
        if len(found) == _ESTIMATES:
            break
    if not found:
        return None, {}
    diameter: Diameter = np.quantile([own for _, _, own in found], 0.5, axis=0, method="lower").tolist()
    return diameter, {title: stamp for title, stamp, _ in found}


def _stamp(entry: Entry) -> str | None:
    with contextlib.suppress(BigcountError):
        return (stamp := entry.require().stamp()) and f"{stamp} {entry.spacing_um}"
    return None


def _spread(entries: list[Entry]) -> list[Entry]:
    """Reorder so that any first few lie far apart, since neighbours tend to share a condition."""
    golden = (int((0.5 + 0.618034 * step) % 1 * len(entries)) for step in range(8 * _TRIES))
    return [entries[index] for index in dict.fromkeys(golden)]
