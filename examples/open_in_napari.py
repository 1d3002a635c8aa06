"""Show a count in napari: the image, the labels if there are any, and the points.

pip install "napari[all]"
python open_in_napari.py OUT
"""

import sys
import tempfile
from pathlib import Path

import dask.array as da
import napari
import numpy as np

from bigcount.io.counted import Counted
from bigcount.io.reopen import reopen
from bigcount.io.sources import open_volume
from bigcount.results.export import export


def lazy(volume):
    """napari reads only the planes that it shows, so the volume may be of any size."""
    return da.map_blocks(
        lambda block_info: volume.voxels[tuple(slice(*span) for span in block_info[None]["array-location"])],
        chunks=da.core.normalize_chunks((1, 2048, 2048), volume.shape),
        meta=np.empty((0, 0, 0), volume.dtype),
    )


out = Path(sys.argv[1])
counted = Counted.open(out)
summary, image = counted.summary, reopen(counted)
scale = summary["spacing_um"] or (1, 1, 1)

viewer = napari.Viewer()
low, high = np.nanpercentile(lazy(image)[image.shape[0] // 2].compute().astype(float), [0, 99.9])
viewer.add_image(lazy(image), name="image", scale=scale, contrast_limits=(low, high if high > low else low + 1))
if (out / "labels.ome.zarr").exists():
    labels = open_volume(out / "labels.ome.zarr")
    # Labels that hold only the counted box begin at its corner.
    corner = np.array(summary["box"])[:, 0] * (labels.shape != image.shape)
    viewer.add_labels(lazy(labels), name="labels", scale=scale, translate=corner * scale)
if summary["count"]:
    points = export(out, "napari", Path(tempfile.mkdtemp()) / "nuclei.csv")
    viewer.open(points, plugin="napari", name="nuclei", scale=scale, size=3, face_color="yellow")
napari.run()
