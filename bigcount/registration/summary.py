"""Say what a registration found: in its table, in its summary, and in messages."""

import dataclasses
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import bigcount
from bigcount.registration.alignment import Settings
from bigcount.registration.content import Content
from bigcount.registration.numbering import few
from bigcount.registration.saved import FIGURES, FORMAT_VERSION, Saved, figures
from bigcount.registration.stack import Stack
from bigcount.registration.warping import Warped
from bigcount.text import show

Row = dict[str, Any]

MEANINGS = {
    "missing": "no file has this number, so it is bridged from its neighbours",
    "blank": "it shows nothing, so it is bridged from its neighbours",
    "unrelated": "it matches no other image, and keeps its own pixels",
    "break": "it does not match the section before it",
    "reference": "it does not match its reference",
}
logger = logging.getLogger("bigcount")


def tabulate(stack: Stack, saved: Saved) -> list[Row]:
    references = [each and each.name for each in stack.references or [None] * len(saved.names)]
    planes = zip(saved.names, references, saved.alignment.placements, strict=True)
    return [
        {"z": z, "file": name, "flag": placement.flag, **figures(placement), "reference": reference}
        for z, (name, reference, placement) in enumerate(planes)
    ]


def summarise(
    inputs: dict[str, str | None], settings: Settings, device: str, saved: Saved, content: Content, warped: Warped
) -> dict[str, Any]:
    alignment, placements = saved.alignment, saved.alignment.placements
    values = {name: [x for each in placements if (x := figures(each)[name]) is not None] for name in FIGURES}
    return {
        "format_version": FORMAT_VERSION,
        **inputs,
        "sections": sum(name is not None for name in saved.names),
        "shape": list(warped.pyramid.levels[0].shape),
        "dtype": content.dtype.name,
        "channels": [name or str(index) for index, name in enumerate(content.channels)],
        "spacing_um": list(saved.spacing_um),
        "pixel": float(alignment.pixel),
        "magnification": alignment.magnification and float(alignment.magnification),
        "flagged": [
            {"z": z, "file": saved.names[z], "flag": each.flag} for z, each in enumerate(placements) if each.flag
        ],
        **{f"median_{name}": round(statistics.median(x), 4) if x else None for name, x in values.items()},
        "tiles": warped.tiles,
        "tiles_reused": warped.tiles_reused,
        "settings": {field.name: _plain(getattr(settings, field.name)) for field in dataclasses.fields(settings)},
        "device": device,
        "bigcount_version": bigcount.__version__,
    }


def show_spacing(spacing_um: Sequence[float | None]) -> str:
    return " × ".join(f"{size:.4g}" if size else "?" for size in spacing_um) + " µm" if any(spacing_um) else "unknown"


def announce_input(stack: Stack, content: Content, spacing_um: Sequence[float | None]) -> None:
    for title, images in (("Sections", stack.sections), ("Reference", stack.references or [])):
        if present := list(filter(None, images)):
            along = zip(*(image.shape for image in present), strict=True)
            sizes = " to ".join(dict.fromkeys(map(show, zip(*((min(x), max(x)) for x in along), strict=True))))
            logger.info(
                "%-9s %d, from %s to %s, of %s pixels", title, len(present), present[0].name, present[-1].name, sizes
            )
    names = ", ".join(name or str(index) for index, name in enumerate(content.channels))
    logger.info("Channels  %s, of %s", names if content.channels[1:] else content.channels[0] or "one", content.dtype)
    remedy = "" if all(spacing_um) else "; pass --spacing Z,Y,X to record it"
    logger.info("Spacing   %s%s", show_spacing(spacing_um), remedy)


def announce_flags(rows: Sequence[Row]) -> None:
    for flag, meaning in MEANINGS.items():
        flagged = [row for row in rows if row["flag"] == flag]
        if names := [f"{row['file']} (z {row['z']})" if row["file"] else f"z {row['z']}" for row in flagged]:
            logger.warning("Flagged as %s: %s; %s.", flag, few(names), meaning)


def _plain(value: Any) -> Any:
    """A setting may have been given as one of NumPy's numbers, which JSON does not know."""
    return value.item() if hasattr(value, "item") else value
