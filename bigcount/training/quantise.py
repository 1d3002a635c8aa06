"""Fit the integer generator to a trained one, layer by layer, on example images.

A layer's weights are rounded one input at a time, and the inputs that remain make up for the error (GPTQ, by Frantar
et al.). Each layer is fitted on what the integer layers before it give, so it makes up for their errors too.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import Dataset

from bigcount.networks.counting_gan import Generator, VotingGenerator
from bigcount.networks.model import CELL, HEADS, INPUT_UNIT, LARGEST_WEIGHT, OUTPUT_ZERO
from bigcount.networks.torch_runtime import IntegerGenerator, Layer, fold_bytes

_MOST_EXAMPLES = 128
_HEADROOM = 1.15  # a channel's range, over what the examples reach
_ROWS = 2**17  # the most places that a layer is fitted on
_DAMPING = 1e-4  # of the inputs' mean variance


def quantise(generator: Generator, sources: Sequence[Dataset[list[Tensor]]], examples: int) -> IntegerGenerator | None:
    """Return a voting generator in 8-bit integers, or None for the kinds that count in floats.

    It is fitted on ``examples`` images, but on 2 to 128, from batches of each source in turn.
    """
    if not isinstance(generator, VotingGenerator):
        return None
    # Batches that lie far apart share no patches.
    images = (image for index in itertools.count() for image in sources[index % len(sources)][8 * index][0])
    chosen = list(itertools.islice(images, min(max(examples, 2), _MOST_EXAMPLES)))
    return _round_layers(generator.cpu().eval(), torch.stack(chosen))


@torch.no_grad()
def _round_layers(generator: VotingGenerator, images: Tensor) -> IntegerGenerator:
    floats = [each.movedim(1, -1) for each in generator.activations(images)]
    # For the image and each layer: its bytes for every example, and what one unit of each channel stands for.
    rounded = [torch.stack([fold_bytes(functional.pad(image, [CELL // 2] * 6)) for image in images])]
    steps = [torch.full((CELL**3,), 1 / INPUT_UNIT)]
    layers = {}
    for number, (shape, unit) in enumerate(zip(generator.shapes, generator.layers, strict=True), 1):
        assert isinstance(unit, nn.Sequential)
        assert isinstance(unit[0], nn.Conv3d)
        assert isinstance(unit[1], nn.BatchNorm3d)
        convolution = fuse_conv_bn_eval(unit[0], unit[1])
        targets = convolution(torch.cat([floats[each] for each in shape.sources], -1).movedim(-1, 1)).movedim(1, -1)
        source = functional.pad(torch.cat([rounded[each] for each in shape.sources], -1), [0, 0] + [shape.reach] * 6)
        kernel = convolution.weight * torch.cat([steps[each] for each in shape.sources])[:, None, None, None]
        steps.append(_HEADROOM * targets.amax((0, 1, 2, 3)).clamp(min=1e-3) / 255)
        layer = _fit(kernel / steps[-1].view(-1, 1, 1, 1, 1), source, targets / steps[-1], shape.dilation)
        layers[str(number)] = layer
        rounded.append(torch.stack([layer(each) for each in source]))
    for name, head in HEADS.items():
        linear, scale = generator.heads[name], head.gain / head.step
        assert isinstance(linear, nn.Linear)
        kernel = (scale * linear.weight * steps[-1])[..., None, None, None]
        layers[name] = _fit(kernel, rounded[-1], scale * linear(floats[-1]) + OUTPUT_ZERO, 1)
    return IntegerGenerator(generator.shapes, layers)


def _fit(kernel: Tensor, source: Tensor, targets: Tensor, dilation: int) -> Layer:
    """Find the layer near ``kernel`` that best turns the bytes of ``source`` into ``targets``, both (n, z, y, x, c)."""
    inputs, outputs = _sample(source, targets, kernel.shape[-1], dilation)
    mean_in, mean_out = inputs.mean(0), outputs.mean(0)
    inputs -= mean_in
    spread = (inputs.T @ inputs).double() / len(inputs)
    spread.diagonal().add_(_DAMPING * spread.diagonal().mean() + 1e-3)
    weights = kernel.flatten(1)
    missed = (inputs.T @ (outputs - mean_out - inputs @ weights.T)).double() / len(inputs)
    weights = weights + torch.linalg.solve(spread, missed).T

    fraction, exponent = torch.frexp((weights.abs().amax(1) / LARGEST_WEIGHT).clamp(min=2**-20))
    factors = torch.ldexp((16 * fraction).ceil() / 16, exponent)
    rounded = _round(weights / factors[:, None], spread)
    offsets = (mean_out / factors - rounded @ mean_in.double()).round()
    return Layer(rounded.reshape(kernel.shape).to(torch.int8), factors.float(), offsets.int(), dilation)


def _sample(source: Tensor, targets: Tensor, side: int, dilation: int) -> tuple[Tensor, Tensor]:
    """Return what a kernel sees and what it should give, a row for each of some places."""
    chosen = torch.randperm(targets[..., 0].numel(), generator=torch.Generator().manual_seed(0))[:_ROWS]
    places = torch.unravel_index(chosen, targets.shape[:4])
    for axis in (1, 2, 3):
        source = source.unfold(axis, dilation * (side - 1) + 1, 1)[..., ::dilation]
    return source[places].flatten(1).float(), targets[places]


def _round(weights: Tensor, spread: Tensor) -> Tensor:
    """Round the inputs that vary most first, while most others are left to make up for it."""
    order = spread.diagonal().argsort(descending=True, stable=True)
    weights = weights[:, order]
    shares = torch.linalg.cholesky(torch.linalg.inv(spread[order][:, order]), upper=True)
    for index, row in enumerate(shares):
        error = weights[:, index] - weights[:, index].round().clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        weights[:, index:].addr_(error, row[index:] / row[index], alpha=-1)
    return weights.round()[:, order.argsort()]
