"""The local GPU cluster lets in only the process that started it."""

import contextlib
from urllib.parse import urlsplit

import psutil
import pytest

from tests.ports import dask_answers, get, listening, stranger_trusting
from xrfmap.engine.capacity import Capacity
from xrfmap.engine.cluster import _gpu_cluster, connect, dashboard_link
from xrfmap.kernels.device import CPU, GPU

# Takes the place of dask-cuda where there is no GPU, with the same nannies and worker processes.
DASK_CUDA = """
import functools, distributed

def LocalCUDACluster(CUDA_VISIBLE_DEVICES, worker_class, **options):
    nanny = functools.partial(distributed.Nanny, worker_class=worker_class)
    return distributed.LocalCluster(n_workers=1, processes=True, worker_class=nanny, **options)
"""


@contextlib.contextmanager
def started(dashboard_port):
    """Yield a client of a new cluster, and the cluster's processes."""
    before = set(psutil.Process().children(recursive=True))
    cluster = _gpu_cluster(Capacity(GPU, 1, 1, 2**30), dashboard_port)
    with cluster as found, connect(*found) as client:
        client.wait_for_workers(1)
        yield client, set(psutil.Process().children(recursive=True)) - before


@pytest.mark.parametrize("dashboard_port", [0, None])
def test_every_port_refuses_a_client_without_the_credentials(
    device, dashboard_port, tmp_path, monkeypatch
):
    if device is CPU:
        (tmp_path / "dask_cuda.py").write_text(DASK_CUDA)
        monkeypatch.syspath_prepend(tmp_path)
    with started(dashboard_port) as (client, processes):
        assert client.submit(sum, [1, 2]).result() == 3
        places, link, own = listening(*processes), dashboard_link(client), client.security
        secrets = [own.tls_client_key.splitlines()[1]]
        if dashboard_port is None:
            assert link is None
        else:
            places.remove(("127.0.0.1", urlsplit(link).port))
            page, token = link.split("?token=")
            assert (get(page)[0], get(link)[0]) == (403, 200)
            secrets.append(token)
        assert [place.ip for place in places] == ["127.0.0.1"] * 3  # scheduler, nanny and worker
        for place in places:
            answers = [dask_answers(place, one) for one in (None, stranger_trusting(own), own)]
            assert answers == [False, False, True]
        shown = str([(process.cmdline(), process.environ()) for process in processes])
        assert not any(secret in shown for secret in secrets)
