"""The output folder: one run at a time, results that appear whole, and none that replace a user's file."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from bigcount.errors import BigcountError, FatalError
from bigcount.io.atomic import require_outside, require_writable

FORMAT_VERSION = 1
SUMMARY, COUNTS = "summary.json", "counts.csv"
TABLES = {"csv": "nuclei.csv", "parquet": "nuclei.parquet"}
LABELS, REGIONS, REPORT = "labels.ome.zarr", "regions.csv", "report.html"
AUDIT_PAGE, AUDIT_RESULT = "audit.html", "audit.json"
WORK = ".bigcount"
_TOTALS, _DETAILS = (SUMMARY, COUNTS, REGIONS, REPORT), (*TABLES.values(), LABELS)
_RESULTS = _TOTALS + _DETAILS
_LEDGER = "written"
logger = logging.getLogger("bigcount")


def check_output(out: Path, *sources: Path | None) -> None:
    """Refuse a folder that cannot take a result, or where one would harm the input or the user's own files."""
    for source in sources:
        require_outside(out, source)
        if source and is_result(out, source):
            raise BigcountError(f"{source} would be replaced by this run; move it, or choose another folder with -o.")
    if (out / WORK / "registered").exists() and (out / SUMMARY).exists():
        raise BigcountError(f"{out} holds a registration; give counts their own folder, as in -o {out / 'counts'}.")
    require_writable(out / WORK / _LEDGER)
    _own_results(out)


def is_result(out: Path, path: Path) -> bool:
    """Tell whether a count into ``out`` would take this path for one of its results."""
    return any(path.resolve().is_relative_to(out.resolve() / name) for name in (*_RESULTS, WORK))


@dataclass(frozen=True)
class Ledger:
    """The digests of what was written, one a line. Most formats have no place for a mark, and an edit would keep it."""

    path: Path

    def add(self, *digests: str) -> None:
        """Call this before the files take their names."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write("".join(f"\n{digest}" for digest in digests))  # a killed run may have left half a line
        _sync(self.path)

    def __contains__(self, digest: str) -> bool:
        return self.path.is_file() and digest in self.path.read_text(errors="replace").split()

    def may_replace(self, path: Path) -> bool:
        """Tell whether a name is free, or holds a file just as it was written."""
        return not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and digest_of(path) in self)


@dataclass(frozen=True)
class Output:
    """A folder that this run alone may write to."""

    path: Path

    @property
    def work(self) -> Path:
        """What a later run can use to go on."""
        return self.path / WORK

    def write(self, results: Mapping[str, Callable[[Path], object] | Path]) -> None:
        """Replace the results, each given as a function that writes it or as a finished folder.

        A total goes first and comes last, so it never stands by another run's table.
        """
        drafts = {name: made if isinstance(made, Path) else self._draft(name, made) for name, made in results.items()}
        new = {name: digest_of(draft) for name, draft in drafts.items()}
        Ledger(self.work / _LEDGER).add(*new.values())

        old = _own_results(self.path)
        kept = {name for name in _DETAILS if name in new and new[name] == old.get(name)}
        if old and not kept & set(TABLES.values()):
            self._set_audit_aside()
        for name in old:
            if name not in kept:  # moved away first, so that no half of a folder can stay
                _remove((self.path / name).replace(self.work / f"old-{name}.partial"))
        for name in reversed(_RESULTS):
            if name in new and name not in kept:
                drafts[name].replace(self.path / name)
            elif name in new and drafts[name] != self.path / name:
                _remove(drafts[name])

    def remember(self, topic: str, key: str, find: Callable[[], Any]) -> Any:
        """Return what ``find`` gave an earlier run with this ``key``, or else call it. Its value must suit JSON."""
        if (known := self.recall(topic)) and known[0] == key:
            return known[1]
        self.note(topic, [key, value := find()])
        return value

    def recall(self, topic: str) -> Any:
        """Return what was noted, or None if that is missing or damaged."""
        path = self.work / f"{topic}.note"
        digest, _, text = path.read_bytes().partition(b" ") if path.is_file() else (b"", b"", b"")
        return json.loads(text) if digest == hashlib.sha256(text).hexdigest().encode() else None

    def note(self, topic: str, value: Any) -> None:
        text = json.dumps(value)
        (self.work / f"{topic}.note").write_text(f"{hashlib.sha256(text.encode()).hexdigest()} {text}")

    def _set_audit_aside(self) -> None:
        """Its total and its boxes are of the earlier table."""
        if earlier := [self.path / name for name in (AUDIT_PAGE, AUDIT_RESULT) if (self.path / name).is_file()]:
            folder = Path(tempfile.mkdtemp(prefix="earlier-audit-", dir=self.path))
            for path in earlier:
                path.rename(folder / path.name)
            logger.warning("The table has changed, so its audit was moved to %s.", folder)

    def _draft(self, name: str, write: Callable[[Path], object]) -> Path:
        write(draft := self.work / f"{name}.partial")
        _sync(draft)
        return draft


@contextlib.contextmanager
def claim(out: Path) -> Iterator[Output]:
    """Lock a folder until the run ends, however it ends. A run that has saved nothing leaves nothing."""
    output = Output(out)
    made = list(itertools.takewhile(lambda path: not path.exists(), [output.work, *output.work.parents]))
    try:
        output.work.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(output.work / "lock", blocking=False):
            try:
                _remove(*output.work.glob("*.partial"))
                yield output
            finally:
                _remove(*output.work.glob("*.partial"))
                if made and not any(path.stat().st_size for path in output.work.iterdir() if path.name != "lock"):
                    shutil.rmtree(output.work, ignore_errors=True)
    except filelock.Timeout as error:
        raise BigcountError(
            f"Another run is writing to {out}; let it end, or choose another folder with -o."
        ) from error
    except OSError as error:
        if not error.errno or isinstance(error, ConnectionError):  # dask's, and not the disk's
            raise
        raise FatalError(
            f"Cannot write to {out} ({os.strerror(error.errno)}); put that right and run the same command again, "
            "which keeps the finished blocks."
        ) from error
    finally:
        for folder in made[1:]:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()


def summary_text(summary: dict[str, Any]) -> str:
    return json.dumps(summary, indent=2) + "\n"


def _own_results(out: Path) -> dict[str, str]:
    """Return the digest of each result in a folder, and refuse one that is not bigcount's."""
    found = {name: digest_of(out / name) for name in _RESULTS if os.path.lexists(out / name)}
    for name, digest in found.items():
        if digest not in Ledger(out / WORK / _LEDGER):
            raise BigcountError(
                f"{out / name} was edited or was not written by bigcount, going by the record in {out / WORK}; "
                "move it, or choose another folder with -o."
            )
    return found


def _remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def digest_of(path: Path) -> str:
    if not path.exists():
        return "a link to nothing"
    if path.is_dir():
        files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
        states = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)]
        names = [file.relative_to(path).as_posix() for file in files]
        return _digest_folder(_Folder(path, tuple(names), hash(tuple(states))))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class _Folder:
    path: Path = field(compare=False)
    names: tuple[str, ...]
    state: int


@functools.lru_cache(maxsize=2)
def _digest_folder(folder: _Folder) -> str:
    """A run asks several times, and labels may be many gigabytes."""
    return hashlib.sha256(repr([(name, digest_of(folder.path / name)) for name in folder.names]).encode()).hexdigest()


def _sync(path: Path) -> None:
    """Without this, a host that crashes may keep a file's new name and lose its content."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
