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
_BORROWERS = [
    "envelope|membrane|pore|lamin|speckle|damage|fish|mito|dna[ _-]?pk",
    "h2a[._ -]?x|phospho|acetyl|methyl|h[34][ _-]?[kst][0-9]|(?<![a-z])(?:p(?:s|ser|t|thr)[0-9]|ser10|ph3)",
    "ki[ _-]?67|pcna|(?<![a-z])(?:e|br|cl|i)du(?![a-z])",  # only in cells that divide
    "(?<![a-z])(?:anti|no|without)[ _-]",
]
_OTHER = re.compile("|".join(_BORROWERS), re.IGNORECASE)
_NUMBERED = re.compile(r"(?:c|ch|channel|w)[ _:-]?([0-9]+)", re.IGNORECASE)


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
        index = int(str(asked))
        namesakes = [name for name in names if (number := _NUMBERED.match(name)) and int(number[1]) == index]
        if isinstance(asked, str) and namesakes and names[index] not in namesakes and names.count(names[index]) == 1:
            raise BigcountError(
                f"--channel {asked} could mean {namesakes[0]} or, counting from 0, {names[index]} of {image}; "
                "give the channel's name."
            )
        return index
    problem = "has several channels" if asked is None else f"has no single channel {asked!r}"
    raise BigcountError(f"{image} {problem}; choose the nuclear stain with --channel from {list_channels(names)}.")
