"""Stamps, retries and damage in zarr stores."""

import os
import zipfile

import numpy as np
import pytest
import zarr

from bigcount import BigcountError
from bigcount.io.readers.zarr import ZarrArray
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

SERIES = np.random.default_rng(0).integers(1, 9, (6, 16, 32, 32), np.uint16)
WHOLE = (slice(None),) * 3
BLOSC = zarr.codecs.BloscCodec()
#: How to store it, and the key of the voxels [1, 8:16, 16:32, 16:32].
LAYOUTS = {
    "2": ({"zarr_format": 2}, "1.1.1.1"),
    "2 nested": ({"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}, "1/1/1/1"),
    "3": ({}, "c/1/1/1/1"),
    "3 flat": ({"chunk_key_encoding": {"name": "default", "separator": "."}, "compressors": None}, "c.1.1.1.1"),
    "3 blosc": ({"compressors": BLOSC}, "c/1/1/1/1"),
    "sharded": ({"chunks": (1, 8, 16, 8), "shards": (1, 8, 16, 16)}, "c/1/1/1/1"),
    "index first": (
        {"chunks": (1, 8, 16, 8), "shards": {"shape": (1, 8, 16, 16), "index_location": "start"}},
        "c/1/1/1/1",
    ),
}


def write(path, layout="3"):
    options = {"chunks": (1, 8, 16, 16), **LAYOUTS[layout][0]}
    array = zarr.create_array(path, shape=SERIES.shape, dtype="u2", attributes={"axes": list("tzyx")}, **options)
    array[:5] = SERIES[:5]
    return path / LAYOUTS[layout][1]


@pytest.mark.parametrize("layout", ["2", "2 nested", "3", "3 flat", "sharded"])
def test_a_stamp_follows_its_own_chunks_and_no_others(tmp_path, layout):
    chunk = write(tmp_path, layout)
    volumes = open_volumes(tmp_path)
    assert [volume.is_blank() for volume in volumes] == [False] * 5 + [True]
    stamps = [volume.stamp() for volume in volumes]
    (chunk.parent / ".DS_Store").write_text("stray")
    (tmp_path / "labels").mkdir()
    assert [volume.stamp() for volume in volumes] == stamps

    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes()[::-1])
    while chunk.stat().st_ctime_ns == before.st_ctime_ns or chunk.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))  # as a copy that keeps times does
    rewritten = volumes[1].stamp()
    chunk.unlink()
    assert len({stamps[1], rewritten, volumes[1].stamp()}) == 3
    assert [volume.stamp() for volume in volumes[2:]] == stamps[2:]


def test_a_stamp_covers_the_selection_and_needs_a_listing(tmp_path):
    write(tmp_path)
    selections = [Selection(), Selection(box=((0, 15), (0, 32), (0, 32))), Selection(axes="tzxy")]
    assert len({open_volumes(tmp_path, selection)[0].stamp() for selection in selections}) == 3
    for array in (SERIES[0], zarr.create_array({}, data=SERIES[0])):
        assert (open_volume(array).stamp(), open_volume(array).is_blank()) == (None, False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_chunk_is_named(tmp_path, layout):
    chunk = write(tmp_path, layout)
    content, voxels = chunk.read_bytes(), open_volumes(tmp_path)[1].voxels
    for damaged in (b"not a chunk", b"", content[:40], content[: len(content) // 2], content[:-9]):
        chunk.write_bytes(damaged)
        with pytest.raises(BigcountError, match=rf"{LAYOUTS[layout][1]}, which holds \[1:2, 8:16, 16:32, 16:32\]"):
            voxels[WHOLE]
    np.testing.assert_array_equal(voxels[:8, :, :], SERIES[1, :8])


def test_a_link_to_nothing_is_no_empty_chunk(tmp_path):
    chunk = write(tmp_path)
    chunk.unlink()
    chunk.symlink_to("elsewhere")
    with pytest.raises(BigcountError, match="c/1/1/1/1 is a link to nothing"):
        open_volumes(tmp_path)[1].voxels[WHOLE]


def test_an_open_zip_store_is_read(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w", compression=zipfile.ZIP_DEFLATED) as store:
        zarr.create_array(store, data=SERIES[0])
    with zarr.storage.ZipStore(tmp_path / "a.zip") as store:
        volume = open_volume(zarr.open_array(store, mode="r"))
    np.testing.assert_array_equal(volume.voxels[WHOLE], SERIES[0])


@pytest.mark.parametrize(
    ("errors", "outcome"),
    [
        ([OSError] * 3, None),
        ([OSError] * 4, BigcountError),
        ([ValueError], None),
        ([ValueError] * 2, BigcountError),
        ([MemoryError], MemoryError),
    ],
)
def test_a_passing_error_is_outlasted(tmp_path, monkeypatch, errors, outcome):
    write(tmp_path)
    voxels, read, left = open_volumes(tmp_path)[0].voxels, ZarrArray.__getitem__, list(errors)

    def fail_first(array, index):
        if left:
            raise left.pop()
        return read(array, index)

    monkeypatch.setattr(ZarrArray, "__getitem__", fail_first)
    if outcome:
        with pytest.raises(outcome):
            voxels[WHOLE]
    np.testing.assert_array_equal(voxels[WHOLE], SERIES[0])


@pytest.mark.parametrize("layout", ["2", "3 blosc", "sharded", "index first"])
def test_a_truncated_chunk_that_blosc_could_not_compress_is_noticed(tmp_path, layout):
    noise = np.random.default_rng(0).integers(0, 2**16, (2, 16, 32, 32), np.uint16)
    options = {
        "chunks": (1, 8, 16, 16),
        "compressors": {"id": "blosc"} if layout == "2" else BLOSC,
        **LAYOUTS[layout][0],
    }
    zarr.create_array(tmp_path, data=noise, attributes={"axes": list("tzyx")}, **options)
    voxels, chunk = open_volumes(tmp_path)[1].voxels, tmp_path / LAYOUTS[layout][1]
    np.testing.assert_array_equal(voxels[WHOLE], noise[1])
    chunk.write_bytes(chunk.read_bytes()[:-100])
    with pytest.raises(BigcountError, match=f"{LAYOUTS[layout][1]}, which holds"):
        voxels[WHOLE]
    with pytest.raises(BigcountError, match=r"cut short|checksum"):
        voxels[8:, 16:, 24:]  # a part of a shard is fetched in another way
