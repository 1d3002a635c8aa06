"""What the readers use of other libraries beyond their public names. Each test fails if that changes."""

import mmap
import shutil
import struct

import liffile
import nd2
import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, WrapperStore, ZipStore

from bigcount import BigcountError, open_volume
from bigcount.io.image import kept_open
from bigcount.io.readers.nd2 import _OpenFile
from bigcount.io.readers.zarr_stores import CheckedStore, ChunkKeys, Given, Zip, location_of

VOXELS = np.random.default_rng(0).integers(1, 255, (4, 6, 5), np.uint8)


def test_a_zip_store_is_opened_at_once_and_lists_its_chunks(tmp_path):
    """``ZipStore._sync_open`` and ``ZipStore._zf``."""
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, shape=(4, 4), chunks=(2, 2), dtype="u1")[2:, :2] = 1
    assert list(Zip(tmp_path / "a.zip").chunks(ChunkKeys("c/", "/", [range(2), range(2)]))) == [("c/1/0",)]


def test_a_wrapped_local_store_is_recognised(tmp_path):
    """``WrapperStore._store``."""
    zarr.create_array(tmp_path, data=VOXELS)
    store = WrapperStore(WrapperStore(LocalStore(tmp_path, read_only=True)))
    assert isinstance(location_of(store)[0], Given)
    np.testing.assert_array_equal(open_volume(zarr.open_array(store, mode="r")).read(), VOXELS)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:2, :3]], ids=["whole shard", "one chunk"])
def test_zarr_reads_through_the_checked_get_alone(tmp_path, index):
    """``_supports_sync_io`` and ``get_ranges``, by which later versions of zarr would go around it."""
    zarr.create_array(tmp_path, data=VOXELS, chunks=(2, 3, 5), shards=VOXELS.shape)
    array = zarr.open_array(CheckedStore(LocalStore(tmp_path, read_only=True)), mode="r")
    (tmp_path / "c/0/0/0").write_bytes(b"")
    with pytest.raises(EOFError, match="cut short"):
        array[index]
    ways = {name for name in vars(WrapperStore) if name.startswith("get")}
    assert ways <= {"get", "get_partial_values", "get_ranges", "get_sync", "getsize", "getsize_prefix"}
    assert "get_sync" not in ways or hasattr(WrapperStore, "_supports_sync_io")


def test_nd2_has_the_attributes_that_the_reader_would_silently_do_without():
    """``ND2File._rdr``, with its ``_frame_offsets`` and ``_mmap``. The next test needs a real file."""
    from nd2._readers import ModernReader, protocol

    assert isinstance(ModernReader._frame_offsets, property)
    assert "_mmap" in protocol.ND2Reader.__init__.__code__.co_names
    assert "_rdr" in nd2.ND2File.__init__.__code__.co_names


def test_an_nd2_frame_that_was_never_written_is_refused(data, tmp_path):
    path = shutil.copy(data / "formats/nd2/example-zstack.nd2", tmp_path / "a.nd2").resolve()
    volume, file = open_volume(path), kept_open(_OpenFile, path).file
    assert isinstance(file._rdr._mmap, mmap.mmap)
    del file._rdr._frame_offsets[1]
    assert not file.read_frame(1).any()
    assert volume[0].any()
    with pytest.raises(BigcountError, match="frame 1: it is not in the file"):
        volume[1]


def write_lif(path, colours, row_bytes):
    """Write (z, y, x, 3) bytes as Leica does, with each row padded."""
    depth, height, width, _ = colours.shape
    rows = np.full((depth, height, row_bytes), 255, np.uint8)
    rows[..., : 3 * width] = colours.reshape(depth, height, -1)
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="{3 - i}" Resolution="8" Unit="" NameOfMeasuredQuantity="" '
        f'Min="0" Max="255" LUTName="{name}" IsLUTInverted="0" BytesInc="{i}" BitInc="0"/>'
        for i, name in enumerate(["Blue", "Green", "Red"])
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{i}" NumberOfElements="{size}" Origin="0" Length="{size - 1}e-6" Unit="m" '
        f'BytesInc="{stride}" BitInc="0"/>'
        for i, (size, stride) in enumerate([(width, 3), (height, row_bytes), (depth, height * row_bytes)], 1)
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="a"><Children><Element Name="b"><Data><Image>'
        f"<ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}</Dimensions></ImageDescription>"
        f'</Image></Data><Memory Size="{rows.size}" MemoryBlockID="M"/></Element></Children></Element>'
        "</LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 16, 0x2A, rows.size, 0x2A, 1) + "M".encode("utf-16-le")
    path.write_bytes(header + block + rows.tobytes())


def test_the_padding_of_a_lif_files_rows_is_left_out(tmp_path):
    """``LifImage._shape_stored``."""
    colours = np.stack([VOXELS, VOXELS // 2, VOXELS // 3], axis=-1)
    write_lif(tmp_path / "a.lif", colours, 24)
    with liffile.LifFile(tmp_path / "a.lif") as file:
        assert (file.images[0].shape, file.images[0]._shape_stored) == ((4, 6, 5, 3), (4, 6, 8, 3))
    np.testing.assert_array_equal(open_volume(tmp_path / "a.lif", "Green").read(), colours[..., 1])
