"""Jobs that run side by side on one cluster. tests/service has those that lose workers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.clusters import Gate, cluster, held_by, run_on, tasks_on, wait_in
from tests.service.harness import until
from xrfmap import RunError, ops

IMAGE = np.arange(120.0).reshape(60, 2)


@pytest.fixture
def image(tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    return tmp_path / "image.npy"


def test_a_new_job_waits_for_a_few_blocks_and_not_for_a_whole_job(image, tmp_path):
    with cluster(threads=2) as client, ThreadPoolExecutor() as pool:
        with Gate() as gate:

            def blocks_before(values):
                return np.full(values.shape, len(gate.calls))

            long = {"same": held_by(gate)}
            short = {"before": ops.Apply(blocks_before, dtype="int64", components="same")}
            first = pool.submit(run_on, client, image, long, tmp_path / "a.zarr", block=(1, 2))
            wait_in(first, lambda: gate.inside == 2)
            of_the_first = tasks_on(client)
            second = pool.submit(run_on, client, image, short, tmp_path / "b.zarr")
            wait_in(first, lambda: tasks_on(client) - of_the_first)
        assert second.result()["before"].max() < len(IMAGE) / 2
        np.testing.assert_array_equal(first.result()["same"], IMAGE)


def test_jobs_that_fail_leave_all_threads_to_the_next(image, tmp_path):
    failing = {"never": ops.Apply(lambda _: 1 / 0, dtype="float64", components="same")}
    with cluster(threads=2) as client, ThreadPoolExecutor() as pool:

        def tasks_of_a_job(name):
            with Gate() as gate:
                steps = {"same": held_by(gate)}
                job = pool.submit(run_on, client, image, steps, tmp_path / name, block=(6, 2))
                wait_in(job, lambda: gate.inside == 2)
                count = len(tasks_on(client))
            np.testing.assert_array_equal(job.result()["same"], IMAGE)
            return count

        alone = tasks_of_a_job("before.zarr")
        for name in ("a.zarr", "b.zarr"):
            with pytest.raises(RunError, match="ZeroDivisionError"):
                run_on(client, image, failing, tmp_path / name, block=(1, 2))
        until(lambda: not tasks_on(client))
        assert tasks_of_a_job("after.zarr") == alone
