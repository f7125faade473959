import logging

import numpy as np
import pytest

from xrfmap.formats import npy


@pytest.mark.parametrize(
    "command",
    [
        "info scan.npy",
        "plan workflow.yaml scan.npy",
        "run workflow.yaml scan.npy -o out.zarr",
        "calibrate scan.npy",
        "fit scan.npy -o out.zarr",
    ],
)
def test_only_verbose_shows_the_records_of_a_read(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    # An image is refused once it is open, so no job runs.
    np.save("scan.npy", np.ones((2, 3)))
    (tmp_path / "workflow.yaml").write_text("steps: {n: {op: reduce, stat: sum, over: channel}}")
    find_scan, logger = npy.find_scan, logging.getLogger("xrfmap.readers")

    def logged(*arguments):
        logger.info("reading %s", "\x1b[2Jscan")
        logger.debug("a detail")
        return find_scan(*arguments)

    monkeypatch.setattr(npy, "find_scan", logged)
    _, out, err = cli(*command.split(), "-v")
    assert err.splitlines().count(r"reading \x1b[2Jscan") == 1
    assert ("a detail" in err, "reading" in out) == (False, False)
    assert "reading" not in cli(*command.split())[2]
