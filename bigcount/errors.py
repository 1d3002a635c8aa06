"""The exceptions that bigcount raises on purpose.

A message names an option as a command does, such as ``--diameter``. Python callers read it as ``diameter=``.
"""

import contextlib
import re
from collections.abc import Iterator

# Only these count as options, so that a file name with dashes in it stays as it is.
_OPTIONS = (
    "adversarial-weight|axes|batch|block|box|boxes|cells|channel|device|diameter|gamma|input|labels|lambda|level|"
    "marker-channels|marks|method|minutes|model|more|nuclei|reference|region-names|regions|rule|scene|scheduler|seed|"
    "shape|single-stack|size|spacing|spatial-weight|steps|threshold|time|title|to|volumes|wait|workers"
)
_KEYWORDS = {"o": "out", "scene": "scenes", "time": "timepoints", "input": "source", "lambda": "stiffness"}
_FLAGS = ("labels", "single_stack")
_CHOICES = (
    "auto|cpu|cuda|gan|watershed|objects|centre|overlap|mutual|fiji|simultaneous|references|consecutive|sequential|"
    "affine|[tczyx]{2,5}"
)
_OPTION = re.compile(
    rf"""
    `[^`]*`                                                # a command, which is left as it is
    | (?<=pass\ )--channel\ (?P<channel>.+)(?=\.$)         # advice that ends in a channel's name
    | (?: (?<![^\s(])--(?P<name>{_OPTIONS}) | (?:(?<=with\ )|(?<=another\ ))-o )
      (?=[,;:.)]*(?:\s|$))
      (?: \ (?P<choice>{_CHOICES})\b | \ (?P<triple>Z,Y,X) | \ (?=-?\d) )?   # its value
    """,
    re.VERBOSE,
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
    if channel := match["channel"]:
        return f"channel={channel}" if channel.isdecimal() else f'channel="{channel}"'
    name = (match["name"] or "o").replace("-", "_")
    value = f'"{match["choice"]}"' if match["choice"] else "(z, y, x)" if match["triple"] else ""
    return f"{_KEYWORDS.get(name, name)}={'True' if name in _FLAGS else value}"
