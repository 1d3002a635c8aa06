"""Find the sources in folders, and tell a folder of slices from a folder of stacks."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Scene
from bigcount.io.output import WORK
from bigcount.io.readers import KINDS, find_reader, is_foreign, is_named_as_image, read_file
from bigcount.io.readers.hdf5 import linked_files, read_hdf5
from bigcount.io.readers.slices import Slices, read_slices, sequences
from bigcount.io.readers.tiff import find_set, read_companion, read_slice, read_tiff, tiff_set
from bigcount.io.readers.zarr import is_zarr, read_zarr, read_zipped, zipped_root
from bigcount.io.remote import is_url
from bigcount.io.volume import read_errors

#: Hidden files, what file servers leave behind, and HDF5 files of programs that keep no images in them.
_STRAY = re.compile(r"\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|.*\.(?:ilp|mat|h5ad)", re.IGNORECASE | re.DOTALL)
_PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".bmp")


@dataclass(frozen=True)
class _Contents:
    slices: Slices  #: empty unless it is a folder of slices
    others: list[Path]  #: the other files that are sources, and the folders, in natural order
    pictures: list[Path]  #: numbered PNGs and the like, where they are all the images that it holds


def find_sources(paths: Iterable[str | os.PathLike[str]]) -> list[Path | str]:
    """List the sources among files, folders and URLs, each once. What is damaged is listed, to be refused later."""
    sources: list[Path | str] = []
    searched: set[str] = set()
    for given in paths:
        if is_url(given):
            sources.append(str(given))
        elif not (path := Path(given)).is_dir():
            sources.append(path)
        elif _real(path) not in searched:
            # A folder without images is listed to be refused, unless a shell's * has picked up earlier results.
            sources += list(_search(path, searched)) or [path] * (not (path / WORK).exists())
    # Folders were cleared of parts as they were searched, but a shell's * gives every member of a set.
    leads = _leads([source for source in sources if isinstance(source, Path)])
    unique: dict[str, Path | str] = {}
    for source in sources:
        if isinstance(source, str):
            unique.setdefault(source.rstrip("/"), source)
        elif source in leads:
            unique.setdefault(_real(leads[source]), leads[source])
    return list(unique.values())


def read_path(path: Path) -> list[Scene]:
    """Read a file, a zarr store, a folder of slices, or a folder that holds one source."""
    if is_zarr(path):
        return read_zarr(path)
    if not path.is_dir() or is_named_as_image(path):
        return read_file(path)
    contents = _survey(path)
    if contents.slices:
        return read_slices(path, contents.slices)
    if contents.pictures:
        raise BigcountError(
            f"{path} holds slices such as {contents.pictures[0].name}, in a format that bigcount does not read; "
            "save them as TIFF."
        )
    found = list(_search(path, set()))
    if len(found) == 1 and found != [path]:
        return read_path(found[0])
    if not found:
        raise BigcountError(f"{path} holds no {KINDS} image; check the path, or convert its files to one of those.")
    raise BigcountError(
        f"{path} holds {len(found)} separate images, not numbered slices of one; name one of them, such as {found[0]}."
    )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a key by which numbers sort by their value.

    >>> sorted(["b10", "B9", "a"], key=natural_order)
    ['a', 'B9', 'b10']
    """
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"([0-9]+)", name))], name


def _real(path: Path) -> str:
    return os.path.realpath(path)  # unlike Path.resolve, it takes a link to itself


def _search(folder: Path, searched: set[str]) -> Iterator[Path]:
    searched.add(_real(folder))
    try:
        contents = None if is_zarr(folder) or is_named_as_image(folder) else _survey(folder)
    except OSError:  # opening it will give the reason
        contents = None
    if contents is None or contents.slices or contents.pictures:
        yield folder
    for path in contents.others if contents else ():
        if not path.is_dir():
            yield path
        elif not (_real(path) in searched or Path(_real(folder)).is_relative_to(_real(path))):
            yield from _search(path, searched)


def _survey(folder: Path) -> _Contents:
    entries = sorted((p for p in folder.iterdir() if not _STRAY.fullmatch(p.name)), key=lambda p: natural_order(p.name))
    leads = _leads([path for path in entries if path.is_dir() or _is_image(path)])
    files = [path for path in leads if not path.is_dir() and not is_foreign(path)]
    planes = {path: plane for path in files if (plane := _as_slice(path))}
    readable = {path for path, plane in planes.items() if isinstance(plane, Image)}
    # A file that cannot be read is a slice only if it is named like one that can.
    groups = [{name.path for name in group} for group in sequences(planes)]
    numbered = set[Path]().union(*(group for group in groups if group & readable))
    planes = {path: plane for path, plane in planes.items() if path in readable or path in numbered}
    # A few planes among stacks are their projections or previews, not the slices of one more.
    slices = planes if len(numbered & readable) > max(1, 3 * (len(files) - len(planes))) else {}
    series = sequences(path for path in entries if path.suffix.lower() in _PICTURES) if not files else []
    pictures = [name.path for group in series if len(group) > 3 for name in group]  # fewer are snapshots
    return _Contents(slices, [lead for path, lead in leads.items() if path not in slices], pictures)


def _is_image(path: Path) -> bool:
    with contextlib.suppress(Exception):  # what cannot be read goes by its name
        reader = find_reader(path)
        if reader is read_zipped:
            return zipped_root(path) is not None
        if reader is read_companion:
            return bool(find_set(path).members)
        if reader:
            return True
    return is_named_as_image(path) or is_foreign(path) or not os.path.exists(path)  # noqa: PTH110 (it never raises)


def _as_slice(path: Path) -> Image | BigcountError | None:
    """Return a file's plane, or why it cannot be read as a TIFF, or None if it is an image of another kind."""
    try:
        with read_errors(str(path)):
            if (reader := find_reader(path)) is None:
                read_file(path)
            return read_slice(path) if reader is read_tiff else None
    except BigcountError as error:
        return error


def _leads(paths: list[Path]) -> dict[Path, Path]:
    """Drop the files that are only parts of another source, and map the rest to the file by which each is opened."""
    leads, parts = {}, set[str]()
    # Some programs write an IMS file's header twice, the second time as .h5.
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".ims"):
        if _real(path) not in parts:
            lead, members = _parts(path)
            if not members or not members <= parts:
                leads[path] = lead
            parts |= members
    return {path: leads[path] for path in paths if path in leads and _real(leads[path]) not in parts}


def _parts(path: Path) -> tuple[Path, set[str]]:
    with contextlib.suppress(Exception):  # what is damaged stands for itself
        reader = find_reader(path)
        if reader is read_hdf5:
            return path, set(map(_real, linked_files(path))) - {_real(path)}
        found = find_set(path) if reader is read_companion else tiff_set(path) if reader is read_tiff else None
        if found:
            return found.header, set(map(_real, found.members))
    return path, set()
