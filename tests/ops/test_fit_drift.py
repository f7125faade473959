"""A fit follows the drift of each detector's energy scale, and nothing else."""

import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xrfmap
from tests.ops.rough import assert_true, counted, model, rate, scan_file
from xrfmap import ops
from xrfmap.errors import XrfmapWarning
from xrfmap.ops.fit import detectors

SHAPE = (24, 20)
ORE = {"Ti_K": 30000, "Fe_K": 50000, "Zn_K": 40000}
# Ba L lies beside Ti K, and Mn and Co beside Fe, so any shift shows as one of them.
MODEL = model(["Ti_K", "Ba_L", "Mn_K", "Fe_K", "Co_K", "Zn_K"])
FIT = {"fit": ops.Fit(MODEL)}
TIME = np.linspace(0, 1, SHAPE[0])
DRIFTS = {
    "gain": {"stretch": 0.997 + 0.006 * TIME},
    "warming up": {"stretch": 1 + 0.006 * np.exp(-5 * TIME)},
    "getting noisy": {"stretch": 1 - 0.005 * TIME**2, "noise": 0.12 + 0.015 * TIME**2},
    "offset": {"shift": 2 * np.sin(6 * TIME)},
    "jump": {"stretch": 1 + 0.004 * (TIME > 0.6), "shift": -0.5 * (TIME > 0.6)},
    "always off": {"stretch": 1.004 + 0 * TIME},
}


def drifting(scale, shape=SHAPE, seed=0):
    rows = [dict(zip(scale, values, strict=True)) for values in zip(*scale.values(), strict=True)]
    return counted(np.array([rate(ORE, **row) for row in rows])[:, None], shape, seed)


def assert_no_barium(fit, along="x"):
    ratio = fit["data"].sel(component="Ba_L").mean(along) / ORE["Ti_K"]
    assert np.abs(ratio).max() < 0.004
    assert fit.attrs["verdicts"]["Ba_L"] == "not detected"
    assert fit.attrs["agrees"]


@pytest.mark.parametrize("kind", DRIFTS)
def test_a_drift_is_followed_and_measured(run, kind):
    scale = {"stretch": 1, "shift": 0} | DRIFTS[kind]
    fit = run(drifting(DRIFTS[kind]), FIT, block=(5, 12)).dataset("fit").load()
    assert_no_barium(fit)
    assert_true(fit, ORE["Fe_K"])
    assert fit.attrs["mean_chi2"] == pytest.approx(1, abs=0.05)
    largest = np.abs((scale["stretch"] - 1) * 9.57 + 0.02 * scale["shift"]).max()
    assert fit.attrs["drift"] == pytest.approx(largest, rel=0.15)


@pytest.mark.parametrize("method", ["poisson", "nnls"])
def test_the_other_methods_follow_it_too(run, method):
    steps = {"fit": ops.Fit(MODEL, method=method, correct="drift")}
    rows = run(drifting(DRIFTS["gain"]), steps)["fit"].sel(component="Ba_L").mean("x")
    assert np.ptp(rows.values) < 0.006 * ORE["Ti_K"]


def test_each_detector_has_its_own(run, tmp_path):
    spectra = [drifting(DRIFTS["gain"]), drifting({"stretch": 1 - 0.004 * TIME}, seed=1)]
    fit = run(scan_file(tmp_path / "scan.h5", spectra), FIT).dataset("fit")
    assert_true(fit, 0, "Ba_L")
    assert fit.attrs["mean_chi2"] == pytest.approx(1, abs=0.05)


def test_keeping_the_columns_of_few_stretches_takes_less_memory_for_the_same_maps(
    run_cpu, tmp_path, monkeypatch
):
    spectra = [drifting(DRIFTS["gain"]), drifting(DRIFTS["offset"], seed=1)]
    scan = scan_file(tmp_path / "scan.h5", spectra)

    def fitted():
        tracemalloc.start()
        try:
            return run_cpu(scan, FIT, block=(4, 20))["fit"], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run_cpu(scan, FIT)  # imports and compiles
    usual, usual_peak = fitted()
    # As with hundreds of detectors.
    monkeypatch.setattr(detectors, "_STRETCHES_KEPT_IN_ALL", 1)
    sparing, peak = fitted()
    assert_array_equal(sparing, usual)
    assert peak < usual_peak


def test_a_scan_that_advanced_along_x_drifts_along_x(run, tmp_path):
    np.save(path := tmp_path / "scan.npy", drifting(DRIFTS["gain"]))
    assert_no_barium(run(path, FIT, axes="x,y,channel", block=(8, 8)).dataset("fit"), along="y")


def test_a_jump_in_a_tall_map_is_found_to_the_row(run_cpu):
    scale = {"stretch": np.where(np.arange(400) < 237, 1, 1.004)}
    fit = run_cpu(drifting(scale, (400, 8)), FIT).dataset("fit")
    assert np.abs(fit["data"].sel(component="Ba_L").mean("x")).max() < 0.01 * ORE["Ti_K"]


def test_it_is_followed_through_steps_that_move_the_spectra(run):
    steps = {
        "flipped": ops.Flip("y"),
        "binned": ops.Bin(2, 2, stat="mean", input="flipped"),
        "fit": ops.Fit(MODEL, input="binned"),
    }
    fit = run(drifting(DRIFTS["gain"]), steps, region={"y": [4, 20]}).dataset("fit")
    assert np.abs(fit["data"].sel(component="Ba_L").mean("x")).max() < 0.01 * ORE["Ti_K"]


def test_bright_particles_on_a_blank_film_show_it_and_garbage_does_not_hide_it(run_cpu):
    spectra, film = counted(rate({}, 30, scatter=15), (24, 30)), np.ones((24, 30), bool)
    spectra[:, :2], film[:, :2] = drifting(DRIFTS["gain"], (24, 2)), False
    spectra[3, 9], spectra[7, 9, 300], film[[3, 7], 9] = 2**32 - 1, 2**31, False
    fit = run_cpu(spectra, FIT, mask=film | (np.arange(30) < 2)).dataset("fit")
    assert np.abs(fit["data"].sel(component="Ba_L")[:, :2].mean("x")).max() < 0.02 * ORE["Ti_K"]


def test_a_range_that_ends_far_above_the_strong_peaks_reads_only_its_channels(run_cpu, tmp_path):
    light = {"Si_K": 60000, "S_K": 50000}
    rows = [rate(light, scatter=0, stretch=stretch) for stretch in 0.977 + 0.046 * TIME]
    step = ops.Fit(model([*light, "Ga_K"], range=(1, 9.6)))
    spectra = counted(np.array(rows)[:, None], SHAPE)
    path = scan_file(tmp_path / "scan.h5", spectra)
    assert np.abs(run_cpu(path, {"a": step}, block=(5, 7))["a"].sel(component="Ga_K")).max() < 30


def test_beyond_half_a_peak_width_the_fit_does_not_agree(run_cpu):
    spectra = drifting({"stretch": np.where(TIME < 0.9, 1, 1.02)})
    with pytest.warns(XrfmapWarning, match="DOES NOT MATCH"):
        assert not run_cpu(spectra, FIT).dataset("fit").attrs["agrees"]
    assert run_cpu(spectra, FIT, region={"y": [0, 20]}).dataset("fit").attrs["agrees"]


def with_tails(expected):
    tail = np.exp(-np.arange(40) / 8)
    return expected + 0.05 * np.correlate(expected, tail / tail.sum(), "full")[39:]


STEADY = {
    "uniform": lambda t: rate(ORE),
    "barium for titanium": lambda t: rate({"Ti_K": 3000 * (1 - t), "Ba_L": 4000 * t, "Fe_K": 900}),
    "an unlisted neighbour": lambda t: rate({"Ti_K": 3000, "V_K": 1000 * t, "Fe_K": 5000}),
    "two phases with tails": lambda t: with_tails(rate(ORE if t < 0.5 else {"Mn_K": 9000}, 9000)),
    "few counts": lambda t: rate({"Ti_K": 30 * (1 - t), "Ba_L": 40 * t}, 5, scatter=0),
}


@pytest.mark.parametrize("kind", STEADY)
@pytest.mark.filterwarnings("ignore:.*DOES NOT MATCH")
def test_a_change_of_composition_is_no_drift(run_cpu, kind):
    spectra = counted(np.array([STEADY[kind](t) for t in TIME])[:, None], SHAPE)
    found = run_cpu(spectra, FIT | {"raw": ops.Fit(MODEL, correct=False)})
    assert found.dataset("fit").attrs["drift"] == 0
    assert_array_equal(found["fit"], found["raw"])
    assert_array_equal(found["fit/sigma"], found["raw/sigma"])


@pytest.mark.filterwarnings("ignore::xrfmap.errors.XrfmapWarning")
def test_the_barium_of_c303_is_the_same_in_every_row(run, real_data):
    lines = "Mg, Al, Si, S, K, Ca, Ti, Cr, Mn, Fe, Co, Ni, Zn, Sr, Ba_L"
    rock = xrfmap.calibrate(real_data / "pixl/c303.h5", lines=lines, tube="Rh", energy=28).model
    rows = run(real_data / "pixl/c303.h5", {"fit": ops.Fit(rock)})["fit"].sum("x")
    assert np.ptp((rows.sel(component="Ba_L") / rows.sel(component="Ti_K")).values) < 0.06


class TestOneValueForAPixel:
    """Weights, continuum, drift and the typical exposure come from the whole scan."""

    @pytest.fixture(params=[(24, 20), (90, 40)], ids=["read whole", "sampled"])
    def scan(self, request, tmp_path):
        ny, nx = request.param
        phases = (ORE, 300), ({"Mn_K": 9000}, 30000)
        expected = [
            with_tails(rate(*phases[y >= ny // 2], stretch=1 + 0.003 * y / ny)) for y in range(ny)
        ]
        beam = np.linspace(1, 0.5, ny)[:, None] * np.ones(nx)
        spectra = counted(np.array(expected)[:, None] * beam[..., None])
        stored = {"data": spectra, "chunks": (1, nx, spectra.shape[2]), "compression": "gzip"}
        return scan_file(tmp_path / "scan.h5", stored, i0=beam)

    @pytest.mark.filterwarnings("ignore:.*DOES NOT MATCH")
    def test_whatever_the_region_or_mask(self, run, scan):
        steps = FIT | {
            "total": ops.Reduce("sum", over="channel"),
            "bright": ops.Threshold(value=60000, input="total"),
            "masked": ops.Fit(MODEL, mask="bright"),
            "flipped": ops.Flip("x"),
            "later": ops.Fit(MODEL, input="flipped"),
        }
        whole = run(scan, steps)
        part = run(scan, steps, region={"y": [3, 9]})
        kept = run(scan, FIT, mask=whole["bright"].values == 0)
        for name in ("fit", "fit/sigma", "later"):
            assert_allclose(part[name], whole[name][:, 3:9], rtol=1e-5, atol=0.05)
        either = np.where(whole["bright"].values > 0, whole["masked"], kept["fit"])
        assert_allclose(either, whole["fit"], rtol=1e-5, atol=0.05)

    @pytest.mark.filterwarnings("ignore:.*DOES NOT MATCH")
    def test_what_cannot_be_read_outside_the_region_is_skipped(self, run_cpu, scan):
        before = run_cpu(scan, FIT, region={"y": [0, 6]})["fit"].load()
        with h5py.File(scan, "r+") as file:
            for row in range(8, 12):
                file["data"].id.write_direct_chunk((row, 0, 0), b"not gzip")
        after = run_cpu(scan, FIT, region={"y": [0, 6]})
        assert_allclose(*(m.sel(component=list(ORE)) for m in (after["fit"], before)), rtol=0.01)
