"""Part the cores of touching nuclei, by lowering the distance map where the votes run apart.

All voxels of a nucleus vote for one centre. Between two nuclei the centre jumps, even where the map has no valley.
Along a spindle both the votes and the map are unsure, so there the map is raised a little instead.
"""

import math

import torch
from torch import Tensor

from bigcount.networks.generator import HEADS, OUTPUT_ZERO, unfold
from bigcount.networks.integer import unfold_bytes

_SPAN = round(4 / HEADS["votes"].step)  # between a vote's two neighbours, in the votes' units
_SLACK = round(0.3 * _SPAN)  # how far their centres may differ within one nucleus
_STEEPNESS = 3  # bytes of the distance map for each unit beyond that
_LONG = OUTPUT_ZERO + round(math.log(1.6) / HEADS["sizes"].step)  # the extent of a spindle: 1.6 diameters or more
_LIFT = round(0.3 / HEADS["distance"].step)


def parted_distance(distance: Tensor, votes: Tensor, sizes: Tensor) -> Tensor:
    """Return the distance map's (z, y, x) bytes from three folded heads. A cell's result depends on its neighbours."""
    z, y, x, _ = sizes.shape
    is_long = (sizes.amax(-1, keepdim=True) >= _LONG).to(torch.uint8)
    drift = torch.zeros((2 * z, 2 * y, 2 * x), dtype=torch.int16, device=votes.device)
    for axis, folded in enumerate(votes.reshape(1, z, y, x, -1, 3).unbind(-1)):
        ways, inner = unfold(folded, 2)[0, ..., 0].short().movedim(axis, 0), drift.movedim(axis, 0)[1:-1]
        torch.maximum(inner, ways[2:] - ways[:-2] + (_SPAN - _SLACK), out=inner)
    drift.view(z, 2, y, 2, -1).mul_((_STEEPNESS * (1 - is_long)).repeat_interleave(2, 2).view(z, 1, y, 1, -1))
    # Times 257, both bytes of a 16-bit value hold the drop, which repeats it along x.
    drop = drift.clamp_(max=127).mul_(257).view(torch.uint8)[:, None, :, None]
    voxels = unfold_bytes(distance.clamp(max=255 - _LIFT).add_(_LIFT * is_long))
    voxels.view(2 * z, 2, 2 * y, 2, -1).clamp_(min=drop).sub_(drop)
    return voxels
