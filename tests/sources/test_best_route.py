"""A job on a GPU leaves a file to the host's threads where those would do the reading anyway."""

import h5py
import numpy as np
import pytest

from tests.engine.planning import plan_for
from tests.reading import write


def gzipped(path, shape, chunks):
    data = {"data": np.zeros(shape, "u1"), "chunks": chunks, "compression": "gzip"}
    return write(path, {"data": data})


def route(scan, **input):
    return plan_for(scan, "gpu", **input).route


@pytest.mark.parametrize(
    ("chunks", "detectors", "expected"),
    [
        pytest.param((1, 8, 4, 2048), [0, 1, 2, 3], "inflated", id="many chunks"),
        pytest.param((4, 40, 4, 2048), [0, 1, 2, 3], "host", id="few chunks"),
        pytest.param((1, 8, 4, 2048), [1, 2], "inflated", id="half of each chunk"),
        pytest.param((1, 8, 4, 2048), [1], "host", id="little of each chunk"),
        pytest.param((1, 8, 1, 2048), [1], "inflated", id="all of some chunks"),
    ],
)
def test_the_gpu_inflates_many_chunks_that_are_mostly_used(tmp_path, chunks, detectors, expected):
    scan = gzipped(tmp_path / "f.h5", (32, 40, 4, 2048), chunks)
    assert route(scan, axes="y,x,detector,channel", detectors=detectors) == expected
    assert plan_for(scan, "cpu", axes="y,x,detector,channel").route == "host"


@pytest.mark.parametrize(("detectors", "expected"), [([0, 1, 2, 3], "streamed"), ([1], "host")])
def test_one_of_interleaved_detectors_is_picked_out_on_the_host(tmp_path, detectors, expected):
    np.save(scan := tmp_path / "f.npy", np.zeros((3, 5, 64, 4), "u2"))
    assert route(scan, axes="y,x,channel,detector", detectors=detectors) == expected


@pytest.mark.parametrize(("points", "expected"), [(1, "inflated"), (8, "host")])
def test_rows_that_are_read_one_by_one_need_many_chunks_each(tmp_path, points, expected):
    layout = h5py.VirtualLayout((9, 64, 128), "u1")
    for y in range(9):
        row = gzipped(tmp_path / f"row_{y}.h5", (64, 128), (points, 128))
        layout[y] = h5py.VirtualSource(row, "data", (64, 128))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    listed = gzipped(tmp_path / "list.h5", (9 * 64, 128), (points, 128))
    assert route(listed, shape=(9, 64)) == "inflated"
    assert route(listed, shape=(9, 64), region={"x": [2, 60]}) == expected
    assert route(tmp_path / "virtual.h5") == expected
    assert route(tmp_path / "row_{row}.h5") == expected


@pytest.mark.parametrize(
    ("keys", "newer", "older"),
    [
        ({"chunks": (1, 8, 2048), "compression": "gzip"}, "inflated", "host"),
        ({"chunks": (1, 8, 2048)}, "streamed", "host"),
        ({}, "streamed", "streamed"),
    ],
)
@pytest.mark.parametrize("region", [None, {"y": [0, 30]}])
def test_a_gpu_before_volta_is_sent_no_chunks(tmp_path, caplog, keys, newer, older, region):
    scan = write(tmp_path / "f.h5", {"data": {"data": np.ones((32, 40, 2048), "u1"), **keys}})
    with caplog.at_level("INFO", "xrfmap"):
        assert route(scan, capability=70, region=region) == newer
        assert route(scan, capability=61, region=region) == older
    assert caplog.text.count("too old") == (older == "host")
