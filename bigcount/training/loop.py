"""What both GANs train with: a resumable loop with a budget of steps or of time, and the Muon optimiser."""

import hashlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bigcount.errors import BigcountError
from bigcount.networks.model import diverged, read_tensors, write_tensors
from bigcount.text import Bar
from bigcount.training.recipe import TrainingOptions

History = dict[str, list[float]]  #: each loss at every step
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix[0]}"
logger = logging.getLogger("bigcount")


class Trainer(ABC):
    """Networks with their optimisers: all the state that one training step carries to the next."""

    networks: nn.Module
    optimisers: dict[str, torch.optim.Optimizer]

    @abstractmethod
    def step(self, index: int, progress: float, batch: list[Tensor]) -> dict[str, float]:
        """Learn from one batch, ``progress`` of the way through the run, and return the losses."""

    def tensors(self) -> dict[str, Tensor]:
        """Return all state under flat names, as safetensors wants it."""
        tensors = dict(self.networks.state_dict())
        for name, optimiser in self.optimisers.items():
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{name}/{index}/{key}": value for key, value in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Load the state that ``tensors`` returned."""
        self.networks.load_state_dict({name: value for name, value in tensors.items() if "/" not in name})
        for name, optimiser in self.optimisers.items():
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for flat, value in tensors.items():
                if flat.startswith(f"{name}/"):
                    _, index, key = flat.split("/")
                    state[int(index)][key] = value
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
            # Files hold tensors in C order. A fused optimiser would misread them beside channels-last weights.
            for weight, moments in optimiser.state.items():
                moments |= {key: torch.empty_like(weight).copy_(value) for key, value in moments.items() if value.ndim}


def fit(
    trainer: Trainer,
    batches: Dataset[list[Tensor]],
    checkpoint: Path,
    run: dict[str, Any],
    *,
    steps: int,
    seconds: float | None = None,
    running: TrainingOptions,
    report: Callable[[History], object] = lambda _: None,
) -> None:
    """Train until ``steps`` or ``seconds`` are used up, going on from ``checkpoint`` if it is of the same ``run``.

    ``report`` is called at each checkpoint. The last checkpoint stays, for the caller to remove.
    """
    history: History = defaultdict(list)
    done, spent = 0, 0.0
    if checkpoint.exists():
        arrays, header = read_tensors(checkpoint, "checkpoint")
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        if header["run"] != run:
            raise BigcountError(f"{checkpoint} is from a run with other options; repeat those, or choose another -o.")
        trainer.restore(tensors)
        history |= {name[5:]: losses.tolist() for name, losses in tensors.items() if name.startswith("loss/")}
        done, spent = header["steps_done"], header["seconds"]
        logger.info("Resuming  %s at step %d", checkpoint, done)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)

    began = time.monotonic() - spent
    progress = max(done / steps, spent / (seconds or math.inf))
    # Without a generator of its own, a loader draws from the caller's random sequence.
    loader = DataLoader(
        batches, batch_size=None, sampler=range(done, steps), num_workers=running.workers, generator=torch.Generator()
    )
    shown, status = round(min(progress, 1) * steps), [""]  # the bar reads the status whenever it is drawn
    with Bar(running.progress, "Training", steps, bar_format=_BAR_FORMAT, postfix=status) as bar:
        bar.advance(shown, is_reused=True)
        for index, batch in enumerate(loader if progress < 1 else [], done):
            losses = trainer.step(index, progress, batch)
            if not math.isfinite(sum(losses.values())):
                raise diverged()
            for name, loss in losses.items():
                history[name].append(loss)
            spent = time.monotonic() - began
            progress = min(max((index + 1) / steps, spent / (seconds or math.inf)), 1)
            status[0] = f", step={index + 1}" + "".join(f", {name}={loss:.3g}" for name, loss in losses.items())
            bar.advance(gained := round(progress * steps) - shown)
            shown += gained
            if (index + 1) % running.checkpoint_every == 0 or progress == 1:
                state = trainer.tensors() | {f"loss/{name}": torch.tensor(curve) for name, curve in history.items()}
                write_tensors(checkpoint, "checkpoint", state, {"run": run, "steps_done": index + 1, "seconds": spent})
                report(history)
            if progress == 1:
                break


def checkpoint_path(out: Path) -> Path:
    """Return where the run that writes ``out`` keeps its checkpoint."""
    return out.with_name(f"{out.name}.checkpoint")


def sha256_of(tensors: Iterable[Tensor]) -> str:
    """Return a digest of a run's data, so that it resumes on no other."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


class Muon(torch.optim.Optimizer):
    """An optimiser that orthogonalises its momentum steps. On a small network it needs far fewer steps than Adam.

    Unlike ``torch.optim.Muon`` it takes convolution kernels, and it avoids bfloat16, which many CPUs lack.
    """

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
