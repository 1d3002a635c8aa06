"""Write sizes, names and lists for people."""

from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath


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
