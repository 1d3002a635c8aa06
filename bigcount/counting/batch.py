"""Count many volumes on one cluster, into one table."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from bigcount.blockwise.run import Runner
from bigcount.blockwise.task import release
from bigcount.counting.calibration.diameter import are_alike, find_diameter, sampler_for
from bigcount.counting.count import count_volume
from bigcount.counting.options import Options
from bigcount.counting.plan import check_chunk_memory
from bigcount.errors import BigcountError, FatalError, for_caller
from bigcount.io.folders import find_sources
from bigcount.io.output import COUNTS, REPORT, Cache, OutputFolder
from bigcount.io.remote import is_url, without_credentials
from bigcount.io.selection import Selection
from bigcount.io.sources import Failure, require_opened, try_volumes
from bigcount.io.tables import write_sheet
from bigcount.io.volume import Volume
from bigcount.report.batch import render_overview
from bigcount.results.result import Summary
from bigcount.text import Bar, show

if TYPE_CHECKING:
    import pandas as pd

_MEASURED = ("channel", "count", "volume_mm3", "density_per_mm3", "voxels", "density_per_megavoxel")
_SMALL_VOXELS = 2**25  # such volumes cannot keep a cluster busy alone
_MOST_AT_ONCE = 32
_ESTIMATES, _TRIES = 3, 24  # volumes of a group that its diameter comes from, and that may be tried for them
_LONGEST_NAME = 200  # bytes; file systems allow 255
_EXTENSION = re.compile(r"(\.ome|\.companion)*(\.zarr)?\.[a-z][a-z\d]{1,4}$", re.IGNORECASE)

Diameter = list[float]  #: along z, y and x, in the spacing's units
_Outcome = tuple[dict[str, Any], Summary | None]  # a volume's row, and its summary if it was counted
logger = logging.getLogger("bigcount.batch")


@dataclass(frozen=True, eq=False)
class Batch:
    """The counts of several volumes, one row each, as ``count_all`` returns them.

    Attributes
    ----------
    rows : list of dict
        The content of ``counts.csv``, which ``counts`` gives as a data frame.
    summaries : list of dict or None
        The content of each row's ``summary.json``, or None where it has no count.
    """

    rows: list[dict[str, Any]] = field(repr=False)
    summaries: list[dict[str, Any] | None] = field(repr=False)

    @property
    def counts(self) -> pd.DataFrame:
        """The content of ``counts.csv``, as a data frame."""
        import pandas as pd

        return pd.DataFrame(self.rows).astype(dict.fromkeys(("timepoint", "count", "voxels"), "Int64"))

    @property
    def failures(self) -> int:
        """How many volumes have no count. Their rows give the reason."""
        return self.summaries.count(None)


def list_volumes(sources: Sequence[Any], selection: Selection, options: Options) -> list[Volume | Failure]:
    """Open the volumes in files, folders and arrays. What cannot be opened, or does not suit the options, fails."""
    volumes: list[Volume | Failure] = []
    for named, group in itertools.groupby(sources, lambda source: isinstance(source, str | os.PathLike)):
        for source in find_sources(list(group)) if named else group:
            name = without_credentials(os.fspath(source)) if named else f"array {len(volumes)}"
            name = source.listed_as if isinstance(source, Volume) and source.path else name
            try:
                volumes += [_checked(replace(each, listed_as=name), options) for each in try_volumes(source, selection)]
            except BigcountError as error:
                volumes.append(Failure(error, name))
    if not volumes:
        raise BigcountError("There is nothing to count; give at least one image, or a folder that holds some.")
    return volumes


def _checked(found: Volume | Failure, options: Options) -> Volume | Failure:
    try:
        return options.apply(require_opened(found))
    except BigcountError as error:
        return Failure(error, found.listed_as, found.well, found.scene, found.timepoint)


def count_batch(runner: Runner, volumes: list[Volume | Failure], options: Options, out: OutputFolder | None) -> Batch:
    """Count each volume into a folder of its own within ``out``, and write ``counts.csv`` and the overview."""
    with out.locked() if out else contextlib.nullcontext(), _without_details():
        logger.info("Volumes   %d\nDevice    %s, %d tasks at a time", len(volumes), runner.device, runner.slots)
        cache = out.cache if out else Cache()
        diameters = share_diameters(runner, volumes, options, cache) if options.estimates_diameter else None
        if out:
            out.write({})  # an earlier total must not stand beside this run's folders
        folders = name_folders(volumes, out.path if out else None)

        def count(options: Options, index: int) -> _Outcome:
            folder = out and OutputFolder(out.path / folders[index])
            row, summary = _count_row(runner, volumes[index], options, folder, diameters[index] if diameters else None)
            logger.info("%d/%d  %s: %s", index + 1, len(volumes), folders[index], row["error"] or _brief(summary))
            return row, summary

        rows, summaries = zip(*_count_each(runner, volumes, options, count), strict=True)
        if out:
            page = render_overview(rows, summaries)
            out.write(
                {
                    COUNTS: lambda path: write_sheet(path, rows),
                    REPORT: lambda path: path.write_text(page, "utf-8", "replace"),
                }
            )
    return Batch(list(rows), list(summaries))


def _count_each(
    runner: Runner, volumes: list[Volume | Failure], options: Options, count: Callable[[Options, int], _Outcome]
) -> list[_Outcome]:
    """Call ``count`` with each volume's index: for the small ones side by side, and then for the others in turn."""
    small = [i for i, v in enumerate(volumes) if isinstance(v, Failure) or math.prod(v.shape) <= _SMALL_VOXELS]
    pool, done = ThreadPoolExecutor(min(runner.slots + 1, _MOST_AT_ONCE)), {}
    with Bar(options.progress, "Volumes", len(volumes), unit=" volumes") as bar:
        try:
            counted = pool.map(functools.partial(count, replace(options, progress=False)), small)
            for index in small:
                done[index] = next(counted)
                bar.advance()
        except BaseException:
            runner.close()  # which ends the counts in the other threads
            raise
        finally:
            pool.shutdown(cancel_futures=True)
        for index in sorted(set(range(len(volumes))) - set(done)):
            done[index] = count(options, index)
            bar.advance()
    return [done[index] for index in range(len(volumes))]


def _count_row(
    runner: Runner, found: Volume | Failure, options: Options, out: OutputFolder | None, diameter: Diameter | None
) -> _Outcome:
    """Count one volume, and return its row and its summary. A failure gives a row with the reason."""
    summary, reason = None, None
    try:
        volume = require_opened(found)
        if volume.file_spacing_um and not np.allclose(volume.file_spacing_um, volume.spacing_um or 0, rtol=0.01):
            stated = show(volume.file_spacing_um)
            logger.warning(for_caller("--spacing replaces the %s µm that %s states."), stated, volume.name)
        if out:
            out.check(volume.path)
        summary = count_volume(runner, volume, options, out, diameter).summary
    except FatalError:
        raise
    except BigcountError as error:
        reason = str(error)
    known = summary or {}
    row: dict[str, Any] = {"file": found.listed_as, "well": found.well, "scene": found.scene}
    row |= {"timepoint": found.timepoint} | {key: known.get(key) for key in _MEASURED}
    row |= zip(("diameter_z", "diameter_y", "diameter_x"), _diameter_used(summary), strict=True)
    warnings = " ".join(known.get("warnings", ())) or None
    return row | {"folder": out.path.name if out and summary else None, "error": reason, "warnings": warnings}, summary


def _diameter_used(summary: dict[str, Any] | None) -> list[float | None]:
    """Return the diameter of a count in the spacing's units, after any correction."""
    if not summary or summary["diameter_fitted_voxels"] in (None, summary["diameter_voxels"]):
        return list((summary and summary["diameter"]) or [None] * 3)
    return [float(f"{d:.3g}") for d in np.multiply(summary["diameter_fitted_voxels"], summary["spacing_um"] or 1)]


def _brief(summary: Any) -> str:
    channel = f", channel {summary['channel']}" if summary["channel"] else ""
    spacing = f"of {show(summary['spacing_um'])} µm" if summary["spacing_um"] else "of unknown size"
    earlier = ", counted before" * (summary["blocks_reused"] == summary["blocks"])
    return f"{summary['count']} nuclei ({show(b - a for a, b in summary['box'])} voxels {spacing}{channel}{earlier})"


@contextlib.contextmanager
def _without_details() -> Iterator[None]:
    """Hold back the messages about each count, so that the log has one line a volume. Warnings pass."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logging.getLogger("bigcount").addFilter(is_warning)
    try:
        yield
    finally:
        logging.getLogger("bigcount").removeFilter(is_warning)


def share_diameters(
    runner: Runner, volumes: list[Volume | Failure], options: Options, cache: Cache, *, hurry: bool = False
) -> list[Diameter | None]:
    """Estimate one diameter for the volumes that belong together, so that their counts can be compared.

    Volumes of one voxel size form a group. Groups whose nuclei are alike in µm take the largest group's diameter. A
    volume gets None where none that was tried gave one.
    """
    groups, setting = defaultdict(list), repr((release(), options.model))
    for volume in volumes:
        if isinstance(volume, Volume):
            groups[_group(volume)].append(volume)
    # An earlier run's diameters stand, and so come before those that may adopt them.
    settled = {name: _recall(cache.get(_topic(name)), members, setting) for name, members in groups.items()}
    in_um: list[Diameter] = []
    for name, members in sorted(groups.items(), key=lambda group: (not settled[group[0]], -len(group[1]))):
        if not (diameter := settled[name]):
            diameter, sources = _estimate(runner, members, options, hurry)
            if diameter and members[0].spacing_um:
                diameter = next((d for d in in_um if are_alike(d, diameter)), diameter)
            if sources:
                cache.set(_topic(name), [setting, sources, diameter])
        if diameter and members[0].spacing_um:
            in_um.append(diameter)
        if diameter:
            unit = "µm" if members[0].spacing_um else "voxels"
            logger.info("Diameter  %s %s (estimated), for %d with %s", show(diameter), unit, len(members), name)
        settled[name] = diameter
    return [settled[_group(volume)] if isinstance(volume, Volume) else None for volume in volumes]


def _group(volume: Volume) -> str:
    if not volume.spacing_um:
        return "no voxel size"
    return f"voxels of {show(float(f'{step:.2g}') for step in volume.spacing_um)} µm"


def _recall(saved: Any, members: list[Volume], setting: str) -> Diameter | None:
    """Return an earlier run's diameter while the volumes that it came from stay, so added files change no count."""
    earlier, sources, diameter = saved or (None, {}, None)
    now = {volume.name: _stamp(volume) for volume in members if volume.name in sources}
    return diameter if earlier == setting and now == sources and None not in now.values() else None


def _estimate(
    runner: Runner, members: list[Volume], options: Options, hurry: bool
) -> tuple[Diameter | None, dict[str, str | None]]:
    """Return a group's diameter, and the stamps of the volumes that it came from."""
    assert options.calibrating_model
    found: list[tuple[str, str | None, Diameter]] = []
    # Any first few lie far apart, since neighbours tend to share a condition.
    golden = dict.fromkeys(int((0.5 + 0.618034 * step) % 1 * len(members)) for step in range(8 * _TRIES))
    for volume in [members[index] for index in golden][:_TRIES]:
        try:
            stamp = _stamp(volume)
            check_chunk_memory(runner, volume)
            if not volume.is_blank():
                sampler = sampler_for(runner, volume, options.calibrating_model)
                found.append((volume.name, stamp, find_diameter(sampler, progress=options.progress, hurry=hurry)))
        except FatalError:
            raise
        except BigcountError:  # it is empty or damaged, which its own row will tell
            continue
        if len(found) == _ESTIMATES:
            break
    if not found:
        return None, {}
    diameter: Diameter = np.quantile([own for _, _, own in found], 0.5, axis=0, method="lower").tolist()
    return diameter, {name: stamp for name, stamp, _ in found}


def _stamp(volume: Volume) -> str | None:
    with contextlib.suppress(BigcountError):
        return (stamp := volume.stamp()) and f"{stamp} {volume.spacing_um}"
    return None


def _topic(name: str) -> str:
    return re.sub(r"[^a-z\d]+", "-", f"diameter {name}")


def name_folders(volumes: list[Volume | Failure], out: Path | None = None) -> list[str]:
    """Name each volume's folder after its file, with enough of the path to tell all apart in any letter case."""
    choices = [list(_names(volume)) for volume in volumes]
    uses = Counter(name.casefold() for names in choices for name in set(names))
    # Where OUT is the folder of the inputs, their names are taken.
    inputs = {volume.path for volume in volumes if isinstance(volume, Volume) and volume.path}
    uses.update(path.name.casefold() for path in inputs if out and path.parent == out.resolve())
    folders = [next((name for name in names if uses[name.casefold()] == 1), names[0]) for names in choices]
    repeats: Counter[str] = Counter()
    for index, name in enumerate(folders):
        if uses[name.casefold()] > 1:
            repeats[name.casefold()] += 1
            folders[index] = f"{name}~{repeats[name.casefold()]}"
    return folders


def _names(volume: Volume | Failure) -> Iterator[str]:
    """Yield the names that a volume's folder could have, from the shortest to the longest."""
    path = volume.listed_as
    *parents, file = (PurePath(path) if is_url(path) else Path(os.path.abspath(path))).parts  # noqa: PTH100
    within = [volume.well, volume.scene, None if volume.timepoint is None else f"t{volume.timepoint:04}"]
    for depth in range(max(len(parents), 1)):
        # With its dot, a file called summary.json would name a folder that takes a result's place.
        for last in (_EXTENSION.sub("", file), file):
            text = "_".join(filter(None, [*parents[len(parents) - depth :], last, *within]))
            plain = re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", text)).strip("_-") or "volume"
            yield plain.encode()[-_LONGEST_NAME:].decode(errors="ignore")
