"""The exceptions that bigcount raises on purpose.

A message names an option as a command does, such as ``--diameter``. Python callers read it as ``diameter=``.
"""

import contextlib
import re
from collections.abc import Iterator

_KEYWORDS = {"o": "out", "scene": "scenes", "time": "timepoints", "input": "source", "lambda": "stiffness"}
_FLAGS = ("labels", "single_stack")
_CHOICES = "auto|cpu|cuda|gan|watershed|objects|csv|parquet|centre|overlap|mutual|fiji|small|published|[tczyx]{2,5}"
# A command in backticks is matched first, and left as it is.
_OPTION = re.compile(
    rf"`[^`]*`|(?<![^\s(])(?:--(?P<name>[a-z]+(?:-[a-z]+)*)|-o)(?=[,;)]?\s|\.?$)"
    rf"(?: (?P<choice>{_CHOICES})\b| (?P<triple>Z,Y,X)| (?=\d))?"
)
_is_command = False


class BigcountError(Exception):
    """Something that the user can put right. The message is one sentence with the cause and the remedy."""

    def __str__(self) -> str:
        return for_caller(super().__str__())


class FatalError(BigcountError):
    """The cluster or the output folder is at fault and not the volume, so a batch cannot go on."""


def for_caller(message: str) -> str:
    """Spell the options in a message as keyword arguments, unless a command is running.

    >>> for_caller("Pass a smaller --block, --device cpu or --workers 2; or choose another folder with -o.")
    'Pass a smaller block=, device="cpu" or workers=2; or choose another folder with out=.'
    """
    return message if _is_command else _OPTION.sub(_as_keyword, message)


@contextlib.contextmanager
def running_command() -> Iterator[None]:
    """Make messages name options as the command line does, in all threads."""
    global _is_command
    before, _is_command = _is_command, True
    try:
        yield
    finally:
        _is_command = before


def _as_keyword(match: re.Match[str]) -> str:
    if match[0].startswith("`"):
        return match[0]
    name = (match["name"] or "o").replace("-", "_")
    value = f'"{match["choice"]}"' if match["choice"] else "(z, y, x)" if match["triple"] else ""
    return f"{_KEYWORDS.get(name, name)}={'True' if name in _FLAGS else value}"
