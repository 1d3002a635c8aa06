"""Write the tutorial's simulated volume, tissue.ome.tif, and its true nuclei, truth.csv, into the current folder.

    python make_tutorial_volume.py
    python make_tutorial_volume.py --pictures FOLDER  # also count it, and draw the tutorial's pictures there

The nuclei are 6 µm wide, and the voxels measure 1 by 0.5 by 0.5 µm.
"""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from matplotlib.figure import Figure

import bigcount

IMAGE, TRUTH = "tissue.ome.tif", "truth.csv"
SPACING_UM = np.array([1, 0.5, 0.5])


def write_volume() -> None:
    """Simulate dense tissue in cubic voxels, and image every second plane of it with a noisy camera."""
    rng = np.random.default_rng(0)
    scene = bigcount.simulate(rng, (64, 160, 160), diameter=12)
    planes = scene.as_uint16()[::2]
    image = np.clip(rng.normal(planes + 600, 300), 1, None).astype(np.uint16)
    sizes = {f"PhysicalSize{axis}": float(size) for axis, size in zip("ZYX", SPACING_UM, strict=True)}
    tifffile.imwrite(IMAGE, image, metadata={"axes": "ZYX", "Channel": {"Name": "DAPI"}, **sizes})
    np.savetxt(TRUTH, scene.centres / (2, 1, 1), fmt="%.2f", delimiter=",", header="z,y,x", comments="")
    print(f"{IMAGE} holds {len(scene.centres)} nuclei, which {TRUTH} lists")


def draw_pictures(folder: Path) -> None:
    """Draw the volume from above and from the side, and two planes with a ring on each nucleus that is found."""
    image = bigcount.open_volume(IMAGE).read()
    z, y = len(image) // 2, image.shape[1] // 2
    look = {"cmap": "gray", "vmin": np.percentile(image, 2), "vmax": np.percentile(image, 99.8)}

    views = Figure((6.4, 3.3), layout="constrained")
    above, side = views.subplots(1, 2)
    above.imshow(image[z], **look)
    side.imshow(image[:, y], aspect=SPACING_UM[0] / SPACING_UM[2], **look)
    above.set(title=f"From above, at z = {z}", xlabel="x", ylabel="y")
    side.set(title=f"From the side, at y = {y}", xlabel="x", ylabel="z")
    views.savefig(folder / "tutorial-volume.jpg", dpi=110, pil_kwargs={"quality": 85})

    points = bigcount.count(IMAGE).points
    rings = Figure((6.4, 3.4), layout="constrained")
    for panel, plane, title in zip(rings.subplots(1, 2), (z, 0), ("A middle plane", "The first plane"), strict=True):
        near = points[abs(points[:, 0] - plane) * SPACING_UM[0] < 3]
        panel.imshow(image[plane], **look)
        panel.autoscale(False)
        panel.scatter(near[:, 2], near[:, 1], s=200, facecolors="none", edgecolors="orange")
        panel.set(title=f"{title}, z = {plane}", xticks=[], yticks=[])
    rings.savefig(folder / "tutorial-rings.jpg", dpi=110, pil_kwargs={"quality": 85, "subsampling": 0})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pictures", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    write_volume()
    if args.pictures:
        draw_pictures(args.pictures)
