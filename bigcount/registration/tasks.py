"""Run the estimation's tasks on the workers' device, and keep their results for a run that resumes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bigcount.backend import Device
from bigcount.blockwise.checkpoint import Arrays, map_pieces
from bigcount.blockwise.run import Runner
from bigcount.blockwise.task import release
from bigcount.errors import BigcountError
from bigcount.registration.sections import Section
from bigcount.text import Bar, Progress


class Tasks:
    """The rounds of tasks of one estimation. Each round has its own checkpoint in the folder ``work``."""

    def __init__(self, runner: Runner, work: Path, progress: Progress) -> None:
        self._runner, self._progress = runner, progress
        self._paths = (work / f"estimates-{number}.journal" for number in itertools.count())

    def map(self, step: str, function: Callable[..., Arrays], calls: Sequence[tuple[Any, ...]]) -> list[Arrays]:
        """Return ``function(device, *arguments)`` for each of ``calls``, reusing results for the same arguments."""
        runner, path, results = self._runner, next(self._paths), {}
        if not calls:
            return []
        setting = [release(), runner.resources.versions, runner.device, function.__qualname__]
        work = functools.partial(_call, function, runner.device)
        done = map_pieces(runner, work, calls, path, lambda call: repr(_identity([*setting, *call])))
        with contextlib.closing(done), Bar(self._progress, step, len(calls)) as bar:
            for index, arrays, is_reused in done:
                results[index] = arrays
                bar.advance(is_reused=is_reused)
        return [results[index] for index in range(len(calls))]


def _identity(value: Any) -> Any:
    """Replace sections and arrays by values whose ``repr`` changes whenever they do."""
    if isinstance(value, Section):
        return value.stamp
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return [_identity(each) for each in value] if isinstance(value, list | tuple) else value


def _call(function: Callable[..., Arrays], device: Device, arguments: tuple[Any, ...]) -> Arrays:
    torch.set_num_threads(1)  # workers run side by side, and a sum's last bits may depend on its thread count
    try:
        with torch.inference_mode():
            return function(torch.device(device), *arguments)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise BigcountError("A worker ran out of memory; pass fewer --workers or a smaller --size.") from error
