"""What people read: sizes, names and lists, and the progress of a step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Any, Self, TypeVar

#: True for bars, or a function that takes a step's name, how much of it is done, and its total if that is known.
Progress = bool | Callable[[str, float, float | None], object]
Item = TypeVar("Item")


def show(values: Iterable[float]) -> str:
    """Write a shape or lengths for people, such as ``30 × 0.25 × 0.25``."""
    return " × ".join(str(value) if isinstance(value, int) else f"{value:.4g}" for value in values)


def show_bytes(count: float) -> str:
    """Write a size for people, such as ``1.50 GiB``."""
    from dask.utils import format_bytes

    return str(format_bytes(round(count)))


def number(value: float | None) -> str:
    """Write integers in full, and other numbers to three digits.

    >>> number(1234567), number(1234.56), number(0.012345), number(None)
    ('1,234,567', '1,230', '0.0123', '')
    """
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def few(names: Sequence[str], most: int = 6) -> str:
    """List the first of some names, such as ``a.png, b.png and 3 more``."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def file_name(path: str) -> str:
    """Return a path's last part. Pages get shared, and the folders above a file may be private."""
    return PureWindowsPath(path).name or path  # which splits at both kinds of slash


def title(source: str, well: str | None, scene: str | None, timepoint: int | None = None) -> str:
    """Name a volume for a page, such as ``plate.zarr, well A1, time point 3``."""
    parts = {"well": well, "scene": scene, "time point": timepoint}
    name = file_name(source)
    return ", ".join([name, *(f"{kind} {value}" for kind, value in parts.items() if value is not None)])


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
