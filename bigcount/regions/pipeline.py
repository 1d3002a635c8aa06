"""From a label volume and the table of nuclei to a count, a volume and a density for each region."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, densities, show
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.regions.fit import require_fit
from bigcount.regions.labels import open_labels
from bigcount.regions.lookup import Overlay, look_up
from bigcount.regions.names import Names, read_names
from bigcount.regions.runs import require_labels

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Placed:
    column: NDArray[Any]  #: the region of each row of the table, or 0
    rows: list[dict[str, Any]]  #: of ``regions.csv``, in order of id, with "unassigned" last
    summary: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Regions:
    labels: Volume
    flat: bool  #: one mask stands for every plane
    names: dict[int, str]

    def check(self, volume: Volume, spacing_um: Lengths | None) -> None:
        """Refuse an image whose whole field the labels do not cover."""
        if volume.path and volume.path == self.labels.path:
            raise BigcountError(f"{self.labels.name} is the image itself; give --regions a label volume or a mask.")
        require_fit(self.labels, self.flat, volume, spacing_um)

    def place(
        self,
        runner: Runner,
        volume: Volume,
        spacing_um: Lengths | None,
        parts: Iterable[Columns],
        *,
        progress: bool = False,
    ) -> Placed:
        """``parts`` have the columns z, y and x in voxels of the whole level, and follow each other along z."""
        labels, whole = self.labels, volume.levels[volume.level]
        shape = labels.shape[self.flat :]
        each = show(np.divide(whole[self.flat :], shape).tolist())
        logger.info("Regions   %s voxels, each %s of the image's%s", show(shape), each, ", in every plane" * self.flat)
        counted = Box.of(volume.shape).shift(volume.origin)
        found = look_up(runner, labels, Overlay(labels.shape, whole, counted), parts, progress)

        ids = sorted(set(found.voxels) - {0})
        require_labels(labels.name, len(ids), found.grain // (labels.shape[0] if self.flat else 1))
        if not any(found.voxels[region] for region in ids):
            logger.warning("%s marks no region in what was counted, so every nucleus is unassigned.", labels.name)
        if self.names and (unnamed := [region for region in ids if not self.names.get(region)]):
            logger.warning("%d of %d regions have no name, first the id %d.", len(unnamed), len(ids), unnamed[0])
        names = self.names | {0: "unassigned"}
        rows = [
            {"id": region, "name": names.get(region, "")}
            | densities(found.nuclei[region], found.voxels[region], spacing_um)
            for region in [*ids, 0]
        ]
        summary = {
            "labels": labels.source,
            "labels_path": labels.path and str(labels.path),
            "shape": list(shape),
            "regions": len(ids),
            "assigned": len(found.column) - found.nuclei[0],
            "unassigned": found.nuclei[0],
        }
        return Placed(found.column, rows, summary)


def open_regions(labels: Any, names: Names | None = None) -> Regions:
    """Open a path, a URL or an array of ids, with a table or a mapping of their names."""
    if labels is None:
        raise BigcountError("--region-names needs the regions that it names; pass --regions too.")
    return Regions(*open_labels(labels), {} if names is None else read_names(names))
