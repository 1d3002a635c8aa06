"""Write ``0.1.0/``: small examples of all that release 0.1.0 stores, from simulated data.

The examples are never made again by later code. A later format gets a folder of its own. This is how they were made::

    mkdir release && git archive 67c694b | tar -x -C release
    PYTHONPATH=release python tests/released/make.py
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import tifffile

import bigcount

ON = {"device": "cpu", "workers": 1}
NAMES = {3: "=left", 2**31 + 5: "Area 2, größer"}


def make_counts(image):
    from bigcount.io.results import Ledger, digest_of

    atlas = np.zeros((2, 4, 4), np.uint32)
    atlas[..., 0], atlas[..., 1], atlas[..., 2] = 3, 7, 2**31 + 5
    tifffile.imwrite("atlas.tif", atlas, photometric="minisblack")
    tifffile.imwrite("image.tif", image, photometric="minisblack", compression="zlib")
    options = {"diameter": 4.5, "spacing": 0.5, "regions": "atlas.tif", "region_names": NAMES, **ON}
    bigcount.count("image.tif", out="count", labels=True, **options)
    bigcount.count("image.tif", out="parquet", table="parquet", **options)
    for out in Path("count"), Path("parquet"):
        summary = out / "summary.json"
        summary.write_text(summary.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
        Ledger(out / ".bigcount/written").add(digest_of(summary))
    for to in "napari", "fiji", "brainglobe":
        bigcount.export("count", to)


def make_audit():
    """So small a diameter gives more boxes than are drawn. The marks are arbitrary."""
    page = bigcount.draw_audit("count", boxes=24, seed=3, diameter=(0.125, 0.25, 0.25))
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.path.read_text("utf-8"))[1])
    boxes = []
    for number, box in enumerate(data["boxes"], 1):
        start = [start for start, _ in box["frame"]]
        false, missed = box["ids"][: number % 5 == 0], [start][: number % 4 == 0]
        boxes.append({"box": number, "start": start, "done": True, "false": false, "missed": missed})
    Path("marks.json").write_text(json.dumps(data["identity"] | {"boxes": boxes}))
    bigcount.score_audit("count", "marks.json")


def make_training(image):
    from bigcount.networks.spcyclegan import SIZES, Size
    from bigcount.training.recipe import CycleRecipe

    bigcount.synthesise("pairs", volumes=1, shape=28, diameter=9, device="cpu")
    SIZES["tiny"] = Size(width=2, blocks=1, strides=2, crop=40, slices=2)
    bigcount.train_spcyclegan(image, "spcyclegan.safetensors", CycleRecipe(2, size="tiny"), diameter=9, device="cpu")


def make_registration(image):
    Path("sections").mkdir()
    for z in range(3):
        tifffile.imwrite(f"sections/{z}.tif", np.roll(image[11 + z], (z, -2 * z), (0, 1)))
    bigcount.register("sections", "registration", cells=4, **ON)
    Path("points.csv").write_text("z,y,x\n0,10,12.5\n1,20.25,30\n2,31,8\n")
    bigcount.map_points("registration", "points.csv", out="mapped.csv")


if __name__ == "__main__":
    from bigcount.synthetic.scene import simulate

    print("Writing with", bigcount.__file__)
    (folder := Path(__file__).resolve().with_name("0.1.0")).mkdir()
    os.chdir(folder)
    image = (simulate(np.random.default_rng(0), (24, 40, 40), 9).as_uint16() // 16).clip(0, 255).astype(np.uint8)
    make_counts(image)
    make_audit()
    make_training(image)
    make_registration(image)
    # Pages, plots and their pictures are large, and are never read back.
    for pattern in "*/*.html", "*/.bigcount/report.note", "*/.bigcount/lock":
        for path in Path().glob(pattern):
            path.unlink()
    for path in set(Path().glob("spcyclegan*")) - {Path("spcyclegan.safetensors")}:
        path.unlink()
