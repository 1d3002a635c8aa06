import ipaddress
import threading

import numpy as np
import psutil
import pytest
import torch

from bigcount import BigcountError
from bigcount.blockwise.cluster import Cluster, local_client
from bigcount.geometry import Box
from bigcount.io.sources import open_volume

IMAGE = np.arange(10 * 12 * 14).reshape(10, 12, 14)


def test_each_piece_reads_its_own_voxels_and_few_are_under_way():
    begun = []

    def pieces():
        for box in Box.of(IMAGE.shape).split((4, 4, 4)):
            begun.append(box)
            yield box, [box]

    with Cluster("cpu", 2).start() as runner:
        for done, (box, voxels) in enumerate(runner.map(open_volume(IMAGE), lambda b, read: read(b), pieces())):
            np.testing.assert_array_equal(voxels, IMAGE[box.slices])
            assert len(begun) - done <= 4
    assert done + 1 == len(begun) == 36


def test_a_failed_piece_ends_the_run():
    with Cluster("cpu", 1).start() as runner, pytest.raises(ZeroDivisionError):
        list(runner.map(open_volume(IMAGE), lambda n, _: 1 / n, [(n, [Box.of((1, 1, 1))]) for n in (1, 0, 2)]))


@pytest.mark.parametrize("kind", [BigcountError, OSError])
def test_an_error_keeps_its_kind_though_its_cause_cannot_be_pickled(kind):
    def fail(*_):
        raise kind("Cannot read it.") from ValueError(threading.Lock())

    with Cluster("cpu", 1).start() as runner, pytest.raises(kind, match="Cannot read it"):
        list(runner.map(open_volume(IMAGE), fail, [(0, [Box.of((1, 1, 1))])]))


def test_running_out_of_memory_names_the_remedy():
    with Cluster("cpu", 1).start() as runner, pytest.raises(BigcountError, match="smaller block="):
        list(runner.map(open_volume(IMAGE), lambda n, _: np.empty(n), [(2**58, [Box.of((1, 1, 1))])]))


def test_a_local_cluster_listens_on_loopback_only(device):
    with local_client(device, None):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)


def test_the_callers_torch_threads_are_restored():
    before = torch.get_num_threads()
    with Cluster("cpu", 1).start():
        torch.set_num_threads(before + 1)
    assert torch.get_num_threads() == before


@pytest.mark.gpu
def test_cuda_starts_one_worker_for_each_gpu():
    with local_client("cuda", None) as client:
        assert len(client.nthreads()) == torch.cuda.device_count()
