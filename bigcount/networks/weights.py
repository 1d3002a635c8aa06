"""Weight files: safetensors that carry every setting needed to use them."""

from __future__ import annotations

import functools
import hashlib
import json
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors
import safetensors.torch
from torch import Tensor

from bigcount.errors import BigcountError
from bigcount.io.atomic import replacing
from bigcount.networks.distance_only import DistanceGenerator, FoldedGenerator, PlainGenerator
from bigcount.networks.generator import VotingGenerator, layers_of
from bigcount.networks.integer import IntegerGenerator

SHIPPED = Path(__file__).with_name("counter.safetensors")
FORMAT_VERSION = 2
_INTEGER = "integer."
Generator = VotingGenerator | DistanceGenerator


@dataclass(frozen=True)
class Settings:
    """A generator's size, and how to read its distance map."""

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
            raise ValueError("settings out of range")

    def build(self) -> Generator:
        if self.network == "voting":
            return VotingGenerator(layers_of(self.fine, self.coarse))
        if self.network == "plain":
            return PlainGenerator(width=self.fine, depth=self.depth)
        return FoldedGenerator(fine=self.fine, coarse=self.coarse, depth=self.depth)


#: Han et al.'s network, and their equation 6 for dense tissue. They drop specks under 5% of a nucleus.
PAPER = Settings(
    network="plain", fine=8, depth=6, diameter=12, threshold=45.5 / 255, ceiling=245, min_core=45, min_rise=0
)


@dataclass(frozen=True)
class Model:
    generator: Generator = field(compare=False, repr=False)
    #: What counting runs in place of a voting generator; None for the others.
    integer: IntegerGenerator | None = field(compare=False, repr=False)
    settings: Settings
    sha256: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as one buffer of safetensors, which a runner sends once however many tasks need it."""
        return _rebuild, (pickle.PickleBuffer(self._tensors), self.settings, self.sha256)

    @functools.cached_property
    def _tensors(self) -> bytes:
        return safetensors.torch.save({k: v.contiguous() for k, v in _join(self.generator, self.integer).items()})


def _rebuild(tensors: bytes, settings: Settings, sha256: str) -> Model:
    return Model(*_build(settings, safetensors.torch.load(bytes(tensors))), settings, sha256)


def _build(settings: Settings, tensors: dict[str, Tensor]) -> tuple[Generator, IntegerGenerator | None]:
    generator = settings.build().eval()
    generator.load_state_dict({name: tensor for name, tensor in tensors.items() if not name.startswith(_INTEGER)})
    if not isinstance(generator, VotingGenerator):
        return generator, None
    rest = {name.removeprefix(_INTEGER): tensor for name, tensor in tensors.items() if name.startswith(_INTEGER)}
    return generator, IntegerGenerator.from_tensors(rest, generator.shapes)


def _join(generator: Generator, integer: IntegerGenerator | None) -> dict[str, Tensor]:
    rest = integer.to_tensors() if integer else {}
    return generator.state_dict() | {_INTEGER + name: tensor for name, tensor in rest.items()}


def write_tensors(path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    if not _finite(tensors):
        raise diverged()
    metadata = {"bigcount": json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **header})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save({k: v.contiguous() for k, v in tensors.items()}, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return what ``write_tensors`` was given."""
    if not path.is_file():
        raise BigcountError(f"There is no file {path}; check the path of the {kind}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["bigcount"])
            found, version = header["kind"], int(header["format_version"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise not_usable(path, kind) from error
    if found != kind or not _finite(tensors):
        raise not_usable(path, kind)
    if version > FORMAT_VERSION:
        raise BigcountError(f"{path} was written by a newer bigcount; upgrade bigcount to use it.")
    return tensors, header


def save_model(
    path: Path,
    generator: Generator,
    settings: Settings,
    recipe: dict[str, Any],
    integer: IntegerGenerator | None = None,
) -> None:
    write_tensors(path, "model", _join(generator, integer), {"settings": asdict(settings), "recipe": recipe})


def load_model(path: Path = SHIPPED) -> Model:
    tensors, header = read_tensors(path, "model")
    try:
        settings = Settings(**({"min_rise": 0} if header["format_version"] == 1 else {}) | header["settings"])
        networks = _build(settings, tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise not_usable(path, "model") from error
    return Model(*networks, settings, hashlib.sha256(path.read_bytes()).hexdigest())


def not_usable(path: Path, kind: str) -> BigcountError:
    return BigcountError(f"{path} is damaged or is not a bigcount {kind}; use a whole file from `bigcount train`.")


def diverged() -> BigcountError:
    return BigcountError("Training diverged, so no weights were written; try another --seed and another -o.")


def _finite(tensors: dict[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())
