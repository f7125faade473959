"""xrfmap calibrate, and xrfmap fit, which calls it."""

import numpy as np
import pytest
import yaml

import xrfmap
from tests.ops import rough
from tests.physics.spectra import sum_spectrum
from xrfmap.api import sum_spectra
from xrfmap.api.calibration import calibrate_from, overridden
from xrfmap.engine import sums
from xrfmap.errors import InputError
from xrfmap.physics.model import Model
from xrfmap.report.calibration_plot import labels

COUNTS = {"Ca_K": 2e4, "Fe_K": 5e4, "Sn_L": 3e4}


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = [sum_spectrum(COUNTS, 10, 0.03, channels=400, seed=seed) for seed in range(6)]
    np.save("scan.npy", np.reshape(pixels, (2, 3, 400)).astype(np.uint16))
    return "scan.npy"


def test_calibrate_then_fit_a_batch(cli, scan, tmp_path):
    command = (
        "calibrate",
        scan,
        "-o",
        "new/model.yaml",
        "--energy",
        "10000",
        "--lines",
        "ca,Fe,Sn",
    )
    status, out, err = cli(*command)
    assert (status, "Warning" in err) == (0, False)
    assert "eV a channel" in out
    written = (tmp_path / "new/model.yaml").read_text()
    assert yaml.safe_load(written)["lines"] == list(COUNTS)
    assert yaml.safe_load(written)["calibration"]["gain"] == pytest.approx(0.03, rel=1e-3)
    assert (tmp_path / "new/model.png").read_bytes().startswith(b"\x89PNG")

    status, _, err = cli(*command)
    assert (status, "--overwrite" in err) == (2, True)
    assert (tmp_path / "new/model.yaml").read_text() == written

    np.save("twice.npy", 2 * np.load(scan))
    fit = ("fit", scan, "twice.npy", "-o", "out", "--model", "new/model.yaml", "--device", "cpu")
    assert cli(*fit, "--method", "poisson")[0] == 0
    _, twice = sorted((tmp_path / "out").glob("[!.]*"))
    iron = xrfmap.open(twice)["elements"].sel(component="Fe_K")
    np.testing.assert_allclose(iron, 1e5, rtol=0.02)


def test_fit_without_a_model_calibrates_keeps_it_and_resumes(cli, scan, tmp_path):
    command = ("fit", scan, "-o", "out.zarr", "--energy", "10", "--device", "cpu")
    assert cli(*command)[0] == 0
    result = xrfmap.open("out.zarr")
    assert list(result) == ["counts", "spectrum", "elements"]
    np.testing.assert_array_equal(result["counts"], np.load(scan).sum(axis=2))
    found = result["elements"].sel(component=list(COUNTS)).mean(("y", "x"))
    np.testing.assert_allclose(found, list(COUNTS.values()), rtol=0.02)
    kept = yaml.safe_load((tmp_path / "out.calibrated.yaml").read_text())
    assert kept == result.attrs["resolved"]["elements"]["model"]
    fitted = result["elements/sum_spectrum"]
    np.testing.assert_array_equal(result["spectrum"].energy[fitted.channel.values], fitted.energy)

    (tmp_path / "out.calibrated.yaml").write_text("# edited")
    assert "already holds" in cli(*command)[2]
    assert (tmp_path / "out.calibrated.yaml").read_text() == "# edited"


@pytest.mark.parametrize("settings", [{}, {"method": "nnls"}], ids=["weighted", "nnls"])
def test_the_counts_and_the_plot_are_those_of_the_fit_that_makes_the_maps(run_cpu, settings):
    counts = {"Ca_K": 1e5, "Fe_K": 1e6}
    pixels = [sum_spectrum(counts, 14, 0.03, channels=500, pileup=0.02, seed=s) for s in range(4)]
    cube = np.reshape(pixels, (2, 2, 500))
    found, _ = calibrate_from(Model(lines=()), cube, None, 14, None, {}, settings=settings)
    result = run_cpu(cube, {"fit": xrfmap.ops.Fit(found.model, **settings)})

    totals = result["fit"].sum(("y", "x")).sel(component=list(counts))
    np.testing.assert_allclose([found.counts[name] for name in counts], totals, rtol=1e-3)
    np.testing.assert_allclose(found._fit.fitted, result["fit/fitted_spectrum"], 1e-4, 0.01)
    named = {text: kev for text, kev, _ in labels(found._fit, found._found)}
    assert named["Fe Kα escape"] == pytest.approx(6.40 - 1.74, abs=0.01)
    assert named["Fe+Fe sum"] == pytest.approx(2 * 6.40, abs=0.02)


def test_drift_is_not_listed_as_an_element():
    ore = {"Ti_K": 3e5, "Fe_K": 5e5, "Zn_K": 4e5}
    rows = [rough.rate(ore, 3e4, scatter=2e4, shift=3.0 * (row > 19)) for row in range(24)]
    found = xrfmap.calibrate(rough.counted(np.array(rows)[:, None], (24, 8)), energy=rough.BEAM)
    assert found.model.lines == tuple(ore)
    assert found.model.resolution.noise == pytest.approx(0.12, abs=0.003)


@pytest.mark.parametrize(
    ("stated", "own", "gain"),
    [(12, 10, 0.02), (10, 12, 0.02), (12, 10, 0.0225)],
    ids=["the model is wrong", "the scan is wrong", "and the model's gain too"],
)
def test_a_model_is_calibrated_with_the_beam_that_the_scatter_shows(tmp_path, stated, own, gain):
    spectra = rough.counted(rough.rate(scatter=1500), (6, 6))
    scan = rough.scan_file(tmp_path / "scan.h5", spectra, incident_energy=float(stated))
    start = Model(**rough.model(incident_energy=own, calibration={"gain": gain}))
    found, notes = calibrate_from(start, scan, None, None, None, {})
    assert found.model.incident_energy == 12
    assert found.counts["elastic"] == pytest.approx(36 * 1500, rel=0.05)
    assert any("scatter peak lies at the model's" in note for note in notes) == (own == 12)


def test_a_given_range_is_the_models_and_bounds_the_search(cli, scan, tmp_path):
    assert cli("calibrate", scan, "--energy", "10", "--range", "5-10.5")[0] == 0
    written = yaml.safe_load((tmp_path / "model.yaml").read_text())
    assert (written["range"], written["lines"]) == ([5, 10.5], ["Fe_K"])


@pytest.mark.parametrize(
    "typed",
    ["0.9,20", "[.9, 20]", "0.9 - 20 keV", "0.9:20", "0.9..20", "0.9 20", "900eV to 20keV",
     "900,20000", (0.9, 20), np.array([0.9, 20]), ["900 eV", "20 keV"]],
)  # fmt: skip
def test_a_range_is_read_as_people_type_it_and_replaces_the_models_channels(typed):
    model = overridden(Model(lines=(), channels=(5, 99)), None, None, None, range=typed)
    assert (model.range, model.channels) == ((0.9, 20), None)


@pytest.mark.parametrize("typed", ["20", 20, "0,9,20", "1,20 nm", "", (1, np.nan), "20,0.9"])
def test_a_range_that_is_not_two_rising_energies_is_refused(typed):
    with pytest.raises(InputError, match=r"range: .*(such as 0.9,20|from low to high)"):
        overridden(Model(lines=()), None, None, None, range=typed)


def test_a_warning_that_the_fit_will_give_is_not_given_twice(scan):
    start = Model(lines=(), calibration={"gain": 0.03})
    found, notes = calibrate_from(start, scan, "Ca,Fe,Sn,Mo_K", 10, None, {}, fit_follows=True)
    assert ("Mo_K" in found.model.lines, "Mo_K" in found.counts, notes) == (True, False, ())


@pytest.mark.parametrize("command", ["calibrate", "fit"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give --energy"),
        (("--energy", "high"), "incident_energy"),
        (("--energy", "10", "--lines", "Fe,Xx"), "unknown element 'Xx'"),
        (("--tube", "Rh"), "voltage"),
        (("--model", "missing.cfg"), "missing.cfg"),
        (("--model", "scan.npy"), "not a valid model"),
    ],
)
def test_refusals_write_nothing(cli, scan, tmp_path, command, arguments, message):
    status, _, err = cli(command, scan, "-o", "out", *arguments)
    assert (status, message in err) == (2, True), err
    assert [path.name for path in tmp_path.iterdir()] == [scan]


def test_the_input_is_never_the_output(cli, scan):
    status, _, err = cli("calibrate", scan, "-o", scan, "--energy", "10", "--overwrite")
    assert (status, "would overwrite" in err) == (2, True)


def test_the_sum_leaves_out_masked_and_broken_pixels_and_samples_a_large_map(monkeypatch):
    cube = np.random.default_rng(0).random((20, 30, 16))
    cube[3, 4, 5] = np.nan
    mask = np.indices((20, 30)).sum(axis=0) % 3 > 0
    monkeypatch.setattr(sums, "_WINDOW_BYTES", 7 * 16 * 8)
    found = sum_spectra.sum_spectra(cube, {"mask": mask})
    np.testing.assert_allclose(
        found.spectra[0], cube[mask & np.isfinite(cube).all(axis=2)].sum(axis=0)
    )

    monkeypatch.setattr(sums, "_MOST_VALUES", cube.size // 4)
    rows = np.eye(20)[:, None].repeat(30, axis=1)
    by_row = sum_spectra.sum_spectra(rows, {}).spectra[0]
    assert 0 < by_row.sum() <= 150
    assert by_row.reshape(4, 5).any(axis=1).all()
