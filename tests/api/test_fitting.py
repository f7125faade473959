"""xrfmap.fit, and fitting a single spectrum with it or with the command."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray
import yaml

import xrfmap
from tests.ops import rough
from xrfmap.api.batch import list_batch

AREAS = {"Ca_K": 2e4, "Fe_K": 5e4}
MODEL = rough.model(lines=[*AREAS, "Cu_K"])
CUBE = rough.counted(rough.rate(AREAS), (2, 3))
SPECTRUM = CUBE[0, 0]
ENERGY = rough.GAIN * np.arange(len(SPECTRUM))
TEXTS = {
    "one.txt": "".join(f"{kev:.3f}\t{n}\n" for kev, n in zip(ENERGY, SPECTRUM, strict=True)),
    "one.spe": f"$DATA:\n0 {len(SPECTRUM) - 1}\n" + "\n".join(map(str, SPECTRUM)),
    "one.mca": f"#S 1\n#@CALIB 0 {rough.GAIN} 0\n@A " + " ".join(map(str, SPECTRUM)),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("scan.npy", CUBE)
    Path("model.yaml").write_text(yaml.safe_dump(MODEL))
    for name, text in TEXTS.items():
        Path(name).write_text(text)


@pytest.fixture
def fit(cpu_client):
    return lambda *values, **keys: xrfmap.fit(*values, client=cpu_client, device="cpu", **keys)


def rows_of(table):
    """The area, sigma and verdict of each component in a printed table."""
    found = re.findall(r"^(\S+) +(-?[\d,.]+) +([\d,.]+)  (.+)$", table.replace(",", ""), re.M)
    return {name: (float(area), float(sigma), verdict) for name, area, sigma, verdict in found}


def test_python_and_the_command_do_the_same_job(fit, cli, capsys):
    result = fit("scan.npy", "scan.zarr", energy=12, lines=["Ca", "Fe"], progress=False)
    assert capsys.readouterr() == ("", "")
    means = result["elements"].sel(component=list(AREAS)).mean(("y", "x"))
    np.testing.assert_allclose(means, list(AREAS.values()), rtol=0.02)
    kept = yaml.safe_load(Path("scan.calibrated.yaml").read_text())
    assert kept == result.attrs["resolved"]["elements"]["model"]
    assert Path("scan.calibrated.png").is_file()
    status, out, err = cli("fit", "scan.npy", "-o", "scan.zarr", "--energy=12", "--lines=Ca,Fe")
    assert (status, out, "already holds" in err) == (0, "", True)


def test_an_open_scan_is_fitted_as_it_was_opened(fit, monkeypatch):
    scan = xrfmap.open_scan("scan.npy", region={"x": (1, 3)})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = fit(scan, "out.zarr", model=MODEL, correct=False, mask=np.eye(2))
    np.testing.assert_array_equal(result["counts"], np.where(np.eye(2), CUBE[:, 1:].sum(2), np.nan))
    assert [path.name for path in Path().iterdir()] == ["out.zarr"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"method": "fast"}, "unknown method"), ({"enrgy": 12}, "'enrgy'"), ({"model": 3}, "model")],
)
def test_a_wrong_keyword_is_refused_and_nothing_is_written(keys, message):
    before = set(Path().iterdir())
    with pytest.raises(xrfmap.InputError, match=message):
        xrfmap.fit("scan.npy", "out.zarr", **keys)
    assert set(Path().iterdir()) == before


def test_one_spectrum_in_any_form_gives_the_areas_of_its_pixel_in_a_map(fit, capsys):
    pixel = fit("scan.npy", "map.zarr", model="model.yaml")["elements"][:, 0, 0]
    assert capsys.readouterr().out == ""
    summed = xrfmap.open_scan("scan.npy").spectrum(y=0, x=0)
    for number, source in enumerate([*TEXTS, SPECTRUM, summed]):
        result = fit(source, f"{number}.zarr", model="model.yaml")
        np.testing.assert_allclose(result["elements"][:, 0, 0], pixel, rtol=0.01, atol=20)
        rows = rows_of(capsys.readouterr().out)
        area, sigma, verdict = rows["Fe_K"]
        assert (area, verdict) == (pytest.approx(AREAS["Fe_K"], abs=3 * sigma), "detected")
        assert sigma == pytest.approx(AREAS["Fe_K"] ** 0.5, rel=0.2)
        assert rows["Cu_K"][2] == "not detected"


def test_a_labelled_spectrum_brings_its_energies(fit):
    spectrum = xarray.DataArray(SPECTRUM, {"energy": ENERGY})
    uncalibrated = {key: value for key, value in MODEL.items() if key != "calibration"}
    iron = fit(spectrum, "out.zarr", model=uncalibrated)["elements"].sel(component="Fe_K")
    assert iron.values.item() == pytest.approx(AREAS["Fe_K"], rel=0.02)


def test_the_command_calibrates_one_spectrum_into_a_store_like_any_other(cli):
    command = ("fit", "one.mca", "-o", "one.zarr", "--energy", "12", "--device", "cpu")
    status, table, _ = cli(*command)
    assert status == 0
    assert rows_of(table)["Ca_K"][0] == pytest.approx(AREAS["Ca_K"], rel=0.03)
    status, again, err = cli(*command)
    assert (status, again, "already holds" in err) == (0, table, True)
    assert Path("one.calibrated.yaml").is_file()
    assert cli("report", "one.zarr")[0] == cli("export", "one.zarr", "-o", "one.h5")[0] == 0
    Path("one.mca").write_text(TEXTS["one.mca"] + " 7")
    assert cli(*command)[0] == 2


def test_a_batch_of_spectra_prints_a_table_for_each(cli):
    options = ("-o", "out", "--model", "model.yaml", "--method", "nnls", "--device", "cpu")
    status, out, _ = cli("fit", "one.txt", "*.spe", *options)
    assert status == 0
    assert re.findall(r"^(\S+)\nComponent", out, re.M) == ["one.spe", "one.txt"]


@pytest.mark.parametrize("argument", [".", "*", "*.*"])
def test_a_search_for_maps_passes_over_spectra(argument):
    assert [job.name for job in list_batch([argument], "out").jobs] == ["scan.npy"]


def test_a_text_file_that_is_no_spectrum_is_refused(cli):
    Path("notes.txt").write_text("beam lost at noon")
    status, _, err = cli("fit", "notes.txt", "-o", "out.zarr", "--model", "model.yaml")
    assert (status, "cannot read a spectrum" in err) == (2, True)


def test_a_bare_symbol_names_a_component_in_flags_and_arguments(fit, cli):
    result = fit("scan.npy", "out.zarr", model=MODEL, lines="Fe,ca,Cu", progress=False)
    assert {"Fe_K", "Ca_K", "Cu_K"} <= set(result["elements"].component.values)
    assert cli("report", "out.zarr", "--rgb", "Fe,ca,Cu_K")[0] == 0
    status, _, err = cli("report", "out.zarr", "--rgb", "Fe,Ca,Zn", "--overwrite")
    assert (status, "unknown component 'Zn'" in err) == (2, True)
