"""Every release reads what the first one wrote. Mend the reader, never the archive."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tifffile

import xrfmap
from tests.compatibility.sample import COPPER, CUBE, ENERGY, IRON, MASK, MODEL, archive
from xrfmap import ops
from xrfmap.errors import InputError
from xrfmap.service.records import RECORD_FORMAT
from xrfmap.service.state import StateDirectory
from xrfmap.store.record import FORMAT_VERSION

STEPS = ["counts", "spectrum", "total", "elements"]
COUNTS = np.where(MASK, CUBE.sum(axis=2), np.nan)


@pytest.fixture
def folder(tmp_path):
    shutil.unpack_archive(archive(1), tmp_path)
    return tmp_path


@pytest.fixture
def result(folder):
    return xrfmap.open(folder / "result.zarr")


def test_the_formats_that_are_written_have_an_archive():
    assert archive(max(FORMAT_VERSION, RECORD_FORMAT)).is_file()


def test_the_store_gives_its_values(result):
    assert list(result) == STEPS
    np.testing.assert_array_equal(result["counts"], COUNTS)
    np.testing.assert_array_equal(result["spectrum"], CUBE[MASK].sum(axis=0))
    np.testing.assert_allclose(result["spectrum"]["energy"], ENERGY)
    assert result["total"] == CUBE[MASK].sum()
    truth = np.where(MASK, [IRON, COPPER], np.nan)
    np.testing.assert_allclose(result["elements"].sel(component=["Fe_Ka1", "Cu_Ka1"]), truth, 2e-3)
    np.testing.assert_allclose(result["elements/sigma"], np.sqrt(truth), 0.05)


def test_the_store_tells_how_it_was_made(result):
    assert (result.attrs["format"], result.attrs["device"]) == (1, "cpu")
    assert result.attrs["pixels_left_out"]["masked"] == 1
    assert result.attrs["workflow"]["steps"]["elements"]["method"] == "weighted"
    assert result.attrs["resolved"]["elements"]["model"]["calibration"]["gain"] == 0.04
    assert result.dataset("elements").attrs["agrees"]


def test_the_store_is_reported_and_exported(result, folder):
    assert "Cu_Ka1" in result.report(folder / "report.html").read_text(encoding="utf-8")
    result.export(folder / "maps", "tiff", steps=["counts"])
    np.testing.assert_array_equal(tifffile.imread(folder / "maps/counts/counts.tif"), COUNTS)


def test_the_store_is_an_input(result, run_cpu):
    again = run_cpu(f"{result.path}::/counts", {"total": ops.Reduce("sum", over="all")})
    assert again["total"] == np.nansum(COUNTS)


def test_a_fit_onto_the_store_says_why_it_would_differ_and_leaves_it(result, run_cpu):
    with pytest.raises(InputError, match=r"made by xrfmap 0\.1\.0.*now corrects for exposure"):
        run_cpu(CUBE, {"elements": ops.Fit(model=MODEL)}, result.path)
    np.testing.assert_array_equal(xrfmap.open(result.path)["counts"], COUNTS)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_only_an_earlier_pyramid_of_integers_is_said_to_differ(run_cpu, dtype):
    image, steps = np.ones((2, 1100), dtype), {"flipped": ops.Flip("x")}
    root = run_cpu(image, steps).path / "zarr.json"
    root.write_text(root.read_text().replace(f'"{xrfmap.__version__}"', '"0.1.0"'))
    refusal = pytest.raises(InputError, match="pyramid of integers")
    with refusal if dtype == "u2" else contextlib.nullcontext():
        assert run_cpu(image, steps, root.parent).attrs["version"] == "0.1.0"


def test_the_job_record_gives_its_status(folder):
    (path,) = folder.glob("state/jobs/*.json")
    written = json.loads(path.read_text())
    state = StateDirectory(folder / "state")
    state.close()
    status = state.jobs[path.stem].status(has_workers=True)
    assert (status["state"], status["progress"], status["steps"]) == ("done", 1, STEPS)
    private = {"format", "input_bytes", "overwrite", "cancelling"}
    public = {key: value for key, value in written.items() if key not in private}
    assert {key: status[key] for key in public} == public
