"""Reading only the channels that the steps need."""

import ctypes
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.reading import counts, opened, write
from xrfmap.errors import RunError
from xrfmap.grid import Window
from xrfmap.sources.arrays import open_array

UNREAD, LO, HI = 111, 100, 400


def read(source, window):
    out = np.full(source.buffer_shape(window), UNREAD, source.field.dtype)
    source.narrowed((LO, HI)).read(window, out)
    return out


@pytest.mark.parametrize("window", [Window(0, 12, 0, 20), Window(1, 11, 3, 19)], ids=str)
@pytest.mark.parametrize(
    ("axes", "keys"),
    [
        ("y,x,channel", {}),
        ("y,x,channel", {"dtype": ">u4"}),
        ("x,y,channel", {}),
        ("channel,y,x", {}),
        ("y,x,channel", {"chunks": (4, 4, 128), "compression": "gzip"}),
    ],
)
def test_the_range_is_read_and_nothing_else(tmp_path, axes, keys, window):
    cube = counts(12, 20, 2048, dtype="u4")
    stored = cube.transpose([["y", "x", "channel"].index(axis) for axis in axes.split(",")])
    out = read(
        opened(write(tmp_path / "f.h5", {"data": {"data": stored, **keys}}), axes=axes), window
    )
    expected = np.full_like(out[0], UNREAD)
    expected[..., LO:HI] = cube[*window.slices, LO:HI]
    assert_array_equal(out[0], expected)


def test_floats_are_read_whole_since_a_nan_anywhere_makes_a_gap(tmp_path):
    cube = counts(12, 20, 2048, dtype="f4")
    assert_array_equal(
        read(opened(write(tmp_path / "f.h5", {"d": cube})), Window(0, 12, 0, 20))[0], cube
    )


@pytest.mark.parametrize(("dtype", "copied"), [("u2", slice(LO, HI)), ("f4", slice(None))])
def test_a_workers_part_of_an_array_is_narrowed_like_a_file(dtype, copied):
    cube, window = counts(12, 20, 2048, dtype=dtype), Window(1, 11, 3, 19)
    source = open_array(cube).narrowed((LO, HI))
    out = np.full(source.buffer_shape(window), UNREAD, dtype)
    source.holding(None).holding(source.part(window), (1, 3)).read(window, out)
    expected = np.full_like(out[0], UNREAD)
    expected[..., copied] = cube[*window.slices, copied]
    assert_array_equal(out[0], expected)


def test_a_file_that_was_cut_short(tmp_path):
    np.save(path := tmp_path / "f.npy", counts(12, 20, 2048, dtype="u4"))
    source = opened(path)
    with path.open("r+b") as file:
        file.truncate(10**6)
    with pytest.raises(RunError, match="truncated"):
        read(source, Window(0, 12, 0, 20))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_the_system_is_told_of_the_runs_in_a_few_long_stretches(tmp_path, monkeypatch):
    """Otherwise a file that is not in memory costs one request to the disk for each spectrum."""
    from xrfmap.readers.native import runs
    from xrfmap.readers.native.calls import address_of

    told = []
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)
    advise = kind(lambda _, start, size, __: told.append((start, start + size)) or 0)
    monkeypatch.setattr(runs, "_ADVISE", address_of(advise))
    np.save(path := tmp_path / "f.npy", counts(12, 20, 2048, dtype="u4"))
    read(opened(path), Window(0, 12, 0, 20))
    starts = 128 + 4 * (2048 * np.arange(240) + LO)
    assert told == [(first, last + 4 * 2048) for first, *_, last in starts.reshape(-1, 16)]
