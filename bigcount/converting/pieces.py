"""Read volumes in pieces that respect the chunks in which they are stored, one task a piece."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Reader, Runner
from bigcount.geometry import Box, Shape, as_shape
from bigcount.io.image import Index, StoredArray, to_ranges
from bigcount.io.volume import StoredVoxels, View, Volume

Load = Callable[[], NDArray[Any]]  #: returns (frames, z, y, x)
Result = TypeVar("Result")

_PLANES_AT_ONCE = 16


@dataclass(frozen=True)
class Job(Generic[Result]):
    volume: Volume
    box: Box
    work: Callable[[Box, Load], Result]


@dataclass(frozen=True)
class Grid:
    """Cells that start at minus ``origin``, as a volume's chunks do, cut off at the volume's faces."""

    shape: Shape
    origin: Shape
    cell: Shape

    def covering(self, box: Box) -> Iterator[Box]:
        for cell in box.shift(self.origin).snap(self.cell).split(self.cell):
            yield cell.shift(np.negative(self.origin)).intersect(Box.of(self.shape))


def to_box(index: Index) -> Box:
    spans = to_ranges(index)
    return Box(as_shape(span.start for span in spans), as_shape(span.stop for span in spans))


def read_from(array: StoredArray, volume: Volume) -> Volume:
    """Return the volume with its voxels taken from a z, y, x array."""
    voxels = StoredVoxels(volume.name, array, View("zyx", (0, 0, 0), Box.of(array.shape)))
    return replace(volume, voxels=voxels, shape=as_shape(array.shape), chunks=as_shape(array.chunks), origin=(0, 0, 0))


def run_jobs(runner: Runner, jobs: Iterable[Job[Result]]) -> Iterator[Result]:
    """Yield results as they finish. Jobs on stored volumes share one queue, so many small ones run side by side."""
    for _, group in itertools.groupby(jobs, lambda job: isinstance(job.volume.voxels, StoredVoxels) or id(job.volume)):
        first = next(group)
        pieces = ((_Task.of(job), [job.box]) for job in itertools.chain([first], group))
        yield from (result for _, result in runner.map(first.volume, _Task.run, pieces))


@dataclass(frozen=True)
class _Task:
    stored: StoredVoxels | None  #: None where the runner sends the voxels
    in_planes: bool
    box: Box
    work: Callable[[Box, Load], Any]

    @classmethod
    def of(cls, job: Job[Any]) -> "_Task":
        if not isinstance(stored := job.volume.voxels, StoredVoxels):
            return cls(None, False, job.box, job.work)
        narrow = replace(stored, array=stored.array.narrow(stored.view.index(job.box.slices)))
        return cls(narrow, job.volume.chunks[0] == 1, job.box, job.work)

    def run(self, read: Reader) -> Any:
        return self.work(self.box, functools.partial(self._load, read))

    def _load(self, read: Reader) -> NDArray[Any]:
        def frames(box: Box) -> NDArray[Any]:
            return (self.stored[box.slices] if self.stored else read(box)).reshape(-1, *box.shape)

        if not self.in_planes or self.box.shape[0] <= _PLANES_AT_ONCE:
            return frames(self.box)
        # A reader may hold its planes twice, and a mapped file keeps far more resident than the rows that it gives.
        voxels = np.empty(0)
        for part in self.box.split((_PLANES_AT_ONCE, *self.box.stop[1:])):
            planes = frames(part)
            voxels = voxels if voxels.size else np.empty((len(planes), *self.box.shape), planes.dtype)
            voxels[:, *part.within(self.box)] = planes
        return voxels
