"""The counter without torch: its layers and heads, stated once for training and counting, and its weight files.

Nothing runs at full resolution. Each cell of 4³ voxels is folded into channels, and the heads unfold theirs again.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape
from bigcount.io.output import replacing

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_WEIGHT = 64  #: the greatest magnitude of a weight in the integer layers
CELL = 4  #: voxels along each side of a cell

#: The image's byte that the first layer takes for 0, and the bytes in its unit.
INPUT_ZERO = INPUT_UNIT = 64
OUTPUT_ZERO = 128  #: the byte of a head that stands for 0

SHIPPED = Path(__file__).with_name("counter.safetensors")
FORMAT_VERSION = 2
INTEGER = "integer."  #: what the names of the integer layers' tensors begin with
INTEGER_PARTS = {"weights": "int8", "factors": "float32", "offsets": "int32"}  #: of each such layer
_BRIGHTEST = 30  # times a nucleus; the model sees all that is brighter as this
SATURATED = math.log(1 + 5 * _BRIGHTEST, 6) - 1e-4  #: and that as a little over this level
Tensors = dict[str, NDArray[Any]]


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


HEADS = {
    "distance": Head(4, 1, 1 / 32, start=-3),  # the logit of the distance map
    "inside": Head(4, 1, 1 / 16, start=-1.5),  # the logit of lying in a nucleus, as large as it looks
    "votes": Head(2, 3, 1 / 8, gain=4),  # the way to that nucleus's centre, in voxels
    "sizes": Head(1, 3, 1 / 64),  # the logarithm of its extents, over the model's diameter
}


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


@dataclass(frozen=True)
class ModelConfig:
    """A generator's kind and size, and how to read its distance map. The defaults are the shipped model's.

    ``train_counter`` takes one as ``settings``, and the weight file keeps it.
    """

    network: Literal["voting", "folded", "plain"] = "voting"
    fine: int = 32  #: channels of the first layers
    coarse: int = 80  #: and of the last; a plain generator has only the former
    depth: int = 3  #: the 3³ layers of a plain generator, or at a folded one's coarsest level
    diameter: float = 9.0  #: the nucleus size that it was trained on, in voxels
    threshold: float = 0.5  #: cores are the voxels above this
    ceiling: int = 256  #: and below this level, of 255
    min_core: int = 2  #: the fewest voxels in a core
    min_rise: float = 0.3  #: the least that a core's peak lies above the threshold, in logits

    def __post_init__(self) -> None:
        sizes = 1 <= self.fine <= 1024 and 1 <= self.coarse <= 1024 and 1 <= self.depth <= 16
        cores = 0 < self.threshold < 1 and 1 <= self.ceiling <= 256 and self.min_core >= 1 and self.min_rise >= 0
        if not (self.network in ("voting", "folded", "plain") and sizes and cores and 2 <= self.diameter <= 64):
            raise BigcountError(f"{self} is out of range; give a known network, sizes from 1 and a threshold below 1.")

    @property
    def votes(self) -> bool:
        """Whether the generator also gives outlines, centres and sizes. Such a one counts in integers."""
        return self.network == "voting"

    @property
    def layers(self) -> list[LayerShape]:
        """The layers of a generator that votes. The first sees each cell with half a cell around it."""
        quarter = max(self.fine // 4, 1)
        return [
            LayerShape((0,), 5 * quarter, 2),
            LayerShape((1,), 4 * quarter, 3),
            LayerShape((2,), 3 * quarter, 3),
            LayerShape((3,), 3 * quarter, 3, dilation=2),
            LayerShape((4,), 3 * quarter, 3),
            LayerShape((1, 2, 3, 5), self.coarse, 1),
        ]

    @property
    def halo(self) -> int:
        """The voxels around a box that can affect what the generator gives for it."""
        if self.votes:
            return CELL // 2 + CELL * sum(layer.reach for layer in self.layers)
        return self.depth if self.network == "plain" else 5 + 4 * self.depth

    @property
    def bytes_per_voxel(self) -> int:
        """The most memory that a generator of floats takes, for each voxel of a tile with its halo."""
        return 16 + 12 * max(self.fine, 16) if self.network == "plain" else 12 + 2 * self.fine + self.coarse // 8


#: Han et al.'s network, and their equation 6 for dense tissue. They drop specks under 5% of a nucleus.
PAPER = ModelConfig(
    network="plain", fine=8, depth=6, diameter=12, threshold=45.5 / 255, ceiling=245, min_core=45, min_rise=0
)


@dataclass(frozen=True)
class Model:
    """A trained counter, as its weight file holds it."""

    config: ModelConfig
    sha256: str  #: of the file
    tensors: Tensors = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as one buffer of safetensors, which a runner sends once however many tasks need it."""
        return _rebuild, (self.config, self.sha256, pickle.PickleBuffer(self._packed))

    @functools.cached_property
    def _packed(self) -> bytes:
        return safetensors.numpy.save(self.tensors)


def _rebuild(config: ModelConfig, sha256: str, packed: bytes) -> Model:
    return Model(config, sha256, safetensors.numpy.load(bytes(packed)))


@dataclass(frozen=True)
class Intensity:
    """The input values of the background and of a typical nucleus. Networks of floats see them as 0 and as 1."""

    background: float
    nucleus: float

    def apply(self, image: Tensor) -> Tensor:
        """Scale an image in place. The logarithm lets dim and bright nuclei share one model."""
        image.sub_(self.background).mul_(5 / (self.nucleus - self.background))
        return image.clamp_(0, 5 * _BRIGHTEST).add_(1).log_().mul_(1 / math.log(6))

    def undo(self, image: Tensor) -> Tensor:
        """Return the input values for a scaled image."""
        return (6**image - 1) * ((self.nucleus - self.background) / 5) + self.background


def load_model(path: Path = SHIPPED) -> Model:
    """Read a counter's weight file of any format, and refuse one whose tensors do not fit its settings."""
    tensors, header = read_tensors(path, "model")
    try:
        config = ModelConfig(**({"min_rise": 0} if header["format_version"] == 1 else {}) | header["settings"])
        model = Model(config, hashlib.sha256(path.read_bytes()).hexdigest(), tensors)
        if config.votes:
            _check_integers(model)
        else:
            from bigcount.networks.counting_gan import load_generator

            load_generator(model)
    except (BigcountError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise not_usable(path, "model") from error
    return model


def _check_integers(model: Model) -> None:
    for name, (shape, inputs) in integer_layers(model.config.layers).items():
        parts = [model.tensors[f"{INTEGER}{name}.{part}"] for part in INTEGER_PARTS]
        sizes = [(shape.width, inputs, *[shape.kernel] * 3), (shape.width,), (shape.width,)]
        found = [(part.shape, part.dtype.name) for part in parts]
        if (
            found != list(zip(sizes, INTEGER_PARTS.values(), strict=True))
            or abs(parts[0].astype(int)).max() > LARGEST_WEIGHT
        ):
            raise ValueError(f"integer layer {name} does not fit")


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], header: dict[str, Any]) -> None:
    """Write torch's tensors and a JSON header as a file of some ``kind``, which appears only once it is whole."""
    arrays = {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
    if not _finite(arrays):
        raise diverged()
    metadata = {"bigcount": json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **header})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_tensors(path: Path, kind: str) -> tuple[Tensors, dict[str, Any]]:
    """Return what ``write_tensors`` was given, with NumPy arrays for the tensors."""
    if not path.is_file():
        raise BigcountError(f"There is no file {path}; check the path of the {kind}.")
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})["bigcount"])
            found, version = header["kind"], int(header["format_version"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, AttributeError, OSError, KeyError, TypeError, ValueError) as error:
        raise not_usable(path, kind) from error
    if found != kind or not _finite(tensors):
        raise not_usable(path, kind)
    if version > FORMAT_VERSION:
        raise BigcountError(f"{path} was written by a newer bigcount; upgrade bigcount to use it.")
    return tensors, header


def not_usable(path: Path, kind: str) -> BigcountError:
    """Return the error for a file that is no whole weight file of this kind."""
    return BigcountError(f"{path} is damaged or is not a bigcount {kind}; use a whole file from `bigcount train`.")


def diverged() -> BigcountError:
    """Return the error for weights that are not finite."""
    return BigcountError("Training diverged, so no weights were written; try another --seed and another -o.")


def _finite(tensors: Tensors) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors.values())
