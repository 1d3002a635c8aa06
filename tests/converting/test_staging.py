import errno
import shutil
from dataclasses import replace
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from bigcount import BigcountError
from bigcount.blockwise import staging
from bigcount.blockwise.staging import staged, staging_bytes
from bigcount.geometry import Box
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

WHOLE = (slice(None),) * 3


@pytest.mark.parametrize(
    ("shape", "chunks", "needed"),
    [
        ((512, 512, 512), (1, 512, 512), True),
        ((512, 2048, 2048), (1, 16, 2048), True),
        ((40, 2048, 2048), (40, 2048, 2048), True),
        ((2048, 2048, 2048), (2048, 1, 2048), True),
        ((30, 256, 256), (1, 9000, 9000), True),
        ((512, 2048, 2048), (1, 1, 1), False),
        ((512, 512, 512), (64, 64, 64), False),
        ((512, 512, 512), (256, 256, 256), False),
        ((30, 4096, 4096), (10, 128, 128), False),
        ((30, 256, 256), (1, 256, 256), False),
    ],
)
def test_only_wasteful_layouts_are_staged(voxels, shape, chunks, needed):
    volume = replace(open_volume(voxels), shape=shape, chunks=chunks)
    assert staging_bytes(volume) == needed * 2 * np.prod(shape)


def test_raw_files_and_arrays_are_left_as_they_are(runner, miniature, voxels, tmp_path):
    tifffile.imwrite(tmp_path / "raw.tif", voxels)
    for volume in map(open_volume, (voxels, tmp_path / "raw.tif")):
        with staged(runner, volume, tmp_path / "out") as same:
            assert same is volume
    assert not (tmp_path / "out").exists()


@settings(max_examples=8)
@given(start=st.tuples(*[st.integers(0, 9)] * 3), seed=st.integers(0, 99))
@pytest.mark.slow
def test_any_box_reads_the_same_from_one_decoding(runner, miniature, decodes, stack, voxels, tmp_path, start, seed):
    decodes.clear()
    (volume,) = open_volumes(stack, Selection(box=[(at, None) for at in start]))
    expected = voxels[*(slice(at, None) for at in start)]
    ends = np.sort(np.random.default_rng(seed).integers(0, volume.shape, (6, 2, 3)), axis=1).tolist()
    boxes = [Box.of(volume.shape), *(Box(tuple(first), tuple(last)) for first, last in ends)]
    with staged(runner, volume, tmp_path / "out") as copy:
        assert replace(copy, voxels=volume.voxels) == volume
        assert (copy.stamp(), staging_bytes(copy)) == (volume.stamp(), 0)
        for box, read in runner.map(copy, lambda box, read: read(box), [(box, [box]) for box in boxes]):
            np.testing.assert_array_equal(read, expected[box.slices], strict=True)
    assert set(decodes.values()) == {1}
    assert not list((tmp_path / "out").iterdir())


def test_a_dask_array_of_planes_is_staged(runner, miniature, voxels, tmp_path):
    volume = open_volume(dask.array.from_array(voxels.astype(">u2"), (1, -1, -1)))
    with staged(runner, volume, tmp_path) as copy:
        assert copy is not volume
        assert copy.stamp() is None
        np.testing.assert_array_equal(copy.voxels[WHOLE], voxels)


@pytest.fixture
def killed(runner, miniature, stack, tmp_path):
    """The pieces that a run leaves in ``out`` when it is killed."""
    with staged(runner, open_volume(stack), tmp_path / "running"):
        shutil.copytree(tmp_path / "running", tmp_path / "out")
    (tmp_path / "out/notes.txt").touch()
    return sorted((tmp_path / "out").glob(".*/*"))


def test_whole_pieces_of_a_killed_run_are_kept(runner, killed, decodes, stack, voxels, tmp_path):
    killed[0].unlink()
    killed[1].write_bytes(killed[1].read_bytes()[:-9])
    killed[2].write_bytes(bytes(killed[2].stat().st_size))
    decodes.clear()
    with staged(runner, open_volume(stack), tmp_path / "out") as copy:
        np.testing.assert_array_equal(copy.voxels[WHOLE], voxels)
    assert len({chunk[0] for chunk in decodes}) == 3 * 2  # two planes make a piece
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]


def test_the_copy_of_a_file_that_has_changed_is_removed(runner, killed, stack, voxels, tmp_path):
    tifffile.imwrite(stack, voxels[::-1], compression="zlib", rowsperstrip=45)
    with staged(runner, open_volume(stack), tmp_path / "out") as copy:
        np.testing.assert_array_equal(copy.voxels[WHOLE], voxels[::-1])
        assert len(list((tmp_path / "out").glob(".*"))) == 1


def _full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("target", "name", "fake", "reason"),
    [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=1000), "a copy needs"),
        (staging, "_reaches", lambda *_: False, "not all workers"),
        (staging.Scratch, "write", _full, "No space"),
    ],
)
def test_without_a_place_for_the_copy_the_volume_is_read_as_it_is(
    runner, miniature, stack, tmp_path, monkeypatch, log, target, name, fake, reason
):
    monkeypatch.setattr(target, name, fake)
    volume = open_volume(stack)
    with staged(runner, volume, tmp_path / "out") as same:
        assert same is volume
        assert not list((tmp_path / "out").iterdir())
    assert [reason in record.getMessage() for record in log.records if record.name == "bigcount"] == [True]


def test_a_worker_without_the_copy_fails_rather_than_read_zeros(runner, miniature, stack, tmp_path):
    with staged(runner, open_volume(stack), tmp_path / "out") as copy:
        shutil.rmtree(tmp_path / "out")
        with pytest.raises(BigcountError, match="A worker cannot see"):
            copy.voxels[WHOLE]


def test_a_damaged_plane_is_refused_and_leaves_no_copy(runner, miniature, stack, tmp_path):
    with tifffile.TiffFile(stack) as tiff:
        offset = tiff.pages[20].dataoffsets[0]
    with stack.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(50))
    with pytest.raises(BigcountError, match="Cannot read"), staged(runner, open_volume(stack), tmp_path / "out"):
        pass
    assert not list((tmp_path / "out").iterdir())
