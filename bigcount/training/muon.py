"""Muon: momentum whose steps are orthogonalised. It needs far fewer steps than Adam on a small network."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Unlike ``torch.optim.Muon`` it takes convolution kernels, and it avoids bfloat16, which many CPUs lack."""

    def __init__(self, params: Iterable[Tensor], *, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                ahead = weight.grad.add(velocity, alpha=group["momentum"]).flatten(1)
                left, _, right = torch.linalg.svd(ahead, full_matrices=False)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_((left @ right).view(weight.shape), alpha=group["lr"])
