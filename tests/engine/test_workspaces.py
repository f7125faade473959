"""The buffers that pieces are read into, with many threads at once.

A step that is marked `on_host` shares a few buffers among all threads, as the routes to a GPU do.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

from tests.engine.clusters import Gate, cluster, run_on, wait_in
from tests.reading import counts, write
from xrfmap.ops.base import Op, Stage

CUBE = counts(40, 4, 16)
THREADS = 16


class HeldSum(Op):
    """Waits at the gate, and only then looks at its piece."""

    op = "held_sum"
    gate: Any
    on_host: bool

    def bind(self, upstream):
        return _HeldSumStage(self, upstream.field)


class _HeldSumStage(Stage):
    def __init__(self, op, field):
        self.gate, self.on_host = op.gate, op.on_host
        self.outputs = {"data": field.image(np.float64)}

    def compute(self, piece):
        return {"data": self.gate(piece.data).sum(axis=2, dtype=np.float64)}


def started(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executing_count).values())


def most_pieces_at_once(folder, on_host, jobs):
    scan = write(folder / "scan.h5", {"counts": {"data": CUBE, "compression": "gzip"}})
    with cluster(threads=THREADS) as client, ThreadPoolExecutor() as pool:
        with Gate() as gate:
            steps = {"counts": HeldSum(gate=gate, on_host=on_host)}
            running = [
                pool.submit(run_on, client, scan, steps, folder / f"{job}.zarr", block=(1, 4))
                for job in range(jobs)
            ]
            wait_in(running[0], lambda: gate.inside >= (2 if on_host else THREADS))
            wait_in(running[0], lambda: started(client) == THREADS)
        for job in running:
            np.testing.assert_array_equal(job.result()["counts"], CUBE.sum(axis=2))
    return gate.most_inside


def test_threads_do_not_read_over_each_others_pieces(tmp_path):
    assert most_pieces_at_once(tmp_path, on_host=False, jobs=1) == THREADS


@pytest.mark.parametrize("jobs", [1, 3])
def test_threads_that_share_buffers_hold_few_pieces_however_many_jobs_run(tmp_path, jobs):
    assert 1 < most_pieces_at_once(tmp_path, on_host=True, jobs=jobs) <= THREADS / 2
