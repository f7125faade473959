"""Spectra that are used where they lie, in the page cache or in the caller's array."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import h5py
import numpy as np
import pytest

import xrfmap
from tests.engine.probes import Probe
from tests.reading import opened, skip_unless_mapped, write
from xrfmap import RunError, ops
from xrfmap.grid import Window
from xrfmap.readers.native import mapped
from xrfmap.sources.arrays import open_array
from xrfmap.sources.geometry.placement import Placement
from xrfmap.sources.region import cropped

CUBE = np.random.default_rng(0).integers(0, 60_000, (12, 40, 4096), dtype=np.uint32)
ROWS = Window(3, 9, 0, 40)


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.setenv("XRFMAP_MAP_FILES", "1")
    np.save(path := tmp_path / "scan.npy", CUBE)
    skip_unless_mapped(path)
    return path


@pytest.mark.parametrize("kind", ["npy", "hdf5", "array"])
def test_rows_are_borrowed_and_cannot_be_written(scan, held, kind):
    if kind == "hdf5":
        scan = write(scan.with_suffix(".h5"), {"data": CUBE})
    source = open_array(CUBE) if kind == "array" else opened(scan)
    borrowed = cropped(source, Window(2, 12, 0, 40)).narrowed((5, 9)).borrow(ROWS, held)
    np.testing.assert_array_equal(borrowed, CUBE[5:11])
    assert not borrowed.flags.writeable
    assert CUBE.flags.writeable


@pytest.mark.parametrize(
    ("stored", "keys", "window"),
    [
        (CUBE, {}, Window(0, 12, 0, 39)),
        (CUBE, {"snake": True}, ROWS),
        (CUBE, {"axes": "x,y,channel"}, Window(0, 40, 0, 12)),
        (CUBE, {"shape": "13x40", "axes": "y,x,channel"}, Window(7, 13, 0, 40)),
        (CUBE.astype(">u4"), {}, ROWS),
        (np.asfortranarray(CUBE), {}, ROWS),
    ],
    ids=["part of rows", "snake", "columns", "stopped", "big-endian", "Fortran"],
)
def test_what_is_stored_otherwise_is_not(scan, held, stored, keys, window):
    np.save(scan, stored)
    assert opened(scan, **keys).borrow(window, held) is None
    if not keys:
        assert open_array(stored).borrow(window, held) is None


@pytest.mark.parametrize("left", [0, 128 + CUBE[:9].nbytes - 8], ids=["all", "within a page"])
def test_a_file_that_is_cut_short_meanwhile_is_an_error(scan, held, left):
    source = opened(scan)
    borrowed = source.borrow(ROWS, held)
    os.truncate(scan, left)
    assert borrowed[-1, -1, -1] == 0
    with pytest.raises(RunError, match=r"scan\.npy was truncated while it was read"):
        held.close()
    assert source.borrow(ROWS, held) is None


def test_a_file_that_has_grown_back_is_still_an_error_and_the_next_is_not(scan, held):
    borrowed = opened(scan).borrow(ROWS, held)
    os.truncate(scan, 0)
    assert not borrowed.any()
    np.save(scan, CUBE)
    with pytest.raises(RunError, match="truncated"):
        held.close()
    np.testing.assert_array_equal(opened(scan).borrow(ROWS, held), CUBE[3:9])


def test_bytes_that_are_not_cached_are_read(scan, held):
    os.truncate(scan, 2**26)
    assert mapped.mapped(scan, 2**25, 2**22, held) is None


BEFORE = """
import contextlib, faulthandler, mmap, os, signal, sys
from xrfmap.readers.native.mapped import mapped

def borrow():
    with contextlib.ExitStack() as held:
        print(mapped(sys.argv[1], 0, 2**20, held) is not None, flush=True)

def fault():
    with open(sys.argv[1], "r+b") as file:
        pages = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        pages[0]
"""


@pytest.mark.parametrize(
    ("program", "borrowed"),
    [
        ("borrow(); fault()", ["True"]),
        ("borrow(); os.kill(os.getpid(), signal.SIGBUS)", ["True"]),
        ("faulthandler.enable(); borrow(); fault()", ["True"]),
        ("borrow(); faulthandler.enable(); borrow(); fault()", ["True", "False"]),
    ],
)
def test_other_bus_errors_do_what_they_did(scan, program, borrowed):
    command = [sys.executable, "-c", BEFORE + program, scan]
    done = subprocess.run(command, capture_output=True, text=True, cwd=scan.parent, timeout=100)
    assert (done.returncode, done.stdout.split()) == (-signal.SIGBUS, borrowed)
    assert ("Bus error" in done.stderr) == ("faulthandler" in program)


JOB = """
import re, sys, xrfmap, xrfmap.cli
if sys.argv[1] == "library":
    xrfmap.run("scan.npy", "job.yaml", "out.zarr", device="cpu")
else:
    sys.argv[1:] = "run job.yaml scan.npy -o out.zarr --device cpu".split()
    try:
        xrfmap.cli.main()
    except SystemExit:
        pass
print(re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize("caller", ["library", "command"])
def test_only_the_command_line_handles_bus_errors(scan, monkeypatch, caller):
    monkeypatch.delenv("XRFMAP_MAP_FILES")
    scan.with_name("job.yaml").write_text("steps: {n: {op: reduce, stat: sum, over: channel}}")
    printed = subprocess.check_output([sys.executable, "-c", JOB, caller], cwd=scan.parent)
    is_handled = int(printed.split()[-1], 16) >> (signal.SIGBUS - 1) & 1
    assert is_handled == (caller == "command")
    np.testing.assert_array_equal(xrfmap.open(scan.with_name("out.zarr"))["n"], CUBE.sum(axis=2))


def test_a_job_gives_the_same_with_and_without_a_copy(scan, run_cpu, monkeypatch):
    steps = {
        "counts": ops.Reduce("sum", over="channel"),
        "flipped": ops.Flip(axis="y"),
        "pairs": ops.Bin(channel=2),
    }
    with monkeypatch.context() as patch:
        patch.setattr(Placement, "read", None)
        borrowing = run_cpu(scan, steps, block=(4, 40))
    monkeypatch.delenv("XRFMAP_MAP_FILES")
    for result in (borrowing, run_cpu(scan, steps, block=(4, 40))):
        np.testing.assert_array_equal(result["counts"], CUBE.sum(axis=2))
        np.testing.assert_array_equal(result["flipped"], CUBE[::-1])
        np.testing.assert_array_equal(result["pairs"], CUBE[..., ::2] + CUBE[..., 1::2])


def test_a_job_whose_file_is_overwritten_by_its_own_process_fails_and_keeps_nothing(
    scan, run_cpu, tmp_path
):
    path = write(tmp_path / "scan.h5", {"data": CUBE})
    (tmp_path / "hang").touch()
    with ThreadPoolExecutor(1) as pool:
        steps, store = {"probe": Probe(folder=str(tmp_path))}, tmp_path / "out.zarr"
        job = pool.submit(run_cpu, path, steps, store)
        while not ((tmp_path / "hanging").exists() or job.done()):
            time.sleep(0.01)
        h5py.File(path, "w").close()
        (tmp_path / "hang").unlink()
        with pytest.raises(RunError, match=r"the input changed.*scan\.h5 was rewritten"):
            job.result()
    assert not list(store.glob("probe/data/c.*"))
