"""The output folder: one run at a time, results that appear whole, and none that replace a user's file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import filelock

from bigcount.errors import BigcountError, FatalError
from bigcount.io.remote import is_url

FORMAT_VERSION = 1
SUMMARY, COUNTS = "summary.json", "counts.csv"
TABLES = {"csv": "nuclei.csv", "parquet": "nuclei.parquet"}
LABELS, REGIONS, REPORT = "labels.ome.zarr", "regions.csv", "report.html"
AUDIT_PAGE, AUDIT_RESULT = "audit.html", "audit.json"
VOLUME, TRANSFORMS, SECTIONS = "volume.ome.zarr", "transforms.safetensors", "sections.csv"
WORK = ".bigcount"
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Contents:
    """The files that one kind of run puts in its folder."""

    kind: str
    manifest: str  #: the name of the list of what was written
    totals: tuple[str, ...]  #: which go first and come last, so that none stands beside another run's details
    details: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all its files, in the order in which they are removed."""
        return self.totals + self.details


COUNT = Contents("count", "written", (SUMMARY, COUNTS, REGIONS, REPORT), (*TABLES.values(), LABELS))
REGISTRATION = Contents("registration", "registered", (SUMMARY, REPORT, SECTIONS), (TRANSFORMS, VOLUME))


@dataclass(frozen=True)
class OutputFolder:
    """A folder of results. Call ``check`` before any work is done, and ``write`` while it is ``locked``."""

    path: Path
    contents: Contents = COUNT

    @property
    def work(self) -> Path:
        """The hidden folder with what a later run can use to go on."""
        return self.path / WORK

    @property
    def cache(self) -> Cache:
        """Small values that later runs can use."""
        return Cache(self.work)

    def check(self, *sources: Path | None) -> None:
        """Refuse a folder that cannot take a result, or where one would harm the ``sources`` or the user's files."""
        for source in filter(None, sources):
            require_outside(self.path, source)
            if self.reserves(source):
                raise BigcountError(
                    f"{source} would be replaced by this run; move it, or choose another folder with -o."
                )
        require_writable(self.work / self.contents.manifest)
        self._own_results()

    def reserves(self, path: Path) -> bool:
        """Tell whether a run would take this path for one of its results."""
        return any(path.resolve().is_relative_to(self.path.resolve() / name) for name in (*self.contents.names, WORK))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Self]:
        """Keep other runs out until this one ends, however it ends. A run that has saved nothing leaves nothing."""
        made = list(itertools.takewhile(lambda path: not path.exists(), [self.work, *self.work.parents]))
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.work / "lock", blocking=False):
                try:
                    _remove(*self.work.glob("*.partial"))
                    yield self
                finally:
                    _remove(*self.work.glob("*.partial"))
                    if made and not any(path.stat().st_size for path in self.work.iterdir() if path.name != "lock"):
                        shutil.rmtree(self.work, ignore_errors=True)
        except filelock.Timeout as error:
            raise BigcountError(
                f"Another run is writing to {self.path}; let it end, or choose another folder with -o."
            ) from error
        except OSError as error:
            if not error.errno or isinstance(error, ConnectionError):  # dask's, and not the disk's
                raise
            raise FatalError(
                f"Cannot write to {self.path} ({os.strerror(error.errno)}); put that right and run the same command "
                "again, which keeps the finished blocks."
            ) from error
        finally:
            for folder in made[1:]:
                with contextlib.suppress(OSError):  # it is not empty
                    folder.rmdir()

    def write(self, results: Mapping[str, Callable[[Path], object] | Path]) -> None:
        """Replace all results. Each is given by name, as a function that writes it or as a finished file or folder."""
        drafts = {name: made if isinstance(made, Path) else self._draft(name, made) for name, made in results.items()}
        new = {name: digest_of(draft) for name, draft in drafts.items()}
        _Manifest(self.work / self.contents.manifest).add(*new.values())
        old = self._own_results()
        kept = {name for name in self.contents.details if name in new and new[name] == old.get(name)}
        if old and not kept & set(TABLES.values()):
            self._set_audit_aside()
        for name in old:
            if name not in kept:  # moved away first, so that no half of a folder can stay
                _remove((self.path / name).replace(self.work / f"old-{name}.partial"))
        for name in reversed(self.contents.names):
            if name in new and name not in kept:
                drafts[name].replace(self.path / name)
            elif name in new and drafts[name] != self.path / name:
                _remove(drafts[name])

    def require_replaceable(self, path: Path, manifest: str, new: str | None = None) -> None:
        """Refuse a path that holds anybody's work, such as an export with corrected points.

        A file may be replaced if its digest is in the ``manifest`` of that name, or is that of the ``new`` one.
        """
        if self.reserves(path):
            raise BigcountError(
                f"{path} is a place for the {self.contents.kind}'s own results; choose another name with -o."
            )
        digest = path.is_file() and not path.is_symlink() and digest_of(path)
        if os.path.lexists(path) and not (digest and (digest == new or digest in _Manifest(self.work / manifest))):
            raise BigcountError(f"{path} was edited or was not written by bigcount; move or rename it.")
        require_writable(path)

    @contextlib.contextmanager
    def deriving(self, path: Path, manifest: str) -> Iterator[Path]:
        """Yield a name to write a file to that derives from the results. It then takes the place of ``path``."""
        with new_file(path) as draft:
            yield draft
            self.require_replaceable(path, manifest, digest := digest_of(draft))
            with contextlib.suppress(OSError):  # results that are read-only can still be exported elsewhere
                _Manifest(self.work / manifest).add(digest)

    def _own_results(self) -> dict[str, str]:
        """Return the digest of each result in the folder, and refuse one that this kind of run did not write."""
        found = {name: digest_of(self.path / name) for name in self.contents.names if os.path.lexists(self.path / name)}
        for name, digest in found.items():
            writers = [each for each in (COUNT, REGISTRATION) if digest in _Manifest(self.work / each.manifest)]
            if not writers:
                raise BigcountError(
                    f"{self.path / name} was edited or was not written by bigcount, going by the record in "
                    f"{self.work}; move it, or choose another folder with -o."
                )
            if self.contents not in writers:
                kind = self.contents.kind
                raise BigcountError(
                    f"{self.path} holds a {writers[0].kind}; give {kind}s their own folder with -o, "
                    f"such as {self.path / f'{kind}s'}."
                )
        return found

    def _set_audit_aside(self) -> None:
        """Move the audit away, since its total and its boxes are of the earlier table."""
        if earlier := [self.path / name for name in (AUDIT_PAGE, AUDIT_RESULT) if (self.path / name).is_file()]:
            folder = Path(tempfile.mkdtemp(prefix="earlier-audit-", dir=self.path))
            for path in earlier:
                path.rename(folder / path.name)
            logger.warning("The table has changed, so its audit was moved to %s.", folder)

    def _draft(self, name: str, write: Callable[[Path], object]) -> Path:
        write(draft := self.work / f"{name}.partial")
        _sync(draft)
        return draft


@dataclass(frozen=True)
class Cache:
    """Small JSON values in a work folder, one for each topic. Without a folder, nothing is kept."""

    folder: Path | None = None
    scope: object = None  #: what every computed value depends on, besides its own key

    def get(self, topic: str) -> Any:
        """Return what was set, or None if that is missing or damaged."""
        if not (self.folder and (path := self.folder / f"{topic}.note").is_file()):
            return None
        digest, _, text = path.read_bytes().partition(b" ")
        return json.loads(text) if digest == hashlib.sha256(text).hexdigest().encode() else None

    def set(self, topic: str, value: Any) -> None:
        """Keep a value in place of the topic's earlier one."""
        if self.folder:
            text = json.dumps(value)
            (self.folder / f"{topic}.note").write_text(f"{hashlib.sha256(text.encode()).hexdigest()} {text}")

    def get_or_compute(self, topic: str, key: object, compute: Callable[[], Any]) -> Any:
        """Return what ``compute`` gave an earlier run whose ``key`` had the same ``repr``, or else call it."""
        name = repr((self.scope, key))
        if (known := self.get(topic)) and known[0] == name:
            return known[1]
        self.set(topic, [name, value := compute()])
        return value


@dataclass(frozen=True)
class _Manifest:
    """The digests of what was written, one a line. Most formats have no place for a mark, and an edit would keep it."""

    path: Path

    def add(self, *digests: str) -> None:
        """Record files, before they take their names."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write("".join(f"\n{digest}" for digest in digests))  # a killed run may have left half a line
        _sync(self.path)

    def __contains__(self, digest: str) -> bool:
        return self.path.is_file() and digest in self.path.read_text(errors="replace").split()


def local_path(out: str | os.PathLike[str]) -> Path:
    """Return an output's path, and refuse a URL."""
    if is_url(out):
        raise BigcountError("The output cannot be a URL; write to a disk, and upload the result.")
    return Path(out)


def require_writable(path: Path) -> None:
    """Refuse a path that could not be made, without leaving anything behind."""
    try:
        folder = next(parent for parent in path.absolute().parents if parent.exists() or parent.is_symlink())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BigcountError(f"Cannot write {path} ({error.strerror}); choose another place with -o.") from error


def require_outside(path: Path, source: Path | None) -> None:
    """Refuse an output path that lies within the input."""
    if source and path.resolve().is_relative_to(source.resolve()):
        raise BigcountError(f"{path} lies inside the input, which is never written to; choose another place with -o.")


def require_new(path: Path) -> None:
    """Refuse a path that exists already, or cannot be made."""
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
        _remove(partial)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Make the folder of a path that the user chose, and yield a hidden name as ``replacing`` does."""
    require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        yield partial


def discard(folder: Path) -> None:
    """Remove a folder. It is renamed first, so that tasks that still run cannot go on filling it."""
    with contextlib.suppress(OSError):
        folder = folder.rename(folder.with_name(f"{folder.name}~"))
    shutil.rmtree(folder, ignore_errors=True)


def summary_text(summary: dict[str, Any]) -> str:
    """Return a summary as the text of its JSON file."""
    return json.dumps(summary, indent=2) + "\n"


def digest_of(path: Path) -> str:
    """Return the SHA-256 of a file, or of a folder's files that are not hidden, with their names."""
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
    """Digest a folder once for each state, since a run asks several times and labels may be many gigabytes."""
    return hashlib.sha256(repr([(name, digest_of(folder.path / name)) for name in folder.names]).encode()).hexdigest()


def _remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Flush a file to disk. Otherwise a host that crashes may keep its new name and lose its content."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
