"""Say what a registration found: in its table, its summary, its messages and its page."""

import functools
import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from scipy import ndimage

import bigcount
from bigcount.blockwise.run import Runner
from bigcount.errors import for_caller
from bigcount.io.ome_zarr import Pyramid
from bigcount.registration.sections import PixelFormat, Section, Stack
from bigcount.registration.transforms import FIGURES, FORMAT_VERSION, Alignment, SavedTransforms, Size, figures
from bigcount.registration.warp import Warped
from bigcount.report.page import HELPERS, Chart, Line, image_url, line_chart, render_page
from bigcount.text import few, show

Row = dict[str, Any]

MEANINGS = {
    "missing": "no file has this number, so it is bridged from its neighbours",
    "blank": "it shows nothing, so it is bridged from its neighbours",
    "unrelated": "it matches no other image, and keeps its own pixels",
    "break": "it does not match the section before it",
    "reference": "it does not match its reference",
}

_MOST_PIXELS = 1100  # across a side view
_PERCENTILES = (0.2, 99.8)  # that are drawn black and white
_NOTHING = 128  # the grey where there is no section
_PROPORTIONS = (0.25, 1.2)  # the least and the most height of a side view, as a share of its width
_LOWEST = 8  # how many of the least correlated sections the page lists
logger = logging.getLogger("bigcount")


def tabulate(stack: Stack, saved: SavedTransforms) -> list[Row]:
    """Return the rows of ``sections.csv``, one for each plane."""
    references = [each and each.name for each in stack.references or [None] * len(saved.names)]
    planes = zip(saved.names, references, saved.alignment.placements, strict=True)
    return [
        {"z": z, "file": name, "flag": placement.flag, **figures(placement), "reference": reference}
        for z, (name, reference, placement) in enumerate(planes)
    ]


def summarise(
    inputs: dict[str, str | None],
    options: dict[str, Any],
    device: str,
    saved: SavedTransforms,
    pixel_format: PixelFormat,
    warped: Warped,
) -> dict[str, Any]:
    """Return the content of ``summary.json``."""
    alignment, placements = saved.alignment, saved.alignment.placements
    values = {name: [x for each in placements if (x := figures(each)[name]) is not None] for name in FIGURES}
    return {
        "format_version": FORMAT_VERSION,
        **inputs,
        "sections": sum(name is not None for name in saved.names),
        "shape": list(warped.pyramid.levels[0].shape),
        "dtype": pixel_format.dtype.name,
        "channels": [name or str(index) for index, name in enumerate(pixel_format.channels)],
        "spacing_um": list(saved.spacing_um),
        "pixel": float(alignment.pixel),
        "magnification": alignment.magnification and float(alignment.magnification),
        "flagged": [
            {"z": z, "file": saved.names[z], "flag": each.flag} for z, each in enumerate(placements) if each.flag
        ],
        **{f"median_{name}": round(statistics.median(x), 4) if x else None for name, x in values.items()},
        "tiles": warped.tiles,
        "tiles_reused": warped.tiles_reused,
        "settings": {name: np.asarray(value).item() for name, value in options.items()},  # JSON lacks NumPy's numbers
        "device": device,
        "bigcount_version": bigcount.__version__,
    }


def show_spacing(spacing_um: Sequence[float | None]) -> str:
    """Write a (z, y, x) spacing in µm for people, with ``?`` for what is unknown."""
    return " × ".join(f"{size:.4g}" if size else "?" for size in spacing_um) + " µm" if any(spacing_um) else "unknown"


def announce_input(stack: Stack, pixel_format: PixelFormat, spacing_um: Sequence[float | None]) -> None:
    """Log the sizes, channels and spacing of the sections and their references."""
    for title, images in (("Sections", stack.sections), ("Reference", stack.references or [])):
        if present := list(filter(None, images)):
            along = zip(*(image.shape for image in present), strict=True)
            sizes = " to ".join(dict.fromkeys(map(show, zip(*((min(x), max(x)) for x in along), strict=True))))
            logger.info(
                "%-9s %d, from %s to %s, of %s pixels", title, len(present), present[0].name, present[-1].name, sizes
            )
    names = ", ".join(name or str(index) for index, name in enumerate(pixel_format.channels))
    channels = names if len(pixel_format.channels) > 1 else pixel_format.channels[0] or "one"
    logger.info("Channels  %s, of %s", channels, pixel_format.dtype)
    remedy = "" if all(spacing_um) else for_caller("; pass --spacing Z,Y,X to record it")
    logger.info("Spacing   %s%s", show_spacing(spacing_um), remedy)


def announce_flags(rows: Sequence[Row]) -> None:
    """Log a warning for each kind of flag, with the planes that have it."""
    for flag, meaning in MEANINGS.items():
        flagged = [row for row in rows if row["flag"] == flag]
        if names := [f"{row['file']} (z {row['z']})" if row["file"] else f"z {row['z']}" for row in flagged]:
            logger.warning("Flagged as %s: %s; %s.", flag, few(names), meaning)


@dataclass(frozen=True)
class SideView:
    """A cut through all planes, as the sections were given and as the volume holds them."""

    along: str  #: the axis that runs across the picture, while z runs down
    at: int  #: where it cuts the other axis, in the volume's pixels
    before: NDArray[np.uint8]  #: (z, pixels, 3)
    after: NDArray[np.uint8]


def side_views(
    runner: Runner,
    sections: Sequence[Section | None],
    alignment: Alignment,
    pyramid: Pyramid,
    pixel_format: PixelFormat,
) -> list[SideView]:
    """Cut the stack along x and along y, where a section from the middle shows the most."""
    small = (index for index, layout in enumerate(pyramid.levels) if max(layout.shape[1:]) <= _MOST_PIXELS)
    level = next(small, len(pyramid.levels) - 1)
    factor = pyramid.levels[level].factors[1]
    read = functools.partial(_read_plane, pyramid, level)
    flags = [placement.flag for placement in alignment.placements]
    middle = min(range(len(flags)), key=lambda z: (flags[z] is not None, abs(z - len(flags) // 2)))
    cuts = _busiest(read(middle).mean(axis=0))
    cut = functools.partial(_cut, read, pixel_format, factor * alignment.pixel, cuts)
    lines = {z: found for (z, _), found in runner.each(cut, enumerate(sections))}
    pairs = [np.stack([lines[z][axis] for z in range(len(sections))], axis=1) for axis in range(2)]
    least, most = np.nanpercentile(np.concatenate([pair[1] for pair in pairs], axis=1), _PERCENTILES)
    shown = [np.nan_to_num((pair - least) / (most - least or 1) * 255, nan=_NOTHING).clip(0, 255) for pair in pairs]
    return [
        SideView(along, at * factor, *np.broadcast_to(pair, (*pair.shape[:3], 3)).astype(np.uint8))
        for along, at, pair in zip("xy", cuts, shown, strict=True)
    ]


def _read_plane(pyramid: Pyramid, level: int, z: int) -> NDArray[np.float32]:
    pixels = np.asarray(zarr.open_array(pyramid.folder / str(level), mode="r")[..., z, :, :])
    with np.errstate(over="ignore"):
        finite = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    return finite.reshape(-1, *pixels.shape[-2:])


def _busiest(image: NDArray[np.float32]) -> Size:
    """Return a row and a column through the tissue, preferring the middle."""
    contrast, found = np.abs(image - np.median(image[[0, -1]])), []
    for profile in (contrast.mean(axis=1), contrast.mean(axis=0)):
        smooth = ndimage.gaussian_filter1d(profile, len(profile) / 20)
        found.append(int(np.argmax(smooth * np.hanning(len(profile) + 2)[1:-1] ** 0.25)))
    return found[0], found[1]


def _cut(
    read: Callable[[int], NDArray[np.float32]],
    pixel_format: PixelFormat,
    scale: float,
    cuts: Size,
    piece: tuple[int, Section | None],
) -> list[NDArray[Any]]:
    """Return a plane's row and its column, each as (before and after, pixels, colour)."""
    z, section = piece
    after = read(z)
    before = np.full_like(after, np.nan)
    if section:
        _lay_centred(section, scale, before)
    lines = [np.stack([image.take(at, axis) for image in (before, after)]) for axis, at in enumerate(cuts, 1)]
    return [
        (line[:, :3] if pixel_format.is_colour else line.mean(axis=1, keepdims=True)).swapaxes(1, 2) for line in lines
    ]


def _lay_centred(section: Section, scale: float, canvas: NDArray[np.float32]) -> None:
    """Draw a section with ``scale`` of its pixels to one. It may be far larger than the canvas."""
    sides = [max(round(side / scale), 1) for side in section.shape]
    reduced = section.reduced((min(sides[0], 2 * _MOST_PIXELS), min(sides[1], 2 * _MOST_PIXELS)))[: len(canvas)]
    spans = []
    for axis, side in enumerate(sides, 1):
        shared = min(side, room := canvas.shape[axis])
        spans.append(slice((room - shared) // 2, (room + shared) // 2))
        reduced = reduced.take((np.arange(shared) + (side - shared) // 2) * reduced.shape[axis] // side, axis)
    canvas[:, *spans] = reduced


def render_report(summary: dict[str, Any], rows: Sequence[Row], views: Sequence[SideView]) -> str:
    """Return the HTML of ``report.html``."""
    planes, height, width = summary["shape"]
    depth, *pixel = summary["spacing_um"]
    pictures = []
    for view, length, side in zip(views, (width, height), reversed(pixel), strict=True):
        true = planes * depth / (length * side) if depth and side else None
        proportion = float(np.clip(true or 2 * planes / length, *_PROPORTIONS))
        urls = {"Before": image_url(view.before), "After": image_url(view.after)}
        pictures.append({"view": view, "urls": urls, "proportion": proportion, "stretch": true and proportion / true})
    charts = {
        "Correlation with the neighbours": _chart(
            rows, {"correlation": "Registered", "correlation_before": "Only pre-aligned"}, "Local correlation"
        ),
        "Match with the reference": _chart(rows, {"reference_nmi": "Registered"}, "Normalised mutual information"),
    }
    rated = sorted((row for row in rows if row["correlation"] is not None), key=lambda row: row["correlation"])
    return render_page(
        "bigcount.registration",
        "registration.html",
        summary=summary,
        rows=rows,
        lowest=rated[:_LOWEST] if len(rated) > _LOWEST else [],
        pictures=pictures,
        charts={title: chart for title, chart in charts.items() if chart},
        meanings=MEANINGS,
        shape=show(summary["shape"]),
        spacing=show_spacing(summary["spacing_um"]),
        **HELPERS,
    )


def _chart(rows: Sequence[Row], columns: dict[str, str], label: str) -> Chart | None:
    lines = [
        Line(name, [row["z"] for row in known], [row[column] for row in known])
        for column, name in columns.items()
        if (known := [row for row in rows if row[column] is not None])
    ]
    return line_chart(lines, "z", label, whole="x") if lines else None
