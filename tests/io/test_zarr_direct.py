import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec

from bigcount.io.readers.zarr_direct import DirectArray
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

USUAL = {
    "zstd": {},
    "raw": {"compressors": None},
    "gzip": {"compressors": GzipCodec()},
    "bytes": {"dtype": "uint8"},
    "sharded": {"shards": (2, 6, 20, 12), "compressors": BloscCodec()},
    "version 2": {"zarr_format": 2, "dtype": ">u2", "compressors": numcodecs.Blosc()},
}
UNUSUAL = {
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(0, 3, 2, 1))},
    "index first": {"shards": {"shape": (2, 6, 20, 12), "index_location": "start"}},
    "filtered": {"zarr_format": 2, "filters": numcodecs.Delta("u2")},
    "Fortran": {"zarr_format": 2, "order": "F"},
}


@pytest.mark.parametrize("kind", USUAL | UNUSUAL)
def test_usual_arrays_are_read_directly_and_all_give_their_voxels(tmp_path, kind):
    options = {"dtype": "uint16", "chunks": (1, 3, 10, 6), "fill_value": 7} | (USUAL | UNUSUAL)[kind]
    voxels = np.random.default_rng(0).integers(0, 60_000, (2, 13, 25, 20)).astype(options["dtype"])
    voxels[:, :9, :20, :12] = 7  # a whole shard is absent, and some chunks of the next
    array = zarr.create_array(tmp_path, shape=voxels.shape, **options)
    array[:] = voxels
    direct = DirectArray.of(tmp_path, array)
    assert (direct is not None) == (kind in USUAL)
    (volume,) = open_volumes(tmp_path, Selection(1, axes="czyx"))
    for box in (np.s_[0:13, 0:25, 0:20], np.s_[4:11, 9:21, 11:13]):
        np.testing.assert_array_equal(volume.voxels[box], voxels[1][box])
        if direct:
            np.testing.assert_array_equal(direct[1, *box], voxels[1][box])


def test_an_array_that_is_written_anew_is_read_by_its_new_metadata(tmp_path):
    zarr.create_array(tmp_path, shape=(8, 8, 8), dtype="uint8", fill_value=1)
    stored = open_volume(tmp_path).voxels
    assert stored[:, :, :].max() == 1
    zarr.create_array(tmp_path, shape=(8, 8, 8), dtype="uint8", fill_value=20, overwrite=True)
    assert stored[:, :, :].max() == 20
