import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr


def test_the_command_needs_no_torch(stack, voxels, tmp_path):
    script = "import sys, bigcount_cli.main as cli; cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "convert", stack, tmp_path / "out", "--spacing=2,1,1", "--box=3:9,:,:"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == f"1 image in {tmp_path / 'out'}\n"
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out/0")[...], voxels[3:9])


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_command_leaves_nothing_that_looks_whole(tmp_path, stop):
    zarr.create_array(tmp_path / "in.zarr", shape=(4096,) * 3, chunks=(256,) * 3, dtype="u1", fill_value=1)
    command = [sys.executable, "-m", "bigcount_cli", "convert", tmp_path / "in.zarr", tmp_path / "out", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob(".out.*/0/c/0/0/0")):
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode
    left = [path for path in tmp_path.iterdir() if path.name != "in.zarr"]
    assert [path.suffix for path in left] == [".partial"] * (stop == signal.SIGKILL)
    assert not any((path / "zarr.json").exists() for path in left)
