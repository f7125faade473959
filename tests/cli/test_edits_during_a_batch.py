"""All maps of one command use the files that were there at its start."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import xrfmap
from xrfmap.api.batch import execution
from xrfmap.engine.pinning import pinned
from xrfmap.engine.planner import make_plan
from xrfmap.engine.workflow import as_workflow
from xrfmap.errors import InputError

CUBE = np.random.default_rng(0).poisson(3, (3, 4, 20)).astype(np.uint16)
WORKFLOW = """
steps:
  window: {op: roi, kev: {a: [0.25, 0.65]}, calibration: model.yaml}
  fitted: {op: fit, basis: basis.npz, background: false}
  scaled: {op: apply, function: "mine:scaled", dtype: float64, components: 0}
"""


def write_files(factor):
    Path("workflow.yaml").write_text(WORKFLOW.replace("0.65", str(0.65 * factor)))
    Path("model.yaml").write_text(f"lines: [Fe_K]\ncalibration: {{offset: 0, gain: {factor / 10}}}")
    np.savez("basis.npz", names=["one"], spectra=np.eye(1, 20, factor))
    Path("mine.py").write_text(f"def scaled(values): return {factor}.0 * values[..., 1]")


def write_a_batch():
    write_files(1)
    Path("raw").mkdir()
    for name in "abc":
        np.save(f"raw/{name}.npy", CUBE)


def assert_made_from_the_first_files(folder):
    for name in "abc":
        result = xrfmap.open(f"out/{name}.npy.zarr")
        np.testing.assert_array_equal(result["window"][0], CUBE[..., 3:7].sum(axis=2))
        np.testing.assert_allclose(result["fitted"][0], CUBE[..., 1], atol=1e-4)
        np.testing.assert_array_equal(result["scaled"], CUBE[..., 1])
        assert result.attrs["workflow"]["steps"]["fitted"]["basis"] == str(folder / "basis.npz")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def before_the_first_map(monkeypatch, edit):
    outcomes = execution.BatchRun.outcomes
    monkeypatch.setattr(execution.BatchRun, "outcomes", lambda *a: (edit(), outcomes(*a))[1])


def test_edited_files_do_not_reach_the_maps(cli, monkeypatch, tmp_path):
    write_a_batch()
    before_the_first_map(monkeypatch, lambda: write_files(2))
    assert cli("run", "workflow.yaml", "raw", "-o", "out", "--device", "cpu")[0] == 0
    assert_made_from_the_first_files(tmp_path)


def test_an_error_names_the_file_and_not_its_copy(tmp_path):
    write_files(1)
    Path("model.yaml").write_text("lines: [")
    with pytest.raises(InputError, match=f"{tmp_path}/model.yaml, line"):
        make_plan(CUBE, pinned(as_workflow("workflow.yaml")))


def test_a_changed_mask_fails_the_maps(cli, monkeypatch):
    write_a_batch()
    Path("workflow.yaml").write_text(f"input: {{mask: mask.npy}}{WORKFLOW}")
    np.save("mask.npy", np.ones((3, 4)))
    before_the_first_map(monkeypatch, lambda: np.save("mask.npy", np.eye(3, 4)))
    status, *printed = cli("run", "workflow.yaml", "raw", "-o", "out", "--device", "cpu")
    assert status == 2
    assert "mask.npy has changed since the batch began" in "".join(printed)


def test_a_changed_standard_fails_the_maps(run_cpu):
    fit = {"fit": xrfmap.ops.Fit(basis={"Fe_K": np.ones(20)}, background=False)}
    standard = run_cpu(CUBE, fit).path
    quantify = xrfmap.ops.Quantify(standard=standard, contents={"Fe": 1}, input="fit")
    workflow = pinned(as_workflow(fit | {"mass": quantify}))
    assert "mass" in make_plan(CUBE, workflow).steps
    shutil.rmtree(standard)
    run_cpu(2 * CUBE, fit, standard)
    with pytest.raises(InputError, match="has changed since the batch began"):
        make_plan(CUBE, workflow)
