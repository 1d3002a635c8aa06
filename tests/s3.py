"""A real S3 server on loopback. Import both fixtures, ``s3`` and ``s3_endpoint``, into a test module."""

import logging
import uuid
from dataclasses import dataclass
from typing import Any

import pytest


@dataclass(frozen=True)
class Bucket:
    url: str  #: s3://name
    environment: dict[str, str]  #: what another process needs to reach it
    files: Any  #: an s3fs file system

    def upload(self, folder):
        """Copy a local folder into the bucket, and return its URL."""
        self.files.put(str(folder), f"{self.url}/{folder.name}", recursive=True)
        return f"{self.url}/{folder.name}"


@pytest.fixture(scope="module")
def s3_endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """An empty bucket, with this process and its children set up to reach that server and no other."""
    s3fs = pytest.importorskip("s3fs")
    environment = {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    s3fs.S3FileSystem.clear_instance_cache()  # an instance keeps the environment that it was made in
    bucket = Bucket(f"s3://bucket-{uuid.uuid4().hex}", environment, s3fs.S3FileSystem(use_listings_cache=False))
    bucket.files.mkdir(bucket.url)
    yield bucket
    s3fs.S3FileSystem.clear_instance_cache()
