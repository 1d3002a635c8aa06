"""URLs, opened through fsspec with each process's own credentials."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from bigcount.errors import BigcountError

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}


def is_url(source: object) -> bool:
    """Tell whether a source is a URL rather than a path or an array."""
    return isinstance(source, str) and "://" in source


def without_credentials(text: str) -> str:
    """Remove the user, password and query from every URL in a text."""
    # A secret key may hold a slash, so all up to the last @ goes if a colon comes before the first slash.
    text = re.sub(r"(?<=://)(?:[^/\s]*:(?!\d+/)\S*|[^/\s]*)@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def file_system(url: str, **options: Any) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and the path within it."""
    import fsspec

    if (public := without_credentials(url)) != url:
        raise BigcountError(
            f"The URL of {public} holds credentials or a query, which would reach the workers and the results; "
            "give the plain URL, and put the credentials in fsspec's configuration."
        )
    protocol = url.partition("://")[0]
    if protocol not in fsspec.available_protocols():
        raise BigcountError(f"{url} has an unknown protocol; give a path, or an s3://, gs:// or https:// URL.")
    try:
        system, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    except ImportError as error:
        remedy = f"run `pip install {_DRIVERS[protocol]}`" if protocol in _DRIVERS else str(error).rstrip(".")
        raise BigcountError(f"{url} needs a library that is not installed; {remedy}.") from None
    return system, path.rstrip("/")


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Give a driver's errors the kinds of a disk's, and drop the originals, which may quote a key."""
    try:
        yield
    except (MemoryError, BigcountError):
        raise
    except Exception as error:
        refused = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
        if refused or "Credential" in type(error).__name__:
            raise PermissionError("the credentials are missing or were refused") from None
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ConnectionError
        raise kind(without_credentials(str(error)) or type(error).__name__) from None


def refusal(url: str, error: OSError) -> BigcountError:
    """Return the error for a URL that cannot be opened, with the remedy for its cause."""
    if isinstance(error, PermissionError):
        return BigcountError(
            f"Cannot open {url}, since {error}; set them as its storage expects, such as in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or set FSSPEC_S3_ANON=true for a public bucket."
        )
    if isinstance(error, FileNotFoundError):
        return BigcountError(
            f"There is no zarr array or OME-Zarr image at {url}; check the bucket and the path, "
            "and download a file of any other format."
        )
    reason = " ".join(str(error).split())[:200]
    return BigcountError(f"Cannot reach {url} ({reason}); check the network and the endpoint (AWS_ENDPOINT_URL).")
