"""A fit's `sigma` is its scatter, whatever has been done to the counts."""

import numpy as np
import pytest

from tests.ops.rough import assert_true, counted, model, rate, scan_file
from xrfmap import ops

SHAPE = (24, 24)
COUNTS = counted(rate(), SHAPE)


@pytest.mark.parametrize("method", ["weighted", "poisson"])
@pytest.mark.parametrize("unit", [1.0, 1 / 16, 37.3, 1e-9])
def test_of_counts_that_were_scaled(run, method, unit):
    spectra = (unit * COUNTS).astype(np.float32)
    fit = run(spectra, {"fit": ops.Fit(model(), method=method)}).dataset("fit")
    assert_true(fit, unit * 4000)
    assert fit.attrs["count_unit"] == pytest.approx(unit, rel=1e-3)
    assert fit.attrs["mean_chi2"] == pytest.approx(1, abs=0.05)


def test_of_detectors_that_were_scaled_differently(run, tmp_path):
    scan = scan_file(tmp_path / "scan.h5", [COUNTS / 16, counted(rate(), SHAPE, 1) / 4])
    assert_true(run(scan, {"fit": ops.Fit(model())}).dataset("fit"), 1250)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("step", [ops.Bin(1, 2, stat="mean"), ops.Normalize("max"), ops.Smooth(3)])
def test_of_spectra_that_a_step_has_changed(run, step, dtype):
    fit = run(COUNTS.astype(dtype), {"cube": step, "fit": ops.Fit(model(), input="cube")})
    inside = fit.dataset("fit").isel(y=slice(1, -1), x=slice(1, -1))
    assert_true(inside, inside["data"].sel(component="Fe_K").mean())
    assert inside["sigma"].attrs.get("correlated", False) == isinstance(step, ops.Smooth)


def test_smoothing_detects_nothing_that_is_absent(run_cpu):
    absent = ["Ti_K", "V_K", "Cr_K", "Ni_K", "Zn_K", "Ga_K"]
    step = ops.Fit(model([*model()["lines"], *absent]), input="cube")
    fit = run_cpu(COUNTS, {"cube": ops.Smooth(5), "fit": step}).dataset("fit")
    assert [name for name, verdict in fit.attrs["verdicts"].items() if verdict == "detected"] == [
        *model()["lines"],
        "elastic",
    ]
