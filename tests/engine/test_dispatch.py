import time
from collections import Counter

import distributed
import numpy as np

import xrfmap
from xrfmap import ops
from xrfmap.engine.cluster import _WorkerOnLoopback, local_cluster_options

WORKERS, THREADS, BLOCKS = 4, 4, 160


class Watcher(distributed.SchedulerPlugin):
    """Notes the worker that each graph asks for, block by block, and who ran how many."""

    def __init__(self):
        self.graphs, self.ran = [], Counter()

    def update_graph(self, scheduler, *, annotations, **_):
        if workers := list(annotations["workers"].values()):
            self.graphs.append(workers)

    def transition(self, key, start, finish, *_, worker=None, **__):
        if (start, finish) == ("processing", "memory") and not key[0].startswith("prepare"):
            self.ran[worker] += 1


def test_blocks_go_to_all_workers_in_few_graphs(tmp_path, monkeypatch):
    # So that a loaded machine does not cut the wait for a batch short.
    monkeypatch.setattr("xrfmap.engine.dispatch._POLL_SECONDS", 30)
    image = np.arange(2.0 * BLOCKS).reshape(BLOCKS, 2)
    np.save(tmp_path / "image.npy", image)
    slow = ops.Apply(lambda v: time.sleep(0.02) or v + 1, dtype="float64", components="same")
    sizes = {"n_workers": WORKERS, "threads_per_worker": THREADS, "processes": False}
    with (
        distributed.LocalCluster(
            worker_class=_WorkerOnLoopback, **sizes, **local_cluster_options()
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        cluster.scheduler.add_plugin(watcher := Watcher())
        keys = {"client": client, "device": "cpu", "block": (1, 2), "progress": False}
        result = xrfmap.run(tmp_path / "image.npy", {"more": slow}, tmp_path / "out.zarr", **keys)
    np.testing.assert_array_equal(result["more"], image + 1)
    first, *refills = watcher.graphs
    assert sorted(Counter(first).values()) == [2 * THREADS] * WORKERS
    assert all(len(refill) >= len(first) / 4 for refill in refills[:-1])
    assert watcher.ran.total() == BLOCKS
    assert len(watcher.ran) == WORKERS
    assert min(watcher.ran.values()) >= BLOCKS / WORKERS / 2
