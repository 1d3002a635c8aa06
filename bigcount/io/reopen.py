"""Reopen the image of a finished count."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bigcount.errors import BigcountError
from bigcount.geometry import show
from bigcount.io.counted import Counted
from bigcount.io.remote import is_url
from bigcount.io.sources import Selection, open_volumes
from bigcount.io.volume import Volume


def reopen(counted: Counted, source: Any = None, *, boxed: bool = False) -> Volume:
    """Open the whole level that was counted, so that the table's positions index it; or only its box."""
    summary = counted.summary
    if source is None:
        source = summary.get("input_path") or summary["input"]
        if not (is_url(source) or summary.get("input_path")):
            raise BigcountError(
                f"{counted.folder} does not say where its image is; give the file with --input, "
                "or the array as source= in Python."
            )
        if not (is_url(source) or Path(source).exists()):
            raise BigcountError(f"The counted image is no longer at {source}; give its new place with --input.")
    scene = "/".join(name for name in (summary["well"], summary["scene"]) if name is not None)
    times = None if summary["timepoint"] is None else [summary["timepoint"]]
    chosen = Selection(summary["channel"], [scene] if scene else None, times, None, summary["level"], summary["axes"])
    if boxed:
        return open_volumes(source, replace(chosen, box=summary["box"]))[0]
    # An array of z, y and x stands for the channel and time point that were counted.
    is_chosen = getattr(source, "ndim", None) == 3 and len(summary["axes"] or "") != 3
    volume, *others = open_volumes(source, None if is_chosen else chosen)
    if others or (list(volume.shape), volume.dtype.name) != (summary["shape"], summary["dtype"]):
        held = f"{len(others) + 1} volumes" if others else f"{show(volume.shape)} voxels of {volume.dtype.name}"
        raise BigcountError(
            f"{volume.source} holds {held}, but the count was of {show(summary['shape'])} voxels of "
            f"{summary['dtype']}; give the counted image with --input."
        )
    return volume
