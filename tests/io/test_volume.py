"""The public ``open_volume`` and ``Volume``."""

import dask.array as da
import h5py
import numpy as np
import pytest
import tifffile
import zarr
from writers import write_ome_zarr

import bigcount
from bigcount import BigcountError, Volume, open_volume
from bigcount.geometry import Box

VOXELS = np.random.default_rng(0).integers(0, 60_000, (6, 20, 24), np.uint16)
SERIES = np.random.default_rng(1).integers(0, 60_000, (3, 2, *VOXELS.shape), np.uint16)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Two scenes of three time points, two channels and two levels."""
    root = tmp_path_factory.mktemp("series")
    zarr.create_group(root, attributes={"ome": {"version": "0.5", "bioformats2raw.layout": 3}})
    for scene in range(2):
        scale = [1, 1, 2, 0.5, 0.5]
        write_ome_zarr(root / str(scene), SERIES + scene, "tczyx", scale, channels=["GFP", "DAPI"], levels=2)
    return root


@pytest.fixture(scope="module", params=["numpy", "dask", "zarr", "tiff", "h5py"])
def volume(request, tmp_path_factory):
    """``VOXELS``, as a box of a larger source."""
    folder, whole = tmp_path_factory.mktemp("volume"), np.pad(VOXELS, 1)
    tifffile.imwrite(folder / "a.tif", whole, compression="zlib")
    with h5py.File(folder / "a.h5", "w") as file:
        sources = {
            "numpy": whole,
            "dask": da.from_array(whole, 9),
            "zarr": zarr.create_array(folder / "a.zarr", data=whole, chunks=(4, 9, 9)),
            "tiff": folder / "a.tif",
            "h5py": file.create_dataset("a", data=whole, chunks=(4, 9, 9)),
        }
        yield open_volume(sources[request.param], box=[(1, size + 1) for size in VOXELS.shape])


def test_every_keyword_chooses_its_part(series):
    volume = open_volume(series, channel="gfp", scene=1, timepoint=2, level=1, box=[(1, 4), (2, None), (None, 5)])
    assert isinstance(volume, Volume)
    np.testing.assert_array_equal(volume.read(), SERIES[2, 0, :, ::2, ::2][1:4, 2:, :5] + 1, strict=True)
    assert (volume.channel, volume.scene, volume.timepoint, volume.level) == ("GFP", "1", 2, 1)
    assert (volume.shape, volume.ndim, volume.origin, volume.spacing_um) == ((3, 8, 5), 3, (1, 2, 0), (2, 1, 1))
    assert repr(volume) == f"Volume({volume.name!r}, shape=(3, 8, 5), dtype=uint16, spacing_um=(2.0, 1.0, 1.0))"


def test_the_first_scene_and_time_point_can_be_chosen_and_the_stain_is_the_default(series):
    np.testing.assert_array_equal(open_volume(series, scene=0, timepoint=0).read(), SERIES[0, 1])


def test_axes_and_spacing_overrule_the_file(series):
    volume = open_volume(series / "0", 2, timepoint=1, axes="ctzxy", spacing=(3, 2, 1))
    np.testing.assert_array_equal(volume.read(), SERIES[2, 1].swapaxes(1, 2))
    assert volume.spacing_um == (3, 2, 1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scene": None, "timepoint": None}, "2 scenes and 3 time points.* scene= and timepoint= of"),
        ({"timepoint": None}, "has 3 time points.* with timepoint= of"),
        ({"scene": "other"}, "no scene 'other'; choose with scene= from 0, 1"),
        ({"timepoint": 3}, "no time point 3; choose with timepoint= from 0 to 2"),
        ({"timepoint": [0, 1]}, r"no time point \[0, 1\]"),
        ({"channel": "RFP"}, "with channel= from"),
        ({"level": 2}, "with level= from 0 to 1"),
        ({"box": [(0, 2)]}, "box= must be three pairs"),
        ({"box": [(0, 99)] * 3}, "box=0:99,0:99,0:99 does not fit"),
        ({"axes": "zyx"}, 'axes="zyx" does not fit'),
        ({"spacing": 0}, "spacing= must be"),
    ],
)
def test_a_wrong_keyword_is_named_as_open_volume_spells_it(series, keywords, message):
    with pytest.raises(BigcountError, match=message):
        open_volume(series, **{"scene": 0, "timepoint": 0} | keywords)


def test_an_opened_volume_takes_a_spacing_but_no_second_choice(volume):
    assert open_volume(volume) is volume
    assert open_volume(volume, spacing=2).spacing_um == (2, 2, 2)
    with pytest.raises(BigcountError, match="opened already, so level= cannot apply"):
        open_volume(volume, level=0)
    assert bigcount.describe(volume)[0].shape == VOXELS.shape


def test_reading_gives_numpys_slices(volume):
    for read in (volume.read(), np.asarray(volume), volume.to_dask().compute(scheduler="threads")):
        np.testing.assert_array_equal(read, VOXELS, strict=True)
    assert np.asarray(volume, np.float32).dtype == np.float32
    spans = [(1, 4), (0, 20), (21, 24)]
    for box in (spans, np.array(spans), Box.spanning(spans), [(1, -2), (None, None), (-3, 99)]):
        np.testing.assert_array_equal(volume.read(box), VOXELS[1:4, :, 21:], strict=True)
    for box in ([], spans[:2], [1, 2, 3], [(0, 1.5)] * 3):
        with pytest.raises(BigcountError, match="three pairs"):
            volume.read(box)


def test_indexing_is_numpys(volume):
    s = np.s_
    boxes = [2, -1, (1, 2, 3), (), s[:], s[1:4, -5:, :99], s[:, 3], s[4:2], s[9:, 0]]
    for index in [*boxes, s[..., 0], s[::2, ::-3], s[None, 1], [3, 0], np.int64(2), np.arange(6) > 3]:
        np.testing.assert_array_equal(volume[index], VOXELS[index], strict=True, err_msg=str(index))
    with pytest.raises(BigcountError, match="integers and slices"):
        volume[3, :, [1, 2]]
    for index in (6, (0, -21), (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            volume[index]


def test_a_corner_of_a_petabyte_is_read_at_once(tmp_path):
    zarr.create_array(tmp_path, shape=(10**5,) * 3, chunks=(16,) * 3, dtype="u1", fill_value=7)
    assert open_volume(tmp_path)[-1, -2:, :2].tolist() == [[7, 7], [7, 7]]
