"""Files and folders that appear whole or not at all."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from bigcount.errors import BigcountError


def require_writable(path: Path) -> None:
    """Refuse a path that could not be made, without leaving anything behind."""
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists() or parent.is_symlink())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BigcountError(f"Cannot write {path} ({error.strerror}); choose another place with -o.") from error


def require_outside(path: Path, source: Path | None) -> None:
    if source and path.resolve().is_relative_to(source.resolve()):
        raise BigcountError(f"{path} lies inside the input, which is never written to; choose another place with -o.")


def require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise BigcountError(f"{path} already exists; remove it or choose another name with -o.")
    require_writable(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden name to write to, which takes the place of ``path`` if the writing succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
