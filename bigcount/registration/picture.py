"""Sections in PNG and JPEG files, which can only be decoded whole."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from bigcount.errors import BigcountError
from bigcount.io.image import digest_states, stat_files
from bigcount.io.volume import read_errors
from bigcount.registration.sections import RGB, Read, Section, Size, area_average
from bigcount.text import show

PNG, JPEG = b"\x89PNG", b"\xff\xd8\xff"
MOST_PIXELS = 2**28
_OVERSAMPLING = 4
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


@dataclass(frozen=True, eq=False)
class Picture(Section):
    path: Path
    turn: tuple[bool, int, int]
    is_labels: bool  #: then a palette's indices are the values

    def open(self) -> Read:
        pixels = self._upright(self._decode(1))
        return lambda ys, xs: pixels[:, ys, xs]

    def reduced(self, shape: Size) -> NDArray[np.float32]:
        order = -1 if self.turn[0] else 1
        (height, width), (rows, columns) = self.shape[::order], shape[::order]
        # A JPEG's blocks decode to a half, a quarter or an eighth of their size, in place.
        pixels = self._decode(max(min(height // rows, width // columns) // _OVERSAMPLING, 1))
        factor = 2 ** round(math.log2(width / pixels.shape[2]))
        extent = (height / factor, width / factor)
        means = area_average(lambda ys, xs: pixels[:, ys, xs], extent, len(pixels), 1, (rows, columns))
        return np.ascontiguousarray(self._upright(means))

    def _upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        swapped, down, across = self.turn
        return (pixels.swapaxes(1, 2) if swapped else pixels)[:, ::down, ::across]

    def _decode(self, shrink: int) -> NDArray[Any]:
        with read_errors(str(self.path)), _open(self.path) as image:
            if self.dtype.itemsize == 2:  # Pillow keeps only 8 bits of a colour
                pixels = imagecodecs.png_decode(self.path.read_bytes())
            elif self.is_labels and image.mode == "P":
                pixels = np.asarray(image)
            else:
                image.draft(None, (image.width // shrink, image.height // shrink))
                has_alpha = image.has_transparency_data and not self.is_labels
                mode = ("RGB" if self.channels == RGB else "L") + "A" * has_alpha
                pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
        colours, alpha = planes[: len(self.channels)], planes[len(self.channels) :]
        return _on_backdrop(colours, alpha[0]) if len(alpha) and not self.is_labels else colours


def read_picture(path: Path, is_labels: bool) -> Picture:
    with _open(path) as image, path.open("rb") as file:
        is_deep = image.format == "PNG" and file.read(_PNG_DEPTH_AT + 1)[-1] == 16
        is_colour = image.mode in ("RGB", "RGBA", "CMYK") or (image.mode == "P" and not is_labels and _is_tinted(image))
        # The base class looks no further than the header, where a PNG's own method would decode the image.
        turn = _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1), (False, 1, 1))
        shape = (image.width, image.height) if turn[0] else (image.height, image.width)
        if is_deep and image.mode == "RGBA":  # which is how Pillow opens 16 bits of grey and alpha too
            is_colour = bool(file.read(1)[0] & 2)
    if math.prod(shape) > MOST_PIXELS:
        raise BigcountError(
            f"{path} measures {show(shape)}, more than the {MOST_PIXELS:,} pixels that a PNG or JPEG may have; "
            "save the sections as tiled TIFF."
        )
    place = path.resolve()
    dtype, channels = np.dtype(np.uint16 if is_deep else np.uint8), RGB if is_colour else (None,)
    stamp = digest_states(is_labels, stat_files([str(place)]))
    return Picture(path.name, shape, dtype, channels, stamp, (None,) * 3, shape, place, turn, is_labels)


def _open(path: Path) -> ImageFile.ImageFile:
    """Open a file without Pillow's limit on its size, which real sections pass."""
    with path.open("rb") as file:
        is_png = file.read(len(PNG)) == PNG
    return PngImagePlugin.PngImageFile(path) if is_png else JpegImagePlugin.JpegImageFile(path)


def _is_tinted(image: Image.Image) -> bool:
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
