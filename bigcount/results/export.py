"""Write the nuclei of a finished count as points for napari, Fiji's Cell Counter or BrainGlobe."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from bigcount.errors import BigcountError, for_caller
from bigcount.geometry import nearest_voxels
from bigcount.io.output import new_file, require_new, require_outside
from bigcount.io.points import BRAINGLOBE_CELL, BRAINGLOBE_IMAGE, STACK_CHANNELS, STACK_PLANES
from bigcount.io.tables import Columns, write_csv
from bigcount.results.result import Result, load, load_stored

FILES = {"napari": "napari_points.csv", "fiji": "fiji_markers.xml", "brainglobe": "brainglobe_cells.xml"}
_MARKER = "      <Marker><MarkerX>%d</MarkerX><MarkerY>%d</MarkerY><MarkerZ>%d</MarkerZ></Marker>\n"
logger = logging.getLogger("bigcount")


def export(
    results: Result | str | os.PathLike[str],
    to: str,
    out: str | os.PathLike[str] | None = None,
    *,
    title: str | None = None,
    single_stack: bool = False,
) -> Path:
    """Write the nuclei of a count for another program, and return the file's path.

    Parameters
    ----------
    results
        What ``count`` or ``load`` returned, or the folder that the count wrote.
    to
        ``"napari"``, ``"fiji"`` or ``"brainglobe"``.
    out
        The file to write. By default it lies in the count's folder, so a result without one needs it.
    title
        The title of the image's window in Fiji, which markers must match. By default, the input's file name.
    single_stack
        Whether Fiji shows only the counted channel and time point, and not the input's whole hyperstack.

    Raises
    ------
    BigcountError
        If ``results`` is no finished count, or ``out`` is a file other than an unchanged export of that folder.
    """
    if to not in FILES:
        raise BigcountError(f"Cannot export to {to!r}; choose from {', '.join(FILES)}.")
    if to != "fiji" and (title is not None or single_stack):
        raise BigcountError("--title and --single-stack describe a window of Fiji; leave them out, or pass --to fiji.")
    result = load_stored(results) if out is None else load(results)
    path = result.folder.path / FILES[to] if out is None else Path(out)
    if path.suffix != (suffix := Path(FILES[to]).suffix):
        raise BigcountError(f"{path} does not end in {suffix}, as a file for {to} must; choose another name with -o.")
    if source := result.summary.get("input_path"):
        require_outside(path, Path(source))
    if not result.path:
        require_new(path)
    with result.folder.deriving(path, "exported") if result.path else new_file(path) as draft:
        if to == "napari":
            write_csv(draft, _napari_parts(result))
        elif to == "fiji":
            _write_fiji(draft, result, title, single_stack)
        else:
            _write_markers(draft, result, {"Image_Filename": BRAINGLOBE_IMAGE}, BRAINGLOBE_CELL, first=0, step=1)
    if not result.summary["count"]:
        logger.warning("The count is 0, and napari and BrainGlobe do not open a file without points.")
    if level := result.summary.get("level"):
        logger.warning("The points are in voxels of level %d, so open that level of the image.", level)
    return path


def _napari_parts(result: Result) -> Iterator[Columns]:
    axes = {"axis-0": "z", "axis-1": "y", "axis-2": "x"}
    columns = axes | {name: name for name in next(result.parts()) if name not in axes.values()}
    first = 0
    for part in result.parts(*columns.values()):
        # napari would read "true" and "false" as text.
        numbers = {name: cells.view(np.uint8) if cells.dtype == bool else cells for name, cells in part.items()}
        index = np.arange(first, first := first + len(part["z"]))
        yield {"index": index} | {heading: numbers[name] for heading, name in columns.items()}


def _write_fiji(path: Path, result: Result, title: str | None, single_stack: bool) -> None:
    """Write Cell Counter's markers. It numbers a hyperstack's images from 1: by channel, plane and time point."""
    summary, planes = result.summary, result.summary["shape"][0]
    channel, channels = (0, 1) if single_stack else _find_channel(result)
    timepoint = 0 if single_stack else summary.get("timepoint") or 0
    title = title or Path(summary["input"]).name
    properties = {"Image_Filename": title, STACK_CHANNELS: channels, STACK_PLANES: planes}
    _write_markers(path, result, properties, "1", first=timepoint * planes * channels + channel + 1, step=channels)
    where = f"channel {channel + 1} of {channels}, frame {timepoint + 1}"
    logger.info(for_caller("The markers load into a window titled %r (see --title), in %s."), title, where)


def _find_channel(result: Result) -> tuple[int, int]:
    """Return the counted channel's index and the number of channels, which only the input knows."""
    if (channel := result.summary.get("channel")) is None:
        return 0, 1
    try:
        volume = result.image
        return volume.channel_index, len(volume.all_channels())
    except BigcountError as error:
        raise BigcountError(
            f"{result.summary.get('input_path') or result.summary['input']} cannot be opened to tell which channel "
            f"is {channel!r}; put it back where it was counted, or open that channel alone in Fiji and pass "
            "--single-stack."
        ) from error


def _write_markers(path: Path, result: Result, about: dict[str, Any], kind: str, *, first: int, step: int) -> None:
    """Write the nearest voxel of each nucleus. Plane z gets the number ``first + step * z``."""
    properties = "".join(f"    <{tag}>{escape(str(value))}</{tag}>\n" for tag, value in about.items())
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        # Current_Type is an index into the types that the file has.
        file.write(
            '<?xml version="1.0" encoding="UTF-8"?>\n<CellCounter_Marker_File>\n'
            f"  <Image_Properties>\n{properties}  </Image_Properties>\n"
            "  <Marker_Data>\n    <Current_Type>0</Current_Type>\n"
            f"    <Marker_Type>\n      <Type>{kind}</Type>\n      <Name>Nuclei</Name>\n"
        )
        for part in result.parts(*"zyx"):
            z, y, x = (
                nearest_voxels(part[axis], 0, size) for axis, size in zip("zyx", result.summary["shape"], strict=True)
            )
            file.write(_MARKER * len(z) % tuple(np.column_stack([x, y, first + step * z]).ravel().tolist()))
        file.write("    </Marker_Type>\n  </Marker_Data>\n</CellCounter_Marker_File>\n")
