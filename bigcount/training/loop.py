"""The training loop that both GANs share: a budget of steps or of time, checkpoints, and resuming."""

import hashlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from bigcount.errors import BigcountError
from bigcount.networks.model import diverged, read_tensors, write_tensors
from bigcount.progress import Progress

History = dict[str, list[float]]  #: each loss at every step
logger = logging.getLogger("bigcount")


class Trainer(ABC):
    """Networks, and the state that one step carries to the next."""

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


@dataclass(frozen=True)
class Running:
    """How a run is carried out. None of it changes what a number of steps gives."""

    workers: int = 0  #: processes that prepare batches; with 0 this one does
    checkpoint_every: int = 100
    progress: Progress = False


def checkpoint_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")


def sha256_of(tensors: Iterable[Tensor]) -> str:
    """Identify a run's data, so that it resumes on no other."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def fit(
    trainer: Trainer,
    batches: Dataset[list[Tensor]],
    checkpoint: Path,
    run: dict[str, Any],
    *,
    steps: int,
    seconds: float | None = None,
    running: Running,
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
    loader = DataLoader(batches, batch_size=None, sampler=range(done, steps), num_workers=running.workers)
    layout = "Training: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1, initial=min(progress, 1), bar_format=layout, smoothing=0, disable=not running.progress) as bar:
        for index, batch in enumerate(loader if progress < 1 else [], done):
            losses = trainer.step(index, progress, batch)
            if not math.isfinite(sum(losses.values())):
                raise diverged()
            for name, loss in losses.items():
                history[name].append(loss)
            spent = time.monotonic() - began
            progress = min(max((index + 1) / steps, spent / (seconds or math.inf)), 1)
            bar.set_postfix({"step": str(index + 1), **losses}, refresh=False)
            bar.update(progress - bar.n)
            if (index + 1) % running.checkpoint_every == 0 or progress == 1:
                state = trainer.tensors() | {f"loss/{name}": torch.tensor(curve) for name, curve in history.items()}
                write_tensors(checkpoint, "checkpoint", state, {"run": run, "steps_done": index + 1, "seconds": spent})
                report(history)
            if progress == 1:
                break
