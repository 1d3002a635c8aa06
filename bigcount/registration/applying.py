"""Apply a registration's transforms to other images of the same sections."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distributed import Client

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import WAIT_SECONDS
from bigcount.errors import BigcountError
from bigcount.io.output import OutputFolder, discard, local_path, require_new, require_outside
from bigcount.progress import Progress
from bigcount.registration.content import Content
from bigcount.registration.numbering import few, stem
from bigcount.registration.saved import Saved, load
from bigcount.registration.section import Section
from bigcount.registration.stack import open_stack
from bigcount.registration.warping import require_shared, warp_stack
from bigcount.text import show

logger = logging.getLogger("bigcount")


def warp(
    registration: str | os.PathLike[str],
    sections: Any,
    out: str | os.PathLike[str],
    *,
    labels: bool = False,
    workers: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: Progress = False,
) -> Path:
    """Warp other channels or labels as their sections were warped, and return the path of the new OME-Zarr image.

    Parameters
    ----------
    registration
        The folder that ``register`` wrote, or what it returned.
    sections
        In any form that ``register`` takes, with the sizes of the registered sections. They are matched by name if
        all names are known, and otherwise by order.
    out
        The folder to make. It must not exist, and it appears only once it is whole.
    labels
        Take the nearest pixel, and 0 wherever there is none. Labels may be given for only some sections.
    workers, scheduler, client, wait, progress
        As for ``register``.
    """
    cluster, saved = Cluster("cpu", workers, scheduler, client, wait), load(registration)
    path, stack = local_path(out), open_stack(sections, is_labels=labels)
    matched = _match(stack.sections, saved, labels)
    content = Content.of(matched, labels)
    for source in stack.paths:
        require_outside(path, source)
    require_new(path)
    hidden = path.with_name(f".{path.name}.unfinished")
    with OutputFolder(hidden).locked() as output, cluster.start() as runner:
        require_shared(runner, output.work)
        warped = warp_stack(runner, matched, saved, content, output.work, progress)
        require_new(path)
        warped.pyramid.folder.rename(path)
    discard(output.work)
    with contextlib.suppress(OSError):
        hidden.rmdir()
    return path


def _match(given: Sequence[Section | None], saved: Saved, is_labels: bool) -> list[Section | None]:
    """Return the image for each plane."""
    present = list(filter(None, given))
    planes = [z for z, name in enumerate(saved.names) if name is not None]
    by_name = {stem(name): z for z, name in enumerate(saved.names) if name is not None}
    named = [by_name.get(stem(section.name), -1) for section in present]
    if len(by_name) == len(planes) and -1 not in named and len(set(named)) == len(named):
        places = named
    elif len(present) == len(planes):
        places = planes
    elif len(given) == len(saved.names):
        places = [z for z, section in enumerate(given) if section]
    else:
        raise BigcountError(
            f"{len(present)} images cannot be matched with the {len(planes)} sections that were registered; "
            "give one for each, or name them as those were named."
        )
    matched = dict(zip(places, present, strict=True))
    if lacking := [str(saved.names[z]) for z in planes if z not in matched]:
        if not is_labels:
            raise BigcountError(f"There is no image for {few(lacking)}; give one for each section that was registered.")
        logger.warning("There are no labels for %s, whose planes are left 0.", few(lacking))
    for z in planes:
        if z in matched and matched[z].shape != (shape := saved.shapes[z]):
            raise BigcountError(
                f"{matched[z].name} measures {show(matched[z].shape)}, but {saved.names[z]} was registered at "
                f"{show(shape or ())}; give images of the same size as their sections."
            )
    return [matched.get(z) if name else None for z, name in enumerate(saved.names)]
