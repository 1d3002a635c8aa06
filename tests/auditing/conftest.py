import json

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

from bigcount.io.tables import WRITERS
from bigcount_cli.audit import audit


@pytest.fixture
def counted(tmp_path):
    """Write an image of bright cubes and the folder of its count, with no model run."""

    def write(zyx, shape, *, unseen=(), name="image.tif", out="out", table="csv", **summary):
        zyx = np.array(sorted(map(tuple, zyx)), float).reshape(-1, 3)
        image = np.random.default_rng(0).integers(90, 110, shape, np.uint16)
        for z, y, x in np.rint([*zyx, *unseen]).astype(int):
            image[z, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2] = 1000
        tifffile.imwrite(tmp_path / name, image, photometric="minisblack")
        (folder := tmp_path / out).mkdir(exist_ok=True)
        WRITERS[table](
            folder / f"nuclei.{table}", [{"id": np.arange(len(zyx)) + 1, **dict(zip("zyx", zyx.T, strict=True))}]
        )
        known = {
            "format_version": 1,
            "count": len(zyx),
            "table": f"nuclei.{table}",
            "input": name,
            "input_path": str(tmp_path / name),
            **dict.fromkeys(["axes", "well", "scene", "timepoint", "channel"]),
            "level": 0,
            "shape": shape,
            "box": [[0, size] for size in shape],
            "dtype": "uint16",
            "spacing_um": [2, 0.5, 0.5],
            "diameter_voxels": [2, 6, 6],
        }
        (folder / "summary.json").write_text(json.dumps(known | summary))
        return folder

    return write


@pytest.fixture
def run():
    def invoke(*arguments):
        result = CliRunner().invoke(audit, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke
