"""Choose the channel that shows the nuclei."""

import re
from collections.abc import Sequence

from bigcount.errors import BigcountError

_STAINS = [
    "dapi",
    "hoe?chst|h33342|h33258",
    "h2[ab]v?|his2av?|histones?",
    "draq[ _-]?[57]",
    "[ty]o[ _-]?pro|toto|yoyo",
    "sytox|syto",
    "(?:sir|spy[0-9]*)[ _-]?dna|dna",
    "propidium|red[ _-]?dot|nuc[ _-]?(?:blue|red|green|spot|light)",
    "nuclei|nucleus|nuclear|nuc",
]
# A word also ends where lower case turns to upper, as in H2BmCherry or ConfocalDAPI.
_NUCLEAR = re.compile(
    rf"(?:(?<![^\W\d_])|(?<=[a-z]{{3}})(?=[A-Z]))(?i:{'|'.join(_STAINS)})(?:(?![^\W\d_])|(?=[em]?[CGRY]FP|m[A-Z]|td))"
)
# Antibodies and markers that only borrow such a word.
_OTHER = re.compile(r"(?i)h2a[._ -]?x|phospho|envelope|membrane|pore|lamin|speckle|damage|fish|mito|dna[ _-]?pk")


def is_nuclear(name: str) -> bool:
    """Tell whether a channel is named for a nuclear stain.

    >>> [is_nuclear(name) for name in ("Hoechst 33342", "H2B-eGFP", "Nucleolin")]
    [True, True, False]
    """
    return bool(_NUCLEAR.search(name)) and not _OTHER.search(name)


def nuclear_channel(names: Sequence[str]) -> int | None:
    """Return the only channel, or the only one that is named for a nuclear stain."""
    found = [index for index, name in enumerate(names) if len(names) == 1 or is_nuclear(name)]
    return found[0] if len(found) == 1 else None


def list_channels(names: Sequence[str]) -> str:
    return ", ".join(name if name == str(index) else f"{index} ({name})" for index, name in enumerate(names))


def choose_channel(image: str, names: Sequence[str], asked: str | int | None) -> int:
    if asked is None and (nuclear := nuclear_channel(names)) is not None:
        return nuclear
    found = [i for i, name in enumerate(names) if isinstance(asked, str) and name.casefold() == asked.casefold()]
    if len(found) == 1:
        return found[0]
    if str(asked).isdecimal() and int(str(asked)) < len(names):
        return int(str(asked))
    problem = "has several channels" if asked is None else f"has no single channel {asked!r}"
    raise BigcountError(f"{image} {problem}; choose the nuclear stain with --channel from {list_channels(names)}.")
