"""Run one task for each piece of a volume, a few at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from distributed import Client, Future, KilledWorker, as_completed
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box
from bigcount.io.volume import StoredVoxels, Volume

Reader = Callable[[Box], NDArray[Any]]
Piece = TypeVar("Piece")
Result = TypeVar("Result")


def count_slots(client: Client) -> int:
    """Return how many tasks can run at once."""
    return max(int(sum(client.nthreads().values())), 1)


def map_pieces(
    client: Client,
    volume: Volume,
    work: Callable[[Piece, Reader], Result],
    pieces: Iterable[tuple[Piece, list[Box]]],
) -> Iterator[tuple[Piece, Result]]:
    """Yield each piece with ``work(piece, read)``, in the order in which they finish.

    A piece comes with the boxes that its task reads. ``work`` travels to each worker once. Only a few
    tasks exist at a time, so memory does not grow with the volume.
    """
    shared = client.submit(_first, _Opaque(work), pure=False)
    pending = iter(pieces)
    running: dict[Future[Any], Piece] = {}
    finished = as_completed(loop=client.loop)
    try:
        while True:
            for piece, boxes in itertools.islice(pending, max(2 * count_slots(client) - len(running), 0)):
                parts = _ship(client, volume, boxes)
                future = client.submit(_run, shared, _Opaque(piece), parts, pure=False)
                running[future] = piece
                finished.add(future)
            if not running:
                return
            future = next(finished)
            yield running.pop(future), future.result()
    except (KilledWorker, MemoryError, torch.OutOfMemoryError) as error:
        raise BigcountError("A worker died or ran out of memory; pass fewer --workers or a smaller --block.") from error
    finally:
        client.cancel([shared, *running])


class _Opaque:
    """Keeps dask from searching a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _first(opaque: _Opaque) -> Any:
    return opaque.value


def _ship(client: Client, volume: Volume, boxes: list[Box]) -> list[tuple[_Opaque, Any]]:
    """Return what a task needs to read ``boxes``: pairs of a box and the voxels, or a future of them, in it."""
    if isinstance(volume.voxels, StoredVoxels):
        return [(_Opaque(Box.of(volume.shape)), volume.voxels)]
    parts = [volume.voxels[box.slices] for box in boxes]
    futures = client.scatter(parts, hash=False) if isinstance(parts[0], np.ndarray) else client.compute(parts)
    return list(zip(map(_Opaque, boxes), futures, strict=True))


def _run(work: Callable[[Any, Reader], Result], piece: _Opaque, parts: list[tuple[_Opaque, Any]]) -> Result:
    def read(box: Box) -> NDArray[Any]:
        held, voxels = next((held.value, voxels) for held, voxels in parts if held.value.intersect(box) == box)
        part = np.asarray(voxels[box.within(held)])
        return part.astype(part.dtype.newbyteorder("="), copy=False)

    return work(piece.value, read)
