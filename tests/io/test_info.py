import json
import subprocess
import sys

import numpy as np
import tifffile
from click.testing import CliRunner
from writers import write_ome_zarr

from bigcount_cli.info import info

SERIES = np.zeros((3, 2, 5, 16, 12), np.uint8)


def test_json_holds_the_same_fields_for_an_image_that_is_no_volume(tmp_path):
    metadata = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite(path := tmp_path / "a.tif", SERIES[0, 0], imagej=True, resolution=(4, 2), metadata=metadata)
    assert json.loads(CliRunner().invoke(info, [str(path), "--json"]).stdout) == [
        {
            "name": str(path),
            "shape": [1, 16, 12],
            "dtype": "uint8",
            "spacing_um": [None, 0.5, 0.25],
            "channels": ["0", "1", "2", "3", "4"],
            "timepoints": 1,
        }
    ]
    assert "labelled as 5 channels" in CliRunner().invoke(info, [str(path)]).stdout
    assert "5 × 16 × 12" in CliRunner().invoke(info, [str(path), "--axes", "zyx"]).stdout


def test_each_source_in_a_folder_is_described(tmp_path, caplog):
    for name in ("a.tif", "c.tif"):
        tifffile.imwrite(tmp_path / name, SERIES[0, 0])
    (tmp_path / "b.czi").touch()
    described = json.loads(CliRunner().invoke(info, [str(tmp_path), "--json"]).stdout)
    assert [image["name"] for image in described] == [str(tmp_path / "a.tif"), str(tmp_path / "c.tif")]
    assert "b.czi" in caplog.text


def test_people_see_the_choices_without_waiting_for_heavy_libraries(tmp_path):
    write_ome_zarr(tmp_path, SERIES, "tczyx", [1, 1, 2, 0.5, 0.5], channels=["GFP", "DAPI"], levels=2)
    script = (
        "import sys; from bigcount_cli.info import info; info(standalone_mode=False);"
        "assert not {'torch', 'dask', 'pandas', 'h5py', 'nd2'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True, text=True).stdout
    assert shown.splitlines()[1:] == [
        "  Axes         t 3, c 2, z 5, y 16, x 12",
        "  Voxels       5 × 16 × 12 (z, y, x), uint8",
        "  Spacing      2 × 0.5 × 0.5 µm",
        "  Channels     0 (GFP), 1 (DAPI); DAPI will be counted",
        "  Time points  3",
        "  Levels       0 (5 × 16 × 12), 1 (5 × 8 × 6)",
    ]
