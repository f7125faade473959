import distributed
import distributed.system
import pytest

from xrfmap.engine.capacity import cluster_capacity

LOOPBACK = {"processes": False, "dashboard_address": "127.0.0.1:0", "set_as_default": False}


@pytest.mark.parametrize("limit", [0, 2**29])
def test_the_workers_of_a_machine_share_its_memory_unless_each_has_a_limit(limit):
    keys = {"n_workers": 3, "threads_per_worker": 2, "memory_limit": limit}
    with distributed.Client(host="127.0.0.1", protocol="tcp", **keys, **LOOPBACK) as client:
        capacity = cluster_capacity(client, "cpu")
    whole = 3 * limit or distributed.system.MEMORY_LIMIT
    assert capacity.threads * capacity.thread_bytes == pytest.approx(whole, abs=6)
