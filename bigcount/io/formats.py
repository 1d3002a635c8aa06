"""Tell a file's format from its content, and hand it to its reader."""

from pathlib import Path

from bigcount.errors import BigcountError
from bigcount.io.image import Scene
from bigcount.io.tiff_reader import read_tiff
from bigcount.io.zarr_reader import is_zarr, read_zarr, read_zipped


def read_path(path: Path) -> list[Scene]:
    if not path.exists():
        raise BigcountError(f"{path} does not exist; check the path.")
    if is_zarr(path):
        return read_zarr(path)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2)
        if start in (b"II", b"MM"):
            return [Scene.of(read_tiff(path))]
        if start == b"PK":
            return read_zipped(path)
    remedy = "name one of those, or join its slices into a stack" if path.is_dir() else "convert it to one of those"
    raise BigcountError(f"{path} is not a zarr array, an OME-Zarr image or a TIFF stack; {remedy}.")
