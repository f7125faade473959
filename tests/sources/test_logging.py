import logging

import numpy as np
import pytest

from tests.engine.planning import plan_for
from tests.reading import write

CUBE = np.ones((64, 64, 1024), "u4")
GZIP = {"compression": "gzip", "chunks": (1, 8, 1024)}


@pytest.mark.parametrize(
    ("keys", "device", "words"),
    [
        (GZIP, "cpu", ["Route host", "(gzip) is read by xrfmap, in all threads"]),
        ({"compression": "lzf"}, "cpu", ["(lzf) is read by xrfmap, in all threads"]),
        ({"scaleoffset": 0}, "cpu", ["(scaleoffset) is read by h5py, one thread at a time, since"]),
        (GZIP, "gpu", ["Route inflated"]),
        ({}, "gpu", ["Route streamed"]),
        ({"compression": "lzf"}, "gpu", ["Route host", "does not decode lzf"]),
        ({"dtype": ">u4"}, "gpu", ["Route host", "must be converted"]),
        (GZIP | {"chunks": CUBE.shape}, "gpu", ["Route host", "larger than 8 MiB"]),
        (GZIP | {"chunks": (16, 64, 1024)}, "gpu", ["Route host", "too little of it at once"]),
    ],
)
def test_the_log_says_which_route_is_taken_and_why(tmp_path, caplog, keys, device, words):
    scan = write(tmp_path / "scan.h5", {"data": {"data": CUBE, **keys}})
    with caplog.at_level(logging.INFO, "xrfmap"):
        plan_for(scan, device)
    assert [word for word in words if word not in caplog.text] == []


@pytest.mark.parametrize("verbose", [[], ["-v"]])
def test_a_command_shows_it_when_asked(tmp_path, cli, verbose):
    scan = write(tmp_path / "scan.h5", {"data": {"data": CUBE[:4], "scaleoffset": 0}})
    (job := tmp_path / "job.yaml").write_text("steps: {n: {op: reduce, stat: sum, over: channel}}")
    *_, err = cli("run", job, scan, "-o", tmp_path / "out.zarr", "--device", "cpu", *verbose)
    assert err.count("is read by h5py") == len(verbose)
