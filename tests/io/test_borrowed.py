"""Spectra that are used where they lie, in the page cache or in the caller's array."""

import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.engine.probes import Probe
from tests.io.reading import opened, write
from xrfmap import RunError, ops
from xrfmap.grid import Window
from xrfmap.io.arrays import open_array
from xrfmap.io.readers import mapped
from xrfmap.io.region import cropped

CUBE = np.random.default_rng(0).integers(0, 60_000, (12, 40, 4096), dtype=np.uint32)
ROWS = Window(3, 9, 0, 40)


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def scan(tmp_path):
    np.save(path := tmp_path / "scan.npy", CUBE)
    fcntl = pytest.importorskip("fcntl")
    with path.open("rb", buffering=0) as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except (AttributeError, OSError):
            pytest.skip("no leases here")
        if not mapped._is_local(file):
            pytest.skip("not a local file system")
    return path


def is_leased(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return True
    return False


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


def test_a_program_that_cuts_the_file_short_waits(scan):
    source = opened(scan)
    cut = "import os, sys; print(flush=True); os.truncate(sys.argv[1], 200)"
    with ExitStack() as held:
        borrowed = source.borrow(ROWS, held)
        cutter = subprocess.Popen([sys.executable, "-c", cut, scan], stdout=subprocess.PIPE)
        cutter.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            cutter.wait(0.3)
        np.testing.assert_array_equal(borrowed, CUBE[3:9])
    cutter.communicate(timeout=20)
    with ExitStack() as held:
        assert source.borrow(ROWS, held) is None
    with pytest.raises(RunError, match="truncated"):
        source.read(ROWS, np.empty(source.buffer_shape(ROWS), CUBE.dtype))


def test_a_file_that_is_being_written_is_read(scan, held):
    with scan.open("r+b"):
        assert opened(scan).borrow(ROWS, held) is None


def test_bytes_that_are_not_cached_are_read(scan, held):
    os.truncate(scan, 2**26)
    assert mapped.mapped(scan, 2**25, 2**22, held) is None
    assert not is_leased(scan)


def test_a_job_gives_the_same_with_and_without_a_copy(scan, run_cpu, monkeypatch):
    steps = {
        "counts": ops.Reduce("sum", over="channel"),
        "flipped": ops.Flip(axis="y"),
        "same": ops.Bin(y=1, x=1, channel=2),
    }
    found, check = [], mapped._is_cached
    monkeypatch.setattr(mapped, "_is_cached", lambda v: found.append(check(v)) or found[-1])
    borrowing = run_cpu(scan, steps, block=(4, 40))
    assert any(found)
    assert not is_leased(scan)
    with scan.open("r+b"):
        reading = run_cpu(scan, steps, block=(4, 40))
    for result in (borrowing, reading):
        np.testing.assert_array_equal(result["counts"], CUBE.sum(axis=2))
        np.testing.assert_array_equal(result["flipped"], CUBE[::-1])
        np.testing.assert_array_equal(result["same"], CUBE[..., ::2] + CUBE[..., 1::2])


def test_a_failed_job_leaves_the_file_free(scan, run_cpu, tmp_path):
    (tmp_path / "fail").touch()
    with pytest.raises(RunError, match="as asked"):
        run_cpu(scan, {"probe": Probe(folder=str(tmp_path))})
    assert not is_leased(scan)


def test_a_users_function_never_runs_while_the_file_is_held(scan, run_cpu):
    def leased(cube):
        return np.full(cube.shape[:2], is_leased(scan), np.uint8)

    assert not run_cpu(scan, {"held": ops.Apply(leased)})["held"].values.any()
