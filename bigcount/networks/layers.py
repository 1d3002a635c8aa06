"""The counting generator's layers and heads, stated once for training, for quantising and for counting.

Nothing runs at full resolution. Each cell of 4³ voxels is folded into channels, and the heads unfold theirs again.
"""

from typing import NamedTuple

from bigcount.geometry import Box, as_shape

LARGEST_WEIGHT = 64  #: of the integer layers
CELL = 4  #: voxels along each side of a cell

#: The image's byte that the first layer takes for 0, and the bytes in its unit.
INPUT_ZERO = INPUT_UNIT = 64


class LayerShape(NamedTuple):
    """A convolution on cells, followed by a ReLU. Beyond the volume's faces it sees zeros."""

    sources: tuple[int, ...]  #: whose channels it takes: 0 is the folded image, and 1 the first layer
    width: int
    kernel: int
    dilation: int = 1

    @property
    def reach(self) -> int:
        """How many cells the layer looks beyond its own, to each side."""
        return self.dilation * ((self.kernel - 1) // 2)


class Head(NamedTuple):
    """A linear map from the last layer. Counting gets it as bytes, with 0 at ``OUTPUT_ZERO``."""

    samples: int  #: along each side of a cell
    channels: int
    step: float  #: what one unit of its bytes stands for
    gain: float = 1  #: by which its values are multiplied, so that all heads learn with weights of one size
    start: float = 0  #: its value before training

    @property
    def width(self) -> int:
        """The head's channels for one cell."""
        return self.samples**3 * self.channels


OUTPUT_ZERO = 128

HEADS = {
    "distance": Head(4, 1, 1 / 32, start=-3),  # the logit of the distance map
    "inside": Head(4, 1, 1 / 16, start=-1.5),  # the logit of lying in a nucleus, as large as it looks
    "votes": Head(2, 3, 1 / 8, gain=4),  # the way to that nucleus's centre, in voxels
    "sizes": Head(1, 3, 1 / 64),  # the logarithm of its extents, over the model's diameter
}


def layers_of(width: int, last_width: int) -> list[LayerShape]:
    """List the layers of a voting generator. The first sees each cell with half a cell around it."""
    quarter = max(width // 4, 1)
    return [
        LayerShape((0,), 5 * quarter, 2),
        LayerShape((1,), 4 * quarter, 3),
        LayerShape((2,), 3 * quarter, 3),
        LayerShape((3,), 3 * quarter, 3, dilation=2),
        LayerShape((4,), 3 * quarter, 3),
        LayerShape((1, 2, 3, 5), last_width, 1),
    ]


def input_widths(layers: list[LayerShape]) -> list[int]:
    """Return the channels that each layer takes."""
    widths = [CELL**3, *(layer.width for layer in layers)]
    return [sum(widths[source] for source in layer.sources) for layer in layers]


def integer_layers(layers: list[LayerShape]) -> dict[str, tuple[LayerShape, int]]:
    """Return each layer's shape and input channels: by its number from 1, and then the heads by their names."""
    hidden = {str(number): pair for number, pair in enumerate(zip(layers, input_widths(layers), strict=True), 1)}
    return hidden | {name: (LayerShape((), head.width, 1), layers[-1].width) for name, head in HEADS.items()}


def in_cells(box: Box) -> Box:
    """Return a box of whole cells, with the cell as its unit."""
    return Box(as_shape(at // CELL for at in box.start), as_shape(at // CELL for at in box.stop))


def in_voxels(cells: Box) -> Box:
    """Return a box of cells with the voxel as its unit."""
    return Box(as_shape(at * CELL for at in cells.start), as_shape(at * CELL for at in cells.stop))
