import collections
import contextlib
import functools
import logging

import numpy as np
import pytest
import tifffile

import bigcount
from bigcount.blockwise import pyramid, staging
from bigcount.blockwise.cluster import local_client
from bigcount.blockwise.run import Runner
from bigcount.io import ome_zarr
from bigcount.io.image import to_ranges
from bigcount.io.volume import StoredVoxels


@pytest.fixture(scope="module")
def client():
    with local_client("cpu", 2) as client:
        yield client


@pytest.fixture
def runner(client):
    with contextlib.closing(Runner(client)) as runner:
        yield runner


@pytest.fixture(scope="module")
def convert(client):
    return functools.partial(bigcount.convert, client=client)


@pytest.fixture
def log(client, caplog):
    caplog.set_level(logging.WARNING)  # the cluster silences the handlers of dask's logger, and pytest's is among them
    return caplog


@pytest.fixture
def miniature(monkeypatch):
    """Shrink every size, so that a few thousand voxels take the ways of a terabyte."""
    for module, sizes in {
        ome_zarr: {"CHUNK_SIDE": 8, "SHARD_SIDE": 16},
        pyramid: {"SHARD_SIDE": 16, "DIRECT_BYTES": 2**14},
        staging: {"PIECE_BYTES": 2**14, "_BAND": 7, "_SMALL_BYTES": 0, "_BLOCK_SIDE": 12, "_WINDOW_SIDE": 4},
    }.items():
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)


@pytest.fixture
def decodes(monkeypatch):
    """Count how often each stored chunk of a source is asked for. The workers are threads of this process."""
    counts, read = collections.Counter(), StoredVoxels.__getitem__

    def counting(self, box):
        if not type(self.array).__module__.startswith("bigcount.blockwise"):
            spans = zip(to_ranges(self.view.index(box)), self.array.chunks, strict=True)
            ranges = [range(span.start // side, -(-span.stop // side)) for span, side in spans]
            counts.update(map(tuple, np.stack(np.meshgrid(*ranges), -1).reshape(-1, len(ranges)).tolist()))
        return read(self, box)

    monkeypatch.setattr(StoredVoxels, "__getitem__", counting)
    return counts


@pytest.fixture
def voxels():
    return np.random.default_rng(0).integers(100, 4000, (37, 45, 50), np.uint16)


@pytest.fixture
def stack(tmp_path, voxels):
    """A TIFF whose planes are compressed whole."""
    tifffile.imwrite(tmp_path / "stack.tif", voxels, compression="zlib", rowsperstrip=45)
    return tmp_path / "stack.tif"
