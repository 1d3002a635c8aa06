"""Follow each part of a core through the merge, so that labels can take the table's ids."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Shape


class Lineage:
    """Parts are named by numbers in the order of their arrival, and a joined core takes its parts' least name."""

    def __init__(self, grid: Shape) -> None:
        self.firsts = np.zeros(grid, np.int64)  #: the name of each block's first part
        self._named = 0
        self._renamed: list[tuple[NDArray[np.int64], NDArray[np.int64]]] = []

    def name(self, block: Iterable[int], parts: int) -> NDArray[np.int64]:
        self.firsts[*block] = self._named
        self._named += parts
        return np.arange(self._named - parts, self._named)

    def join(self, names: NDArray[np.int64], core_of_part: NDArray[np.int32], cores: int) -> NDArray[np.int64]:
        least = np.full(cores, self._named)
        np.minimum.at(least, core_of_part, names)
        changed = names != least[core_of_part]
        self._renamed.append((names[changed], least[core_of_part[changed]]))
        return least

    def ids(self, names_in_order: Iterable[NDArray[np.int64]]) -> NDArray[np.uint32]:
        """Return the id for each name, or 0 for a part of no nucleus."""
        ids, done = np.zeros(self._named, np.uint32), 0
        for names in names_in_order:
            ids[names] = np.arange(done, done := done + len(names)) + 1
        for old, new in reversed(self._renamed):
            ids[old] = ids[new]
        return ids
