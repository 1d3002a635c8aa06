"""Arrays of other libraries, and opened volumes, as the input of a count."""

import functools

import dask.array as da
import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from phantoms import assert_found, balls, scattered

import bigcount
from bigcount import BigcountError, open_volume
from bigcount.blockwise.cluster import local_client

SHAPE = (16, 32, 64)
CENTRES = scattered(SHAPE, jitter=1)
IMAGE = balls(SHAPE, CENTRES)
OBJECTS = {"method": "objects", "threshold": 700}


class Minimal:
    """All that an array needs. It notes the size of each read, and cannot be sent to a worker."""

    def __init__(self, voxels):
        self.shape, self.dtype, self._voxels, self.reads = voxels.shape, voxels.dtype, voxels, []

    def __getitem__(self, index):
        self.reads.append(self._voxels[index].size)
        return self._voxels[index]

    def __reduce__(self):
        raise TypeError("It stays in its process.")


@pytest.fixture(scope="module")
def client():
    with local_client("cpu", 1) as client:
        yield client


@pytest.fixture(scope="module")
def count(client):
    return functools.partial(bigcount.count, client=client, device="cpu")


@pytest.fixture(scope="module")
def expected(count):
    assert_found(result := count(IMAGE, **OBJECTS), CENTRES)
    return result.nuclei


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        yield file


def labelled(voxels=IMAGE, dims="zyx", unit=None, **steps):
    """Return an xarray whose coordinates have these steps."""
    attributes = {"units": unit} if unit else {}
    sizes = dict(zip(dims, voxels.shape, strict=True))
    coordinates = {axis: (axis, 10 + step * np.arange(sizes[axis]), attributes) for axis, step in steps.items()}
    return xr.DataArray(voxels, dims=list(dims), coords=coordinates)


ARRAYS = {
    "volume": lambda _: open_volume(IMAGE),
    "minimal": lambda _: Minimal(IMAGE),
    "h5py": lambda file: file.create_dataset("a", data=IMAGE.astype(">u2"), chunks=(1, 32, 64), compression="gzip"),
    "torch": lambda _: torch.from_numpy(IMAGE.astype(np.float32)),
    "xarray": lambda _: labelled(),
    "xarray, transposed": lambda _: labelled().transpose("x", "z", "y"),
    "xarray on dask, transposed": lambda _: labelled().chunk(20).transpose("y", "x", "z"),
    "xarray without names": lambda _: xr.DataArray(IMAGE),
    "xarray's variable": lambda _: xr.Variable(("X", "Y", "Z"), IMAGE.T),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_gives_numpys_table(count, expected, file, kind):
    assert count(ARRAYS[kind](file), **OBJECTS).nuclei.equals(expected)


@pytest.mark.parametrize("options", [OBJECTS, {"diameter": 10}], ids=["objects", "gan"])
def test_an_array_is_never_read_whole(count, options):
    array = Minimal(np.pad(IMAGE, [(0, 0), (0, 0), (0, 4032)], constant_values=200))  # longer than a sample
    volume = open_volume(array)
    assert array.reads == [1]
    assert_found(count(volume, block=(16, 32, 512), **options), CENTRES)
    assert max(array.reads) < np.prod(array.shape) / 2


def test_an_xarray_on_dask_is_opened_without_computing():
    def fail(block):
        raise AssertionError

    assert open_volume(labelled(da.from_array(IMAGE).map_blocks(fail, meta=IMAGE), z=2.0)).shape == SHAPE


def test_an_opened_box_is_counted_with_its_place_its_spacing_and_all_channels(count):
    channels = np.stack([IMAGE // 2, IMAGE])
    choice = {"channel": 1, "axes": "czyx", "box": [(0, 16), (16, 32), (16, 64)], "spacing": (2, 1, 1)}
    opened = count(open_volume(Minimal(channels), **choice), labels=True, **OBJECTS)
    direct = count(channels, labels=True, **choice, **OBJECTS)
    assert_found(opened, CENTRES[(CENTRES[:, 1:] > 16).all(axis=1)])
    assert opened.nuclei.equals(direct.nuclei)
    assert opened.summary == direct.summary
    np.testing.assert_array_equal(opened.labels[:], direct.labels[:])


def test_an_opened_volume_cannot_be_cut_again(count):
    with pytest.raises(BigcountError, match="opened already, so box= cannot apply"):
        count(open_volume(IMAGE), box=[(0, 8)] * 3, **OBJECTS)


def test_an_opened_volume_is_converted_with_its_spacing_and_channel(client, tmp_path):
    volume = open_volume(labelled(IMAGE[None], "czyx").assign_coords(c=["DAPI"]), spacing=(2, 1, 1))
    copy = open_volume(bigcount.convert(volume, tmp_path / "out", client=client).path)
    assert (copy.spacing_um, copy.channel) == ((2, 1, 1), "DAPI")
    np.testing.assert_array_equal(copy.read(), IMAGE)


def test_an_h5py_dataset_gives_its_files_spacing_and_is_refused_once_that_is_closed(file):
    file.create_dataset("a", data=IMAGE).attrs["element_size_um"] = (2, 0.5, 0.5)
    volume = open_volume(file["a"])
    assert volume.spacing_um == (2, 0.5, 0.5)
    file.close()
    with pytest.raises(BigcountError, match="Cannot read The array"):
        volume.read()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.zeros(SHAPE, requires_grad=True), "Cannot read the Tensor .*detach"),
        (torch.zeros(SHAPE[1:]), "not a 3D volume"),
        (labelled().to_dataset(name="a"), "Cannot count a Dataset"),
        (labelled(dims="cyx"), "labelled as 16 channels"),
        (labelled(dims=("angle", "y", "x")), "no axis is known to be depth"),
        (Minimal(IMAGE.astype(complex)), "complex128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_array_is_refused(source, message):
    with pytest.raises(BigcountError, match=message):
        open_volume(source)


@pytest.mark.parametrize("chunks", [None, 9])
def test_xarrays_channels_and_time_points_are_chosen_by_name(chunks):
    voxels = np.random.default_rng(0).integers(0, 99, (3, 5, 6, 2, 4))
    array = labelled(voxels, ("time", "Y", "X", "channel", "Z")).assign_coords(channel=["GFP", "DAPI"])
    array = array.chunk(chunks) if chunks else array
    for channel, index in ((None, 1), ("GFP", 0), (0, 0)):
        volume = open_volume(array, channel, timepoint=2)
        np.testing.assert_array_equal(volume.read(), voxels[2, :, :, index].transpose(2, 0, 1))
    assert (volume.channel, volume.timepoint) == ("GFP", 2)
    with pytest.raises(BigcountError, match="has 3 time points"):
        open_volume(array)


@pytest.mark.parametrize(
    ("array", "spacing"),
    [
        (labelled(z=2.0, y=0.325, x=0.1), (2, 0.325, 0.1)),
        (labelled(z=2.0, y=0.325, x=0.1).transpose("x", "z", "y").chunk(), (2, 0.325, 0.1)),
        (labelled(z=-2.0, y=1.0, x=1.0), (2, 1, 1)),
        (labelled(unit="nm", z=2000, y=500, x=250), (2, 0.5, 0.25)),
        (labelled(unit="micrometers", z=1, y=1, x=1), (1, 1, 1)),
        (labelled(unit="m", z=2e-3, y=1e-3, x=1e-3), (2000, 1000, 1000)),
        (labelled(z=1, y=1, x=1), None),
        (labelled(unit="pixel", z=1.0, y=1.0, x=1.0), None),
        (labelled().assign_coords(z=list("abcdefghijklmnop")), None),
    ],
    ids=lambda value: "" if isinstance(value, xr.DataArray) else str(value),
)
def test_xarrays_coordinates_give_the_spacing(array, spacing):
    volume = open_volume(array)
    assert (volume.spacing_um, volume.spacing_is_partial) == (spacing, False)


DOUBTFUL = {
    "uneven": labelled(y=0.5, x=0.5).assign_coords(z=np.arange(16) ** 1.2),
    "uneven around 1": labelled(unit="um", y=0.5, x=0.5).assign_coords(z=[0, 0.5, *range(2, 16)]),
    "one axis is missing": labelled(y=0.5, x=0.5),
    "an unknown unit": labelled(unit="furlong", z=2, y=1, x=1),
    "too small for µm": labelled(z=2e-6, y=1e-6, x=1e-6),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_doubtful_coordinates_need_a_spacing(count, kind):
    with pytest.raises(BigcountError, match=r"only part of its voxel size.* spacing="):
        count(DOUBTFUL[kind], **OBJECTS)
    assert open_volume(DOUBTFUL[kind], spacing=2).spacing_um == (2, 2, 2)
