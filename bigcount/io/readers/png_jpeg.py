"""PNG and JPEG files, which can only be decoded whole.

They hold serial sections and no volume, so ``find_reader`` and the search of folders pass over them.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, ImageFile, JpegImagePlugin, PngImagePlugin

from bigcount.errors import BigcountError
from bigcount.io.image import FileArray, Image, Index, Level
from bigcount.text import show

_PNG, _JPEG = b"\x89PNG", b"\xff\xd8\xff"
MOST_PIXELS = 2**28
_PNG_DEPTH_AT = 24  # the byte of the header that gives the bits of a sample
#: For each EXIF orientation: whether to swap the axes, and then the steps along y and x.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Picture(FileArray):
    """A PNG or JPEG as (channel, y, x), turned as a viewer shows it. Every read decodes the whole file."""

    turn: tuple[bool, int, int]  #: whether to swap the stored axes, and then the steps along y and x
    is_labels: bool  #: then a palette's indices are the values, and transparency is ignored

    def __getitem__(self, index: Index) -> NDArray[Any]:
        return self.upright(self._decode(1))[index]

    def draft(self, shrink: int) -> tuple[NDArray[Any], tuple[float, float]]:
        """Decode (channel, y, x) as stored, up to ``shrink`` times smaller if the format makes that quicker.

        Also return the image's height and width in those pixels, which may end within the last row and column.
        """
        pixels = self._decode(shrink)
        height, width = self.shape[:0:-1] if self.turn[0] else self.shape[1:]
        factor = 2 ** round(math.log2(width / pixels.shape[2]))  # a JPEG's blocks decode to 1/2, 1/4 or 1/8
        return pixels, (height / factor, width / factor)

    def upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Turn and mirror (channel, y, x) pixels from how they are stored to how they are shown."""
        swapped, down, across = self.turn
        return (pixels.swapaxes(1, 2) if swapped else pixels)[:, ::down, ::across]

    def _decode(self, shrink: int) -> NDArray[Any]:
        with _open(self.path) as image:
            if self.dtype.itemsize == 2:  # Pillow keeps only 8 bits of a colour
                pixels = imagecodecs.png_decode(self.path.read_bytes())
            elif self.is_labels and image.mode == "P":
                pixels = np.asarray(image)
            else:
                image.draft(None, (image.width // shrink, image.height // shrink))
                has_alpha = image.has_transparency_data and not self.is_labels
                mode = ("RGB" if self.shape[0] == 3 else "L") + "A" * has_alpha
                pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
        colours, alpha = planes[: self.shape[0]], planes[self.shape[0] :]
        return _on_backdrop(colours, alpha[0]) if len(alpha) and not self.is_labels else colours


def is_picture(path: Path) -> bool:
    """Tell whether a file starts as a PNG or a JPEG does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_PNG)).startswith((_PNG, _JPEG))


def read_picture(path: Path, is_labels: bool = False) -> Image:
    """Open a PNG or JPEG as a grey or RGB image of (channel, y, x), reading only its header."""
    with _open(path) as image, path.open("rb") as file:
        is_deep = image.format == "PNG" and file.read(_PNG_DEPTH_AT + 1)[-1] == 16
        is_colour = image.mode in ("RGB", "RGBA", "CMYK") or (image.mode == "P" and not is_labels and _is_tinted(image))
        # The base class looks no further than the header, where a PNG's own method would decode the image.
        turn = _TURNS.get(ImageFile.ImageFile.getexif(image).get(ExifTags.Base.Orientation, 1), (False, 1, 1))
        shape = (image.width, image.height) if turn[0] else (image.height, image.width)
        if is_deep and image.mode == "RGBA":  # which is how Pillow opens 16 bits of grey and alpha too
            is_colour = bool(file.read(1)[0] & 2)
    if math.prod(shape) > MOST_PIXELS:
        raise BigcountError(
            f"{path} measures {show(shape)}, more than the {MOST_PIXELS:,} pixels that a PNG or JPEG may have; "
            "save the sections as tiled TIFF."
        )
    size, dtype = (3 if is_colour else 1, *shape), np.dtype(np.uint16 if is_deep else np.uint8)
    array = Picture(size, dtype, size, path.resolve(), turn, is_labels)
    return Image([Level(array)], "cyx", tuple("RGB") if is_colour else ())


def _open(path: Path) -> ImageFile.ImageFile:
    """Open a file without Pillow's limit on its size, which real sections pass."""
    with path.open("rb") as file:
        is_png = file.read(len(_PNG)) == _PNG
    return PngImagePlugin.PngImageFile(path) if is_png else JpegImagePlugin.JpegImageFile(path)


def _is_tinted(image: ImageFile.ImageFile) -> bool:
    colours = np.frombuffer(bytes(image.palette.palette if image.palette else b""), np.uint8).reshape(-1, 3)
    return bool((colours != colours[:, :1]).any())


def _on_backdrop(colours: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Make what is transparent white around bright tissue, as on a slide, and black around dark, as in fluorescence."""
    full = np.iinfo(alpha.dtype).max
    clear = alpha <= full // 2
    if not clear.any():
        return colours
    is_bright = not clear.all() and colours.mean(where=~clear) > full / 3
    return np.where(clear, alpha.dtype.type(full if is_bright else 0), colours)
