"""Failures while a job is held at a known block. Its result must still be exact."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.service.harness import (
    ROW_BLOCKS,
    ROWS,
    SUMS,
    Command,
    assert_sums,
    calling,
    is_alive,
    make_cube,
    running,
    step_until,
    until,
    wait_for_blocks,
    wait_until_told_to_stop,
)
from xrfmap import InputError, RunError, ops
from xrfmap.engine.workflow import as_workflow

HELD_AT = 4


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags = ["--device", "cpu", "--workers", 1, "--threads", 3]
    with running(tmp_path_factory.mktemp("recovery"), "serve", *flags) as service:
        yield service


@pytest.fixture
def held(service, gate, tmp_path):
    """Submit a job, and return once it has done the blocks before the gate."""

    def submit(source):
        steps = calling("gated", gate=gate, from_row=HELD_AT)
        job = service.client.submit(source, steps, tmp_path / "out.zarr", block=ROW_BLOCKS)
        wait_for_blocks(job, HELD_AT)
        until(lambda: max(rows_computed(gate)) >= HELD_AT)
        return job

    return submit


@pytest.fixture
def big_cube():
    """Too large to travel inside its request."""
    return make_cube((ROWS, 30, 256))


def rows_computed(gate):
    return [int(row) for row in gate.with_suffix(".rows").read_text().split()]


def assert_finished_without_redoing(job, cube, gate):
    gate.touch()
    assert_sums(job.result(timeout=120), cube)
    assert sorted(row for row in rows_computed(gate) if row < HELD_AT) == [*range(HELD_AT)]


def worker_of(service):
    with service.dask_client() as client:
        (pid,) = client.run(os.getpid).values()
    return psutil.Process(pid)


def test_a_killed_submitter(service, scan, cube, gate, tmp_path):
    steps = as_workflow(calling("gated", gate=gate, from_row=HELD_AT)).describe()["steps"]
    (workflow := tmp_path / "held.yaml").write_text(yaml.safe_dump({"steps": steps}))
    arguments = [workflow, scan.name, "-o", "out.zarr", "--block", "1x1000", "--wait"]
    submitter = Command(tmp_path / "log", "submit", *arguments, "--scheduler", service.address)
    job = service.client.job(until(submitter.log.read_text).split()[0])
    wait_for_blocks(job, HELD_AT)
    submitter.process.kill()
    submitter.process.wait()
    workflow.unlink()
    assert_finished_without_redoing(job, cube, gate)


def test_a_killed_worker_and_the_pixels_that_it_held(service, held, big_cube, gate):
    job = held(big_cube)
    worker_of(service).kill()
    assert_finished_without_redoing(job, big_cube, gate)


def test_a_restart_by_a_dask_client(service, held, scan, cube, gate):
    job, before = held(scan), worker_of(service)
    with service.dask_client() as client:
        client.restart(timeout=90)
    assert not is_alive(before)
    assert_finished_without_redoing(job, cube, gate)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_a_full_disk_and_then_resume(service, held, scan, cube, gate, tmp_path):
    job = held(scan)
    # With this limit every write to a file fails, in the store and the state directory alike.
    processes = [service.command.process, worker_of(service)]
    limits = processes[0].rlimit(psutil.RLIMIT_FSIZE)
    until(lambda: len(rows_computed(gate)) == HELD_AT + 3)
    try:
        for process in processes:
            process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        gate.touch()
        with pytest.raises(RunError, match=r"cannot write the block at y \d+:"):
            job.wait()
        with pytest.raises(InputError, match="the service cannot keep the job"):
            service.client.submit(scan, SUMS, tmp_path / "other.zarr")
        assert service.recorded(job)["state"] == "running"
    finally:
        for process in processes:
            process.rlimit(psutil.RLIMIT_FSIZE, limits)
    until(lambda: service.recorded(job)["state"] == "failed")
    job.resume()
    assert_finished_without_redoing(job, cube, gate)


def test_a_block_that_kills_its_worker_fails_only_its_job(service, scan, cube, gate, tmp_path):
    steps = calling("stepped", gate=gate)
    bystander = service.client.submit(scan, steps, tmp_path / "good", block=(1, 1))
    step_until(lambda: bystander.status()["done_blocks"], gate, held=3)
    worker = worker_of(service)
    culprit = service.client.submit(
        scan, calling("deadly", row=1), tmp_path / "bad", block=ROW_BLOCKS
    )
    step_until(lambda: not is_alive(worker), gate, held=3)
    assert bystander.status()["state"] == "running"
    step_until(lambda: culprit.status()["ended"], gate)
    with pytest.raises(RunError, match=r"the block at y 1:2, .* killed every worker"):
        culprit.wait()
    gate.touch()
    assert_sums(bystander.result(), cube)


def test_a_killed_service_resumes_by_itself(service, held, big_cube, scan, gate, tmp_path):
    job = held(big_cube)
    in_memory = {"top": ops.Apply(lambda values: values.max(axis=-1), dtype="f4", components=0)}
    unrecordable = service.client.submit(scan, in_memory, tmp_path / "lambda")
    cancelled = service.client.submit(scan, SUMS, tmp_path / "cancelled")
    family = service.command.family()
    with ThreadPoolExecutor() as pool:
        pool.submit(cancelled.cancel)
        until(
            lambda: (
                service.recorded(cancelled)["cancelling"] or service.recorded(cancelled)["ended"]
            )
        )
        service.command.process.kill()
        until(lambda: not any(map(is_alive, family)))
        waiter = pool.submit(job.wait)
        (service.state / "jobs" / "0123456789ab.json").write_text('{"format": 1, "id": "01')
        service.start()
        assert_finished_without_redoing(job, big_cube, gate)
        assert waiter.result()["state"] == "done"
    assert cancelled.status()["state"] == "cancelled"
    with pytest.raises(RunError, match=r"holds Python objects \(<lambda>\).*Submit the job again"):
        unrecordable.wait()
    with pytest.raises(RunError, match="is damaged"):
        service.client.job("0123456789ab").wait()


def test_sigterm_leaves_a_running_job_for_the_next_start(service, held, scan, gate, tmp_path):
    job, family = held(scan), service.command.family()
    service.command.process.terminate()
    wait_until_told_to_stop(tmp_path / "out.zarr")
    gate.touch()
    until(lambda: service.command.process.poll() is not None)
    assert service.command.process.returncode == 0
    until(lambda: not any(map(is_alive, family)))
    assert (service.recorded(job)["state"], service.recorded(job)["error"]) == ("running", None)
