"""What a fit makes of the diffraction peaks that it finds."""

import numpy as np
import pytest

from tests.ops.rough import counted, model, peak, rate, scan_file
from xrfmap import ops

ROCK = {"Ca_K": 5000, "Fe_K": 9000, "Ni_K": 500}
TUBE = model(ROCK, incident_energy=None, tube={"anode": "Rh", "voltage": 28})


@pytest.mark.parametrize("method", ["weighted", "poisson"])
@pytest.mark.parametrize("kev", [7.5, 8.63], ids=["on nickel", "where zinc would be"])
def test_a_peak_in_one_detector_is_no_element(run, tmp_path, method, kev):
    crystal = np.zeros((16, 16), bool)
    crystal[5:7] = True
    expected = np.tile(rate(ROCK, 3000, scatter=0), (16, 16, 1))
    spectra = [
        counted(expected + 3000 * crystal[..., None] * peak(kev)),
        counted(0.7 * expected, seed=1),
    ]
    scan = scan_file(tmp_path / "scan.h5", spectra)
    fit = run(scan, {"fit": ops.Fit(TUBE, method=method)}, block=(6, 16)).dataset("fit")
    np.testing.assert_array_equal(fit["flags"], 4 * crystal)
    nickel = fit["data"].sel(component="Ni_K").values
    assert nickel[crystal].mean() == pytest.approx(850, rel=0.04)
    assert (fit.attrs["agrees"], fit.attrs["unfitted_peaks"]) == (True, [])
