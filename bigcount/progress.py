"""Report how far a step has come: as a bar on standard error, to a callback, or not at all."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

#: True for bars, or a function that takes a step's name, how much of it is done, and its total if that is known.
Progress = bool | Callable[[str, float, float | None], object]
Item = TypeVar("Item")


class Bar:
    """The progress of one step, as a context manager. ``look`` is passed on to tqdm."""

    def __init__(self, progress: Progress, step: str, total: float | None = None, **look: Any) -> None:
        self._step, self._done, self._total = step, 0.0, total
        self._callback = progress if callable(progress) else None
        self._drawn = None
        if self._callback:
            self._callback(step, 0, total)
        elif progress:
            from tqdm import tqdm

            # Workers finish in bursts, so the time left comes from the mean rate and not from the latest.
            self._drawn = tqdm(desc=step, total=total, **{"smoothing": 0, "leave": total is not None} | look)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn is not None:
            self._drawn.close()

    def advance(self, by: float = 1, *, is_reused: bool = False) -> None:
        """Add finished work. What ``is_reused`` from an earlier run does not enter the estimate of the time left."""
        self._done += by
        if self._callback:
            self._callback(self._step, self._done, self._total)
        elif self._drawn is not None:
            self._drawn.initial += by * is_reused
            self._drawn.update(by)


def tracked(items: Iterable[Item], progress: Progress, step: str, total: int, unit: str) -> Iterator[Item]:
    """Yield the items, and report each as done when the next one is asked for."""
    with Bar(progress, step, total, unit=unit) as bar:
        for item in items:
            yield item
            bar.advance()
