"""Open whatever the user gave as a stack of sections, with their references."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import zarr

from bigcount.errors import BigcountError
from bigcount.io.readers import find_reader, is_foreign, is_named_as_image
from bigcount.io.readers.tiff import read_tiff
from bigcount.io.readers.zarr import is_zarr
from bigcount.io.remote import is_url
from bigcount.io.volume import read_errors
from bigcount.registration.numbering import pair, put_in_order, with_gaps
from bigcount.registration.picture import JPEG, PNG, read_picture
from bigcount.registration.section import Section
from bigcount.registration.stored import read_array, read_tiff_section, read_volume
from bigcount.text import show

__all__ = ["Section", "Stack", "open_stack"]

SIDES = (16, 2**18)
MOST_PLANES = 20_000
_PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".webp", ".heic")


@dataclass(frozen=True)
class Stack:
    sections: list[Section | None]  #: one for each plane, and None where a number is missing
    references: list[Section | None] | None = None  #: as many, and None only where the section is missing too
    paths: tuple[Path, ...] = ()  #: the files and folders that were given


def open_stack(sections: Any, references: Any = None, *, is_labels: bool = False) -> Stack:
    """List the images, reading no more than their headers.

    Each of the two is a folder of images, one volume, an array of (z, y, x) or (z, y, x, channel), or a list of paths
    and arrays with None for what is missing.
    """
    files = _list_folder(sections)
    places = files and with_gaps(files)
    images = _open_images(places or sections, "section", is_labels)
    paths = tuple(Path(each) for given in (sections, references) for each in _as_list(given) if _is_path(each))
    if references is None:
        return Stack(images, None, paths)
    others = _list_folder(references)
    if places and others:
        return Stack(images, _open_images(pair(places, others), "reference", False), paths)
    found = _open_images(others or references, "reference", False)
    return Stack(images, _pair_by_order(images, found), paths)


def _as_list(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and not is_url(given)


def _list_folder(given: Any) -> list[Path] | None:
    """Return a folder's images in order, or None if this is no folder of them."""
    if not _is_path(given) or not (folder := Path(given)).is_dir() or is_zarr(folder):
        return None
    with read_errors(str(folder)):
        files = [path for path in folder.iterdir() if not (path.name.startswith(".") or path.is_dir())]
        # What is only named as an image is listed to be refused, or the stack would lack a section unnoticed.
        images = [path for path in files if _is_named_as_image(path) or _is_picture(path) or _is_tiff(path)]
    if not images:
        raise BigcountError(f"{folder} holds no PNG, JPEG or TIFF image; give the folder that holds the sections.")
    _require_few(len(images))
    return put_in_order(images)


def _is_named_as_image(path: Path) -> bool:
    return path.suffix.lower() in _PICTURES or is_named_as_image(path) or is_foreign(path)


def _is_picture(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(PNG)).startswith((PNG, JPEG))


def _is_tiff(path: Path) -> bool:
    return find_reader(path) is read_tiff


def _open_images(given: Any, kind: str, is_labels: bool) -> list[Section | None]:
    images: list[Section | None]
    if _is_path(given) and _is_picture(Path(given)):
        raise BigcountError(f"{given} is a single image; give the folder that holds the {kind}s.")
    if isinstance(given, str | os.PathLike | zarr.Group) or (isinstance(given, zarr.Array) and given.ndim == 3):
        images = [*read_volume(given)]
    elif isinstance(given, list | tuple) or getattr(given, "ndim", 0) in (3, 4):
        _require_few(count := given.shape[0] if hasattr(given, "shape") else len(given))
        images = [_open_image(given[z], f"{kind} {z}", is_labels) for z in range(count)]
    else:
        raise BigcountError(f"The {kind}s are no stack; give a folder, a volume, or a list of paths or arrays.")
    _require_few(len(images))
    if not any(images):
        raise BigcountError(f"There is no {kind} in the list; give a path or an array for each.")
    for image in filter(None, images):
        if min(image.shape) < SIDES[0] or max(image.shape) > SIDES[1]:
            raise BigcountError(
                f"{image.name} measures {show(image.shape)} pixels; give {kind}s of {SIDES[0]} to {SIDES[1]:,} a side."
            )
    return images


def _open_image(given: Any, name: str, is_labels: bool) -> Section | None:
    if given is None:
        return None
    if not _is_path(given):
        return read_array(name, given)
    if not (path := Path(given)).exists():
        raise BigcountError(f"{path} does not exist; check the path.")
    with read_errors(str(path)):
        if read := read_picture if _is_picture(path) else read_tiff_section if _is_tiff(path) else None:
            # A file's name need not be valid Unicode, but one in a table must be.
            return replace(read(path, is_labels), name=path.name.encode(errors="backslashreplace").decode())
    raise BigcountError(f"{path} is not a PNG, JPEG or TIFF image; save it as one, or move it away.")


def _require_few(planes: int) -> None:
    if planes > MOST_PLANES:
        raise BigcountError(f"The stack has {planes:,} planes, more than {MOST_PLANES:,}; register it in parts.")


def _pair_by_order(sections: list[Section | None], references: list[Section | None]) -> list[Section | None]:
    """Take a reference for each plane, or one for each section that is there."""
    present = sum(map(bool, sections))
    if len(references) == present:
        remaining = iter(references)
        references = [section and next(remaining) for section in sections]
    if len(references) != len(sections) or any(a and not b for a, b in zip(sections, references, strict=True)):
        names = [reference.name for reference in references if reference]
        raise BigcountError(
            f"The {len(names)} references, {names[0]} to {names[-1]}, cannot be paired with {present} sections; "
            "give one for each section, in the same order."
        )
    return references
