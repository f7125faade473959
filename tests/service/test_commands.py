import json
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import xrfmap
import xrfmap.client
from tests.cli import test_edits_during_a_batch as edits
from tests.conftest import has_gpu
from tests.service.harness import (
    ROW_BLOCKS,
    SUMS_YAML,
    assert_sums,
    calling,
    make_cube,
    running,
    wait_for_blocks,
    wait_until_told_to_stop,
)
from xrfmap.kernels.device import GPU
from xrfmap.service.protocol import Unreachable


@pytest.fixture
def command(service, cli, monkeypatch):
    monkeypatch.setenv("XRFMAP_SCHEDULER", service.address)
    return cli


def test_submit_status_wait_and_jobs(command, workflow, scan, cube, tmp_path):
    output = tmp_path / "out\x1b[31m.zarr"
    code, out, _ = command("submit", workflow, scan, "-o", output, "--block", "4x5")
    (job,) = out.splitlines()
    assert (code, command("wait", job)[0]) == (0, 0)
    assert_sums(xrfmap.open(output), cube)
    assert json.loads(command("status", job, "--json")[1])["state"] == "done"
    assert json.loads(command("jobs", "--json")[1])[-1]["id"] == job
    status, listing = command("status", job)[1], command("jobs")[1]
    assert "100%, 6 of 6 blocks" in status
    assert listing.splitlines()[-1].split()[:3] == [job, "done", "100%"]
    assert "\x1b" not in status + listing


def test_exit_statuses(command, service, workflow, scan, tmp_path):
    code, out, err = command("submit", workflow, tmp_path / "missing.h5", "-o", tmp_path / "a")
    assert (code, out, "missing.h5" in err) == (2, "", True)
    for name in ("status", "wait", "cancel", "resume"):
        code, _, err = command(name, "nonesuch")
        assert (code, "there is no job 'nonesuch'" in err) == (2, True)
    job = service.client.submit(scan, calling("failing", row=3), tmp_path / "b", block=ROW_BLOCKS)
    code, _, err = command("wait", job.id)
    assert (code, "the block at y 3:4" in err) == (1, True)
    assert "bad</b> pixels" in command("status", job.id)[1]


def test_cancel_and_resume(command, service, scan, cube, gate, tmp_path):
    output, steps = tmp_path / "out.zarr", calling("gated", gate=gate, from_row=1)
    job = service.client.submit(scan, steps, output, block=ROW_BLOCKS)
    wait_for_blocks(job, 1)
    assert command("wait", job.id, "--timeout", 0)[0] == 1
    with ThreadPoolExecutor() as pool:
        pool.submit(wait_until_told_to_stop, output).add_done_callback(lambda _: gate.touch())
        assert command("cancel", job.id) == (0, "", f"Job {job.id} is cancelled\n")
    assert command("wait", job.id)[0] == 1
    assert command("resume", job.id)[0] == command("wait", job.id)[0] == 0
    assert_sums(job.result(), cube)


def test_a_batch_goes_on_past_a_bad_file(command, workflow, tmp_path):
    cubes = {day: make_cube(seed=seed) for seed, day in enumerate(("monday", "tuesday"))}
    for day, cube in cubes.items():
        (tmp_path / "scans" / day).mkdir(parents=True)
        np.save(tmp_path / "scans" / day / "scan.npy", cube)
    np.save(tmp_path / "scans" / "monday" / "bad.npy", np.zeros((4, 4)))
    batch = ("submit", workflow, tmp_path / "scans", "-o", tmp_path / "out", "--wait")
    code, out, err = command(*batch)
    assert (code, len(out.split()), "2 done, 1 failed" in err) == (1, 2, True)
    for day, cube in cubes.items():
        assert_sums(xrfmap.open(tmp_path / "out" / day / "scan.npy.zarr"), cube)
    assert "2 skipped" in command(*batch)[2]


def test_a_lost_service_is_waited_for_once(command, workflow, tmp_path, monkeypatch):
    def gone(job, timeout=None):
        with monkeypatch.context() as patch:
            patch.setattr(type(job), "status", unreachable)
            yield from watch(job, timeout)

    def unreachable(job):
        raise Unreachable("nothing listens there")

    for name in "ab":
        np.save(tmp_path / f"{name}.npy", make_cube())
    watch = xrfmap.client.Job.watch
    monkeypatch.setattr("xrfmap.client.Job.watch", gone)
    monkeypatch.setattr("xrfmap.client._SECONDS_FOR_A_RESTART", 0)
    code, out, err = command("submit", workflow, tmp_path / "*.npy", "-o", tmp_path / "o", "--wait")
    assert (code, "0 failed, 2 unfinished" in err, err.count("nothing listens")) == (1, True, 1)
    code, _, err = command("wait", *out.split())
    assert (code, err.count("nothing listens")) == (1, 1)


def test_a_folder_s_name_may_begin_with_a_tilde(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = cli("jobs", "--tls-dir", "~old")
    assert (code, f"cannot read {tmp_path / '~old'}" in err) == (2, True)
    code, _, err = cli("scheduler", "--state-dir", "~state", "--input-root", "~raw")
    assert (code, f"root {tmp_path / '~raw'} is not a folder" in err) == (2, True)


@pytest.mark.parametrize("device", [GPU], ids=["gpu"])
def test_serve_runs_a_fit_on_the_gpu(device, cli, run_cpu, tmp_path):
    if not has_gpu():
        pytest.skip("no GPU")
    scan, workflow = tmp_path / "scan.h5", tmp_path / "fit.yaml"
    workflow.write_text(SUMS_YAML + "  elements: {op: fit, model: scan.model.yaml}\n")
    with running(tmp_path, "serve", "--device", device.name, "--workers", 1) as service:
        assert cli("simulate", scan, "--shape", "48x64")[0] == 0
        job = ("submit", workflow, scan, "-o", tmp_path / "out.zarr", "--block", "8x32")
        code, out, err = cli(*job, "--scheduler", service.address, "--wait")
        assert code == 0, err
        status = service.client.job(out.strip()).status()
        print(status)
        assert (status["device"], bool(status["gpu"])) == ("gpu", True)
        assert {address.ip for address in service.command.listening()} == {"127.0.0.1"}
        assert service.command.stop() == 0
    result, expected = xrfmap.open(tmp_path / "out.zarr"), run_cpu(scan, workflow)
    with h5py.File(scan) as file:
        assert_sums(result, file["/entry/data/data"][...])
    elements = expected["elements"].values
    np.testing.assert_allclose(result["elements"], elements, atol=1e-4 * elements.max())


def test_files_edited_while_a_batch_is_submitted_do_not_reach_it(command, monkeypatch, tmp_path):
    def edit_and_submit(*values, **keys):
        edits.write_files(2)
        return submit(*values, **keys)

    monkeypatch.chdir(tmp_path)
    edits.write_a_batch()
    submit = xrfmap.client.Client.submit
    monkeypatch.setattr(xrfmap.client.Client, "submit", edit_and_submit)
    assert command("submit", "workflow.yaml", "raw", "-o", "out", "--wait")[0] == 0
    edits.assert_made_from_the_first_files(tmp_path)
