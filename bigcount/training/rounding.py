"""Fit the integer generator to a trained one, layer by layer, on example images.

A layer's weights are rounded one input at a time, and the inputs that remain make up for the error (GPTQ, by Frantar
et al.). Each layer is fitted on what the integer layers before it give, so it makes up for their errors too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from bigcount.networks.generator import FoldedGenerator, Generator
from bigcount.networks.integer import (
    INPUT_STEP,
    LARGEST_WEIGHT,
    SKIP_FACTOR,
    IntegerGenerator,
    Layer,
    as_cells,
    convolve,
    fold,
    to_bytes,
    unfold,
)

_MOST_EXAMPLES = 128
_WIDEST = 96  # channels; beyond that a fit takes gigabytes
_HEADROOM = 1.15  # a channel's range, over what the examples reach
_ROWS = 2**17  # the most places that a layer is fitted on
_DAMPING = 1e-4  # of the inputs' mean variance
_LARGEST_ERROR = 0.02  # root mean square, of the distance map within nuclei

_Float = tuple[Tensor, Tensor]  # a kernel and its bias


@dataclass(frozen=True, eq=False)
class _Signal:
    """What passes between two layers for each example, (z, y, x, channels): in floats, and in bytes."""

    floats: list[Tensor]
    rounded: list[Tensor]
    steps: Tensor  #: what one unit of each channel's byte stands for

    def map(self, move: Callable[[Tensor], Tensor], steps: Tensor) -> _Signal:
        return _Signal(list(map(move, self.floats)), list(map(move, self.rounded)), steps)


def round_to_integers(
    generator: Generator, sources: Sequence[Dataset[list[Tensor]]], examples: int = _MOST_EXAMPLES
) -> IntegerGenerator | None:
    """Fit on so many images, from batches of each source in turn.

    Return None for a plain or a wide generator, and where integers cannot follow closely. Counting then uses floats.
    """
    if (
        not isinstance(generator, FoldedGenerator)
        or max(generator.up.in_features, generator.head.in_features) > _WIDEST
    ):
        return None
    images = (image for index in itertools.count() for image in sources[index % len(sources)][index][0])
    return _round_layers(generator, torch.stack(list(itertools.islice(images, min(max(examples, 2), _MOST_EXAMPLES)))))


@torch.no_grad()
def _round_layers(generator: FoldedGenerator, images: Tensor) -> IntegerGenerator | None:
    stem, encode, down, *middle, up, decode, head = _float_layers(generator)
    # Part of the halo is zeros, as beyond a volume's faces. Otherwise little of an image would reach the head.
    tiles = functional.pad(images, [generator.halo - 4 * min(len(middle) // 2 + 1, min(images.shape[1:]) // 12)] * 6)
    inner = (slice(len(middle), -len(middle)),) * 3
    layers: list[Layer] = []

    def advance(source: _Signal, layer: _Float, least_steps: Tensor | None = None) -> _Signal:
        targets = [convolve(each, *layer) for each in source.floats]
        steps = _span(targets)[1].clamp(min=1e-3) / 255
        steps = steps if least_steps is None else steps.maximum(least_steps)
        layers.append(_fit(layer[0], source, targets, steps))
        return _Signal([each.relu_() for each in targets], list(map(layers[-1], source.rounded)), steps)

    def joined(cells: Tensor) -> Tensor:
        coarse = cells = fold(convolve(cells, *encode).relu_())
        for layer in (down, *middle):
            coarse = convolve(coarse, *layer).relu_()
        return unfold(cells[inner] + convolve(coarse, *up))

    signal = _Signal(
        list(tiles[..., None]), list(as_cells(to_bytes(tiles / INPUT_STEP))[..., None]), torch.tensor([INPUT_STEP])
    )
    signal = advance(signal.map(fold, signal.steps.repeat(8)), stem)
    # The skip's steps fix those of its sum with the coarse path, so they must leave room for that.
    lowest, highest = _span(list(map(joined, signal.floats)))
    fine = advance(signal, encode, SKIP_FACTOR * (highest - lowest) / 255)
    signal = skip = fine.map(fold, fine.steps.repeat(8))
    for layer in (down, *middle):
        signal = advance(signal, layer)

    skip = skip.map(lambda cells: cells[inner].clone(), skip.steps / SKIP_FACTOR)
    targets = [convolve(each, *up) for each in signal.floats]
    layers.append(_fit(up[0], signal, [each - lowest.repeat(8) for each in targets], skip.steps))
    sums = list(map(torch.add, skip.floats, targets)), list(map(layers[-1].add_to, skip.rounded, signal.rounded))
    signal = advance(_Signal(*sums, skip.steps).map(unfold, fine.steps / SKIP_FACTOR), decode)

    # Seven bits are too few for the head, so a second one is fitted to what the first leaves.
    logits = [convolve(each, *head) for each in signal.floats]
    errors, kernel = logits, head[0]
    for _ in range(2):
        layers.append(_fit(kernel, signal, errors, torch.ones(8)))
        errors = [error - layers[-1].unrounded(each) for error, each in zip(errors, signal.rounded, strict=True)]
        kernel = torch.zeros_like(kernel)
    true, found = torch.stack(logits).sigmoid(), (torch.stack(logits) - torch.stack(errors)).sigmoid()
    is_close = (true * (found - true) ** 2).sum() <= true.sum() * _LARGEST_ERROR**2
    return IntegerGenerator(layers) if is_close else None


def _float_layers(generator: FoldedGenerator) -> list[_Float]:
    """List them in the order in which they run. All but the 3³ ones and the stem become 1³ convolutions."""
    layers = []
    for module in generator.for_tiles().cpu().modules():
        if isinstance(module, nn.Conv3d | nn.Linear):
            kernel: Tensor = module.weight
            if isinstance(module, nn.Linear) or module.stride[0] == 2:
                kernel = kernel.movedim(1, -1).flatten(1)[..., None, None, None]
            assert module.bias is not None
            layers.append((kernel, module.bias.data))
    return layers


def _span(examples: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the range to allow for each channel."""
    lowest, highest = (torch.stack([end(each, (0, 1, 2)) for each in examples]) for end in (torch.amin, torch.amax))
    return _HEADROOM * lowest.amin(0).clamp(max=0), _HEADROOM * highest.amax(0).clamp(min=0)


def _fit(kernel: Tensor, source: _Signal, targets: list[Tensor], steps: Tensor) -> Layer:
    """Find the layer near ``kernel`` that best turns the source's bytes into ``targets``, counted in ``steps``."""
    inputs, outputs = _sample(source.rounded, targets, kernel.shape[-1])
    mean_in, mean_out = inputs.mean(0), outputs.mean(0)
    inputs -= mean_in
    spread = (inputs.T @ inputs).double() / len(inputs)
    spread.diagonal().add_(_DAMPING * spread.diagonal().mean() + 1e-3)
    weights = (kernel * source.steps[:, None, None, None]).flatten(1)
    missed = (inputs.T @ (outputs - mean_out - inputs @ weights.T)).double() / len(inputs)
    weights = (weights + torch.linalg.solve(spread, missed).T) / steps[:, None]

    fraction, exponent = torch.frexp((weights.abs().amax(1) / LARGEST_WEIGHT).clamp(min=2**-20))
    factors = torch.ldexp((16 * fraction).ceil() / 16, exponent)
    rounded = _round(weights / factors[:, None], spread)
    offsets = (mean_out / steps / factors - rounded @ mean_in.double()).round()
    return Layer(rounded.reshape(kernel.shape).to(torch.int8), factors.float(), offsets.int())


def _sample(sources: list[Tensor], targets: list[Tensor], side: int) -> tuple[Tensor, Tensor]:
    """Return what a kernel sees and what it should give, a row for each of some places."""
    rng, inputs, outputs = torch.Generator().manual_seed(0), [], []
    for source, target in zip(sources, targets, strict=True):
        chosen = torch.randperm(target[..., 0].numel(), generator=rng)[: _ROWS // len(sources)]
        places = torch.unravel_index(chosen, target.shape[:3])
        inputs.append(source.unfold(0, side, 1).unfold(1, side, 1).unfold(2, side, 1)[places].flatten(1))
        outputs.append(target[places])
    return torch.cat(inputs).float(), torch.cat(outputs)


def _round(weights: Tensor, spread: Tensor) -> Tensor:
    """Round the inputs that vary most first, while most others are left to make up for it."""
    order = spread.diagonal().argsort(descending=True, stable=True)
    weights = weights[:, order]
    shares = torch.linalg.cholesky(torch.linalg.inv(spread[order][:, order]), upper=True)
    for index, row in enumerate(shares):
        error = weights[:, index] - weights[:, index].round().clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        weights[:, index:].addr_(error, row[index:] / row[index], alpha=-1)
    return weights.round()[:, order.argsort()]
