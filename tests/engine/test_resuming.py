import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import xarray

import xrfmap
from tests.engine.clusters import Gate, held_by, wait_in
from tests.engine.probes import Probe, calls, contents
from tests.service.harness import is_alive, until
from xrfmap import InputError, RunError, ops

CUBE = np.random.default_rng(0).random((12, 10, 16), dtype=np.float32)
COUNTS = {"counts": ops.Reduce("sum", over="channel")}


def probed_steps(folder):
    return COUNTS | {
        "spread": ops.Reduce("std", over="pixels"),
        "probe": Probe(folder=str(folder), from_row=6),
        "clean": ops.Median(3, input="counts"),
    }


@pytest.fixture
def scan(tmp_path):
    np.save(tmp_path / "scan.npy", CUBE)
    return tmp_path / "scan.npy"


def marked_corners(store):
    markers = store.glob("_progress/0/*")
    return {(int(m.name) // 2 * 2, int(m.name) % 2 * 5) for m in markers if m.name.isdigit()}


def test_a_killed_run_ends_as_the_same_store(run, device, scan, tmp_path):
    store = tmp_path / "killed.zarr"
    (tmp_path / "hang").touch()
    program = (
        "import xrfmap; from tests.engine.test_resuming import probed_steps;"
        f"xrfmap.run({str(scan)!r}, probed_steps({str(tmp_path)!r}), {str(store)!r},"
        f" block=(2, 5), device={device.name!r}, workers=1)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as process:
        try:
            until(lambda: (tmp_path / "hanging").exists() or process.poll() is not None)
            assert process.poll() is None
            until(lambda: marked_corners(store))
            until((store / "_progress" / "blocks.json").exists)
            workers = psutil.Process(process.pid).children(recursive=True)
            for overwrite in (False, True):
                with pytest.raises(InputError, match="being written by another job"):
                    run(scan, probed_steps(tmp_path), store, overwrite=overwrite)
        finally:
            process.kill()
    with pytest.raises(InputError, match="unfinished"):
        xrfmap.open(store)
    # Workers that outlive the killed process end with their cluster.
    until(lambda: not any(map(is_alive, workers)))
    (tmp_path / "hang").unlink()
    (store / "counts" / "data" / "0.left.partial").touch()
    done = marked_corners(store)
    calls(tmp_path)
    # The block is remembered, so the second run needs no option to match the first.
    run(scan, probed_steps(tmp_path), store)
    everywhere = {(y, x) for y in range(0, 12, 2) for x in (0, 5)}
    assert calls(tmp_path) == sorted(everywhere - done)
    assert contents(store) == contents(run(scan, probed_steps(tmp_path), block=(2, 5)).path)


def test_a_failed_run_names_its_block_and_keeps_the_others(run, scan, tmp_path):
    store = tmp_path / "failed.zarr"
    (tmp_path / "fail").touch()
    cause = r"step 'probe' failed in the block at y \d+:\d+, x \d+:\d+: ZeroDivisionError: as asked"
    with pytest.raises(RunError, match=cause):
        run(scan, probed_steps(tmp_path), store, block=(2, 5))
    (tmp_path / "fail").unlink()
    run(scan, probed_steps(tmp_path), store)
    assert contents(store) == contents(run(scan, probed_steps(tmp_path), block=(2, 5)).path)


def test_a_resumed_run_completes_the_pyramid(run_cpu, tmp_path):
    wide = np.random.default_rng(1).random((11, 2051, 2), dtype=np.float32)
    store, steps = tmp_path / "failed.zarr", probed_steps(tmp_path)
    (tmp_path / "fail").touch()
    with pytest.raises(RunError, match="as asked"):
        run_cpu(wide, steps, store, block=(3, 1001))
    (tmp_path / "fail").unlink()
    run_cpu(wide, steps, store)
    assert (store / "counts" / "2" / "data").is_dir()
    assert contents(store) == contents(run_cpu(wide, steps, block=(3, 1001)).path)


@pytest.mark.parametrize("finished", [False, True])
def test_a_task_whose_store_was_replaced_writes_nothing(run_cpu, scan, tmp_path, finished):
    store = tmp_path / "out.zarr"
    failing = ops.Apply(lambda _: 1 / 0, dtype="float64", components="same", input="counts")
    with ThreadPoolExecutor() as pool:
        with Gate() as gate:
            steps = COUNTS | {"map": held_by(gate, input="counts")}
            stale = pool.submit(run_cpu, scan, steps, store)
            wait_in(stale, lambda: gate.inside)
            store.rename(tmp_path / "set aside.zarr")
            # This leaves a store that lacks the very chunk which the held task is about to write.
            with pytest.raises(RunError, match="ZeroDivisionError"):
                run_cpu(scan, COUNTS | {"map": failing}, store)
            if finished:
                run_cpu(scan, COUNTS, store, overwrite=True)
            before = contents(store)
        with pytest.raises(RunError, match=r"out\.zarr"):
            stale.result()
    assert contents(store) == before


def test_a_second_job_in_the_same_process_is_refused_and_does_no_harm(run_cpu, scan, tmp_path):
    store = tmp_path / "out.zarr"
    with ThreadPoolExecutor() as pool:
        with Gate() as gate:
            steps = COUNTS | {"map": held_by(gate, input="counts")}
            first = pool.submit(run_cpu, scan, steps, store)
            wait_in(first, lambda: gate.inside)
            with pytest.raises(InputError, match="being written by another job"):
                run_cpu(scan, COUNTS, store, overwrite=True)
        np.testing.assert_allclose(first.result()["map"], CUBE.sum(axis=2), rtol=1e-6)


def test_a_finished_job_is_not_done_again(run_cpu, scan, tmp_path):
    store = run_cpu(scan, probed_steps(tmp_path)).path
    before, _ = contents(store), calls(tmp_path)
    run_cpu(scan, probed_steps(tmp_path), store)
    assert calls(tmp_path) == []
    assert contents(store) == before


def test_another_job_is_refused_until_it_may_overwrite(run_cpu, scan):
    store = run_cpu(scan, COUNTS).path
    before = contents(store)
    peak = {"peak": ops.Reduce("max", over="channel")}
    with pytest.raises(InputError, match="another workflow"):
        run_cpu(scan, peak, store)
    with pytest.raises(InputError, match="another workflow"):
        run_cpu(scan, COUNTS, store, region={"y": [0, 3]})
    np.save(scan, CUBE + 1)
    with pytest.raises(InputError, match="the input has changed"):
        run_cpu(scan, COUNTS, store)
    with pytest.raises(InputError, match="out of range"):
        run_cpu(scan, peak, store, overwrite=True, region={"y": [0, 99]})
    assert contents(store) == before
    result = run_cpu(scan, peak, store, overwrite=True)
    np.testing.assert_array_equal(result["peak"], (CUBE + 1).max(axis=2))
    assert sorted(path.name for path in store.iterdir()) == ["peak", "zarr.json"]


def test_arrays_are_told_apart_by_every_value(run_cpu):
    keep = np.ones(CUBE.shape[:2], bool)
    store = run_cpu(CUBE, COUNTS, mask=keep).path
    assert run_cpu(np.asfortranarray(CUBE), COUNTS, store, mask=keep.copy()).path == store
    changed = CUBE.copy()
    changed[7, 3, 9] += 1
    with pytest.raises(InputError, match="another input"):
        run_cpu(changed, COUNTS, store, mask=keep)
    keep[5, 5] = False
    with pytest.raises(InputError, match="another mask"):
        run_cpu(CUBE, COUNTS, store, mask=keep)


@pytest.mark.parametrize("kind", ["file", "folder", "zarr"])
def test_overwrite_spares_what_is_not_a_result(run_cpu, tmp_path, kind):
    target = tmp_path / "theirs" / "out"
    target.parent.mkdir()
    if kind == "file":
        target.write_text("notes")
    elif kind == "folder":
        target.mkdir()
        (target / "notes.txt").write_text("notes")
    else:
        xarray.Dataset({"a": ("x", [1])}).to_zarr(target, consolidated=False)
    before = contents(target.parent)
    with pytest.raises(InputError, match="not an xrfmap result"):
        run_cpu(CUBE, COUNTS, target, overwrite=True)
    assert contents(target.parent) == before


def test_overwrite_spares_an_input_inside_the_store(run_cpu):
    store = run_cpu(CUBE, COUNTS).path
    np.save(store / "scan.npy", CUBE)
    with pytest.raises(InputError, match="overlaps the input"):
        run_cpu(store / "scan.npy", COUNTS, store, overwrite=True)
    assert (store / "scan.npy").exists()


def test_a_store_opens_in_xarray_alone(run_cpu, tmp_path):
    (tmp_path / "an empty folder #1?").mkdir()
    store = run_cpu(CUBE, COUNTS, tmp_path / "an empty folder #1?", block=(5, 4)).path
    store = store.rename(tmp_path / "moved.zarr")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = xarray.open_zarr(store, group="counts")["data"]
    assert data.dims == ("y", "x")
    np.testing.assert_allclose(data, CUBE.sum(axis=2), rtol=1e-6)


def test_a_later_format_is_refused(run_cpu):
    store = run_cpu(CUBE, COUNTS).path
    root = json.loads((store / "zarr.json").read_text())
    assert root["attributes"]["xrfmap"]["format"] == 1
    root["attributes"]["xrfmap"]["format"] = 2
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        xrfmap.open(store)
