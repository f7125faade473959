"""How one job's blocks reach the workers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import distributed
import numpy as np
import pytest

from tests.engine.clusters import Gate, cluster, held_by, run_on, tasks_on, wait_in
from xrfmap import ops

IMAGE = np.arange(200.0).reshape(100, 2)


@pytest.fixture
def image(tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    return tmp_path / "image.npy"


def test_every_thread_gets_a_block_and_the_rest_are_kept_from_the_scheduler(image, tmp_path):
    with cluster(workers=3, threads=2) as client, ThreadPoolExecutor() as pool:
        with Gate() as gate:
            steps = {"same": held_by(gate)}
            job = pool.submit(run_on, client, image, steps, tmp_path / "out.zarr", block=(1, 2))
            wait_in(job, lambda: gate.inside == 6)
            assert list(Counter(gate.calls).values()) == [2, 2, 2]
            assert 6 < len(tasks_on(client)) < len(IMAGE) / 2
        np.testing.assert_array_equal(job.result()["same"], IMAGE)
    assert len(gate.calls) == len(IMAGE)


def test_the_first_blocks_reach_the_scheduler_together(image, tmp_path):
    """The scheduler spends more on a graph than on a task."""

    class Watcher(distributed.SchedulerPlugin):
        largest = 0

        def update_graph(self, scheduler, *, tasks, **_):
            self.largest = max(self.largest, len(tasks))

    steps = {"negative": ops.Apply(np.negative)}
    with cluster(threads=8) as client:
        client.cluster.scheduler.add_plugin(watcher := Watcher())
        run_on(client, image, steps, tmp_path / "out.zarr", block=(5, 2))
    assert watcher.largest >= 8


def test_a_worker_that_joins_during_a_job_gets_blocks(image, tmp_path):
    with cluster() as client, ThreadPoolExecutor() as pool:
        with Gate() as gate:
            steps = {"same": held_by(gate)}
            job = pool.submit(run_on, client, image, steps, tmp_path / "out.zarr", block=(10, 2))
            wait_in(job, lambda: gate.inside)
            before = tasks_on(client)
            client.cluster.scale(2)
            wait_in(job, lambda: len(set(gate.calls)) == 2 and tasks_on(client) - before)
        np.testing.assert_array_equal(job.result()["same"], IMAGE)
