"""Show a count in napari: the image, the labels if there are any, and the points.

pip install "napari[all]"
python open_in_napari.py OUT
"""

import sys

import napari
import numpy as np

import bigcount

result = bigcount.load(sys.argv[1])
scale = result.summary["spacing_um"] or (1, 1, 1)

# napari reads only the part of a dask array that it shows, so the volume may be of any size.
image = result.image.to_dask()
low, high = np.nanpercentile(image[len(image) // 2].compute().astype(float), [0, 99.9])

viewer = napari.Viewer()
viewer.add_image(image, name="image", scale=scale, contrast_limits=(low, high if high > low else low + 1))
if (labels := result.labels) is not None:
    corner = np.array(result.summary["box"])[:, 0]  # the labels hold only the box that was counted
    viewer.add_labels(labels, name="labels", scale=scale, translate=corner * scale)
if result.count:
    features = result.nuclei.drop(columns=["z", "y", "x"])
    viewer.add_points(result.points, name="nuclei", features=features, scale=scale, size=3, face_color="yellow")
napari.run()
