"""Tell a file's format from its content, and hand it to its reader."""

import re
from collections.abc import Callable
from pathlib import Path

from bigcount.errors import BigcountError
from bigcount.io.image import Scene
from bigcount.io.readers.czi import read_czi
from bigcount.io.readers.hdf5 import read_hdf5
from bigcount.io.readers.lif import read_lif
from bigcount.io.readers.nd2 import read_nd2
from bigcount.io.readers.tiff import read_companion, read_tiff
from bigcount.io.readers.zarr import read_zipped
from bigcount.io.volume import unreadable

FileReader = Callable[[Path], list[Scene]]

KINDS = "zarr, OME-Zarr, TIFF, CZI, ND2, LIF, IMS or HDF5"
_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".ome", ".czi", ".nd2", ".lif", ".ims", ".h5", ".hdf5")
_ZARR_SUFFIXES = (".zarr", ".zarr.zip", ".ozx")
#: Microscopy formats that bigcount does not read.
_FOREIGN = re.compile(
    r".*\.(?:oir|oib|oif|vsi|dv|r3d|nii|nii\.gz|nrrd|mha|mhd|mrc|ics|sld|sldy|zvi|lof|xlef|lei|mvd2|dcimg|klb|dm[34]"
    r"|obf|msr|v3draw|dcm)",
    re.IGNORECASE | re.DOTALL,
)
_SIGNATURES: dict[bytes, FileReader] = {
    rb"II[*+]\0|MM\0[*+]": read_tiff,
    rb"ZISRAWFILE": read_czi,
    rb"\xda\xce\xbe\n": read_nd2,
    rb"p\0\0\0.{4}\*.{4}<\0": read_lif,
    rb"(?:.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n": read_hdf5,
    rb"PK\x03\x04": read_zipped,
    rb"(?:\xef\xbb\xbf)?\s*<.*(?<![\w:])OME\s.*<Image\s": read_companion,
}


def find_reader(path: Path) -> FileReader | None:
    """Return the reader for a file's first bytes, or None if there is none."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(2**14)
    if start.startswith(b"\0\0\0\x0cjP") and path.suffix.lower() == ".nd2":  # the oldest start as any JPEG 2000 does
        return read_nd2
    return next((reader for signature, reader in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)


def is_named_as_image(path: Path) -> bool:
    """Tell whether a path has the suffix of a format that bigcount reads."""
    return path.name.lower().endswith(_ZARR_SUFFIXES if path.is_dir() else _SUFFIXES + _ZARR_SUFFIXES)


def is_foreign(path: Path) -> bool:
    """Tell whether a path has the suffix of a microscopy format that bigcount does not read."""
    return bool(_FOREIGN.fullmatch(path.name))


def read_file(path: Path) -> list[Scene]:
    """Return a file's scenes, or raise an error that says why it has none."""
    if reader := find_reader(path):
        return reader(path)
    if path.is_symlink() and not path.exists():
        raise BigcountError(f"{path} is a link to {path.readlink()}, which is missing; restore it, or remove the link.")
    if not path.exists():
        raise BigcountError(f"{path} does not exist; check the path.")
    if is_foreign(path):
        raise BigcountError(f"{path} is in a format that bigcount does not read; save it as OME-TIFF, as Fiji can.")
    if is_named_as_image(path):
        raise unreadable(
            str(path), "its metadata is missing" if path.is_dir() else "it does not start as an image does"
        )
    raise BigcountError(f"{path} is not a {KINDS} image; convert it to one of those.")
