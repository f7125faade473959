"""Making small files, and reading a source as the engine does."""

import io
import pickle
import platform
import re

import h5py
import numpy as np
import pytest

from tests.conftest import has_gpu
from xrfmap.formats.options import ReadOptions
from xrfmap.grid import Grid, Window
from xrfmap.kernels.device import GPU
from xrfmap.readers.native import mapped
from xrfmap.sources.opening import open_source


def counts(*shape, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def write(path, contents):
    """`contents` maps paths to values or links, and "path@name" to attributes."""
    with h5py.File(path, "a") as file:
        for name, value in contents.items():
            holder, _, key = name.partition("@")
            if key:
                node = file[holder] if holder in file else file.require_group(holder or "/")
                node.attrs[key] = value
            elif isinstance(value, dict):
                file.create_dataset(name, **value)
            else:
                file[name] = value
    return path


def opened(location, **options):
    return open_source(location, ReadOptions(**options))


def by_detector(source, block=(2, 3)):
    """All of a source as float64, detectors first, with NaN where nothing was measured."""
    source = pickle.loads(pickle.dumps(source))
    everything = Window.covering(source.field.map_shape)
    values = np.empty(source.buffer_shape(everything))
    for window in Grid(everything, block):
        out = np.full(source.buffer_shape(window), 111, source.field.dtype)
        measured = source.read(window, out)
        if has_gpu() and source.route != "host":
            _assert_same_on_card(source, window, out, measured)
        if measured is not None:
            assert source.field.gaps
            out = np.where(
                measured[..., None] if "channel" in source.field.dims else measured, out, np.nan
            )
        values[:, *source.field.index(window)] = out
    return values


def _assert_same_on_card(source, window, expected, measured):
    """So on a machine with a GPU, every layout and format is read onto it as well."""
    out = GPU.xp.full(expected.shape, 111, expected.dtype)
    np.testing.assert_array_equal(source.read(window, out), measured)
    np.testing.assert_array_equal(out.get(), expected)


def summed(source):
    """The detectors' sum, which must not depend on the windows."""
    values = by_detector(source)
    np.testing.assert_array_equal(by_detector(source, source.field.map_shape), values)
    return values.sum(axis=0)


def snaked(grid):
    """The points of a map in the order in which a snake scan takes them."""
    grid = grid.copy()
    grid[1::2] = grid[1::2, ::-1]
    return grid.reshape(-1, *grid.shape[2:])


def corrupt_chunk(path, name, origin):
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info_by_coord(origin)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x55]))


def skip_unless_mapped(path):
    with io.FileIO(path) as file:
        if not (mapped.POSSIBLE and mapped._is_local(file)):
            pytest.skip("files are not mapped here")


def skip_unless_mapped_for_the_gpu(path):
    skip_unless_mapped(path)
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 14):
        pytest.skip("this Linux cannot map pages ahead")
