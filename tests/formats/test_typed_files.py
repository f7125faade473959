"""Workflow and model files give the same result however they were typed and saved."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.reading import snaked, write

WORKFLOW = """\
input:
  dataset: /data
  axes: [point, channel]
  shape: [2, 3]
  snake: true
  mask: parts/mask.npy
steps:
  elements: {op: fit, model: parts/model.yaml, method: nnls}
"""
MODEL = """\
calibration: {offset: 0, gain: 0.04}
resolution: {noise: 0.12, fano: 0.114}
incident_energy: 10.0
range: [4, 9]
lines: [Fe_K, Cu_K]
"""


def other_case(text):
    shouted = re.sub(
        r"\b(?!elements)\w+(?=:)|point|channel|true|fit|nnls", lambda m: m[0].upper(), text
    )
    return shouted.replace("Fe_K", "fe_k").encode()


SAVED = {
    "Notepad": lambda text: (
        text.replace("\n", "\r\n").replace("parts/", "parts\\").encode("utf-8-sig")
    ),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ANSI": lambda text: f"# 2 µm\n{text}".encode("cp1252"),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "pasted from a page": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "case": other_case,
    "spacing": lambda text: (
        text.replace(": ", " :   ").replace(", ", " , ").replace("\n", "  \n\n").encode()
    ),
}


@pytest.mark.parametrize("saved", SAVED)
def test_same_result(tmp_path, run_cpu, saved):
    peak = 50 * np.exp(-(((np.arange(256) - 160) / 2.5) ** 2))
    scan = write(tmp_path / "scan.h5", {"data": snaked(np.arange(1, 7).reshape(2, 3, 1) * peak)})
    (tmp_path / "parts").mkdir()
    np.save(tmp_path / "parts/mask.npy", [[0, 1, 1], [1, 1, 1]])
    results = []
    for save in (str.encode, SAVED[saved]):
        (tmp_path / "workflow.yaml").write_bytes(save(WORKFLOW))
        (tmp_path / "parts/model.yaml").write_bytes(save(MODEL))
        results.append(run_cpu(scan, tmp_path / "workflow.yaml")["elements"])
    iron = results[0].sel(component="Fe_K").values.ravel()
    assert np.isnan(iron[0])
    assert (np.diff(iron[1:]) > 0).all()
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[1].component, results[0].component)
