"""The card is left out where its reads would fall back on the host."""

import h5py
import numpy as np
import pytest

from tests.reading import opened, write
from xrfmap.grid import Window
from xrfmap.sources.region import cropped

AXES = "y,x,detector,channel"


def gzipped(path, shape, chunks):
    data = {"data": np.zeros(shape, "u1"), "chunks": chunks, "compression": "gzip"}
    return write(path, {"data": data})


@pytest.mark.parametrize(
    ("chunks", "detectors", "route"),
    [
        ((1, 8, 4, 2048), [0, 1, 2, 3], "inflated"),
        ((1, 8, 4, 2048), [1, 2], "inflated"),
        ((1, 8, 4, 2048), [1], "host"),
        ((1, 8, 1, 2048), [1], "inflated"),
        ((4, 40, 4, 2048), [0, 1, 2, 3], "host"),
    ],
)
def test_few_chunks_or_little_of_each(tmp_path, chunks, detectors, route):
    path = gzipped(tmp_path / "f.h5", (32, 40, 4, 2048), chunks)
    assert opened(path, axes=AXES, detectors=detectors).best_route() == route


@pytest.mark.parametrize(("detectors", "route"), [([0, 1, 2, 3], "streamed"), ([1], "host")])
def test_interleaved_detectors(tmp_path, detectors, route):
    np.save(path := tmp_path / "f.npy", np.zeros((3, 5, 64, 4), "u2"))
    assert opened(path, axes="y,x,channel,detector", detectors=detectors).best_route() == route


@pytest.mark.parametrize(("points", "route"), [(1, "inflated"), (8, "host")])
def test_rows_that_are_read_one_by_one(tmp_path, points, route):
    layout = h5py.VirtualLayout((9, 64, 128), "u1")
    for y in range(9):
        row = gzipped(tmp_path / f"row_{y}.h5", (64, 128), (points, 128))
        layout[y] = h5py.VirtualSource(row, "data", (64, 128))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    listed = opened(gzipped(tmp_path / "list.h5", (9 * 64, 128), (points, 128)), shape=(9, 64))
    assert listed.best_route() == "inflated"
    assert cropped(listed, Window(0, 9, 2, 60)).best_route() == route
    assert opened(tmp_path / "virtual.h5").best_route() == route
    assert opened(tmp_path / "row_{row}.h5").best_route() == route
