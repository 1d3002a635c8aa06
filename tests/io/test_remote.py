import functools
import http.server
import pickle
import socket
import sys
import threading

import cloudpickle
import fsspec
import numpy as np
import pytest
import s3fs
import zarr
from s3 import s3, s3_endpoint  # noqa: F401

from bigcount import BigcountError
from bigcount.io.remote import without_credentials
from bigcount.io.sources import open_volume, open_volumes

# ruff: noqa: F811
VOXELS = np.random.default_rng(0).integers(1, 60_000, (2, 4, 16, 16), np.uint16)
WHOLE = (slice(None),) * 3
LAYOUTS = {"2": {"zarr_format": 2}, "3": {}, "sharded": {"shards": (1, 4, 16, 16)}}


def write(folder, **layout):
    array = zarr.create_array(
        folder / "a.zarr", data=VOXELS, chunks=(1, 2, 16, 8), attributes={"axes": list("tzyx")}, **layout
    )
    return array.store.root


def point_at(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_store_on_s3_is_read_and_stamped(s3, tmp_path, layout):
    url = s3.upload(write(tmp_path, **LAYOUTS[layout]))
    first, second = open_volumes(url)
    sent = cloudpickle.dumps(second.voxels)
    assert len(sent) < 2000
    assert b"dummy" not in sent
    np.testing.assert_array_equal(pickle.loads(sent)[WHOLE], VOXELS[1])
    assert (second.source, second.path, second.is_blank()) == (url, None, False)

    stamps = first.stamp(), second.stamp()
    key = "1.0.0.0" if layout == "2" else "c/1/0/0/0"
    s3.files.pipe(f"{url}/{key}", b"damaged")
    s3.files.pipe(f"{url}/.DS_Store", b"stray")
    assert first.stamp() == stamps[0] is not None
    assert second.stamp() != stamps[1]
    with pytest.raises(BigcountError, match=f"(chunk|shard) {url.rpartition('/')[2]}/{key}, which holds"):
        second.voxels[WHOLE]


def test_an_open_store_keeps_its_credentials_to_itself(s3, tmp_path):
    url = s3.upload(write(tmp_path))
    store = zarr.storage.FsspecStore.from_url(url, {"key": "dummy-key-id", "secret": "dummy-secret"}, read_only=True)
    for given in (store, zarr.storage.WrapperStore(store)):
        volume = open_volumes(zarr.open_array(given, mode="r"))[0]
        sent = cloudpickle.dumps(volume)
        assert b"dummy" not in sent
        np.testing.assert_array_equal(pickle.loads(sent).voxels[WHOLE], VOXELS[0])
    zarr.core.sync.sync(store.fs._s3creator.__aexit__(None, None, None))


def test_what_is_not_there_is_refused_and_never_read_as_zeros(s3, tmp_path, monkeypatch):
    url = s3.upload(write(tmp_path))
    volume = open_volumes(url)[0]
    for missing in (f"{s3.url}/b.zarr", "s3://no-such-bucket/a.zarr"):
        with pytest.raises(BigcountError, match="check the bucket and the path"):
            open_volume(missing)
    s3.files.rm(s3.url, recursive=True)
    with pytest.raises(BigcountError, match="A worker cannot see"):
        volume.voxels[WHOLE]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        with pytest.raises(BigcountError, match=r"Cannot reach .*AWS_ENDPOINT_URL"):
            open_volume(url)
        with pytest.raises(BigcountError, match="A worker cannot see"):
            volume.voxels[WHOLE]


def test_refused_credentials_are_said_and_not_quoted(s3, tmp_path, monkeypatch):
    url = s3.upload(write(tmp_path))
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    with pytest.raises(BigcountError, match="credentials are missing or were refused") as refusal:
        open_volume(url)
    assert "dummy" not in str(refusal.value)


def test_a_store_on_a_web_server_is_read_but_has_no_stamp(tmp_path):
    write(tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            volume = open_volumes(f"http://127.0.0.1:{server.server_port}/a.zarr")[1]
            np.testing.assert_array_equal(volume.voxels[WHOLE], VOXELS[1])
            assert (volume.stamp(), volume.is_blank()) == (None, False)
        finally:
            server.shutdown()


@pytest.mark.parametrize("form", ["s3://me:sec/ret@{}", "https://secret@{}", "https://{}?token=secret"])
def test_credentials_in_a_url_are_refused_and_not_quoted(s3, s3_endpoint, form):
    place = f"{s3_endpoint.removeprefix('http://')}/a.zarr"
    assert without_credentials(form.format(place)).endswith(f"://{place}")
    with pytest.raises(BigcountError, match="holds credentials") as refusal:
        open_volume(form.format(place))
    assert "sec" not in str(refusal.value).replace("fsspec", "")


def test_a_missing_driver_answers_with_its_install_command(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert "s3" not in fsspec.registry
    with pytest.raises(BigcountError, match="pip install s3fs"):
        open_volume(f"{s3.url}/a.zarr")
