"""What `calibrate` and `fit` take from a file's own scale and beam, and from a model without."""

import numpy as np
import pytest

import xrfmap
from tests.physics.spectra import sum_spectrum
from xrfmap.errors import XrfmapWarning
from xrfmap.physics.calibration.procedure import calibrate
from xrfmap.physics.columns import design
from xrfmap.physics.model import Model
from xrfmap.physics.reading import load_model

COUNTS = {"Ca_K": 1e5, "Fe_K": 2e5, "Zn_K": 1e5}
SPECTRUM = sum_spectrum(COUNTS, 12, 0.03, channels=512, crystal="", scatter=0.5)
PYMCA = """[detector]
zero = 0.0
gain = 1.0
noise = 0.2
fano = 0.114
[peaks]
Ca = K
Fe = K
Zn = K
[fit]
energy = 12
scatterflag = 1
"""


def gsecars(path, gain, energy):
    beam = f'ENVIRONMENT: E.VAL="{energy}" (Mono Energy)'
    rows = "\n".join(map(str, SPECTRUM))
    path.write_text(f"ELEMENTS: 1\nCAL_OFFSET: 0\nCAL_SLOPE: {gain}\n{beam}\nDATA:\n{rows}\n")
    return path


def test_a_stored_scale_that_the_peaks_agree_with_is_kept(tmp_path):
    model = xrfmap.calibrate(gsecars(tmp_path / "a.mca", 0.03, 12000)).model
    assert (model.calibration.offset, model.calibration.gain) == (0, 0.03)
    assert (model.lines, model.incident_energy) == (tuple(COUNTS), 12)


def test_a_stored_scale_that_is_a_little_off_is_refined():
    start = Model(lines=(), incident_energy=12, calibration={"gain": 0.03006})
    assert calibrate(SPECTRUM, start).model.calibration.gain == pytest.approx(0.03, rel=5e-4)


def test_a_stored_beam_yields_to_the_scatter(tmp_path):
    with pytest.warns(XrfmapWarning, match="from its scatter, as 1[12].* not the input's 35"):
        model = xrfmap.calibrate(gsecars(tmp_path / "a.mca", 0.03, 35000)).model
    assert model.lines == tuple(COUNTS)
    assert model.incident_energy + model.scatter_shift == pytest.approx(12, abs=0.03)


def test_a_wrong_energy_costs_neither_the_scale_nor_the_elements(tmp_path):
    with pytest.warns(XrfmapWarning, match="scatter lies at 12 keV, not at the beam's 20"):
        model = xrfmap.calibrate(gsecars(tmp_path / "a.mca", 0.03, 12000), energy=20).model
    assert (model.lines, model.calibration.gain) == (tuple(COUNTS), pytest.approx(0.03, rel=1e-3))


def test_a_model_whose_gain_is_1_gets_its_scale_from_the_peaks(tmp_path, run_cpu):
    (model := tmp_path / "fit.cfg").write_text(PYMCA)
    found = xrfmap.calibrate(SPECTRUM, model=model)
    assert found.model.calibration.gain == pytest.approx(0.03, rel=1e-3)
    assert not found.model.uncalibrated

    # The file's own scale is wrong, and is not what the model falls back on.
    path = gsecars(tmp_path / "a.mca", 0.02, 12000)
    step = run_cpu(path, {"elements": xrfmap.ops.Fit(model)})
    command = xrfmap.fit(path, tmp_path / "a.zarr", model=model, device="cpu", progress=False)
    for result in (step, command):
        areas = result["elements"].sel(component=list(COUNTS)).values.ravel()
        np.testing.assert_allclose(areas, list(COUNTS.values()), rtol=0.02)
    assert command["spectrum"]["energy"][400] == pytest.approx(12, abs=0.02)


def test_a_spectrum_that_starts_above_channel_0_is_fitted_in_its_channels(tmp_path, run_cpu):
    rows = (f"{channel},{count}" for channel, count in enumerate(SPECTRUM) if channel >= 100)
    (path := tmp_path / "a.csv").write_text("\n".join(rows))
    model = xrfmap.calibrate(path, energy=12).model
    assert (model.calibration.offset, model.calibration.gain) == pytest.approx((0, 0.03), abs=3e-3)
    areas = run_cpu(path, {"fit": xrfmap.ops.Fit(model)})["fit"].sel(component=list(COUNTS))
    np.testing.assert_allclose(areas.values.ravel(), list(COUNTS.values()), rtol=0.02)


def test_a_gain_of_1_with_a_unit_is_a_scale():
    assert Model(lines=(), calibration={"gain": "1 eV"}).calibration.gain == 0.001


@pytest.mark.filterwarnings("ignore::xrfmap.XrfmapWarning")
def test_the_m_subshells_of_a_pymca_file_are_fitted_apart(tmp_path):
    text = PYMCA.replace("gain = 1.0", "gain = 0.01").replace("Ca = K", "Pb = M1, M2, M3, M4, M5")
    (path := tmp_path / "fit.cfg").write_text(text)
    found = design(load_model(path)[0], 1024)
    tops = dict(zip(found.names, found.matrix.argmax(axis=0) + found.channels[0], strict=True))
    # Lead's Ma is at 2.345 keV, Mb at 2.443 and Mg at 2.653.
    assert [tops[f"Pb_M{n}"] for n in (5, 4, 3)] == pytest.approx([234.5, 244.3, 265.3], abs=1.5)


def test_a_measured_spectrum_keeps_its_scale(real_data):
    model = xrfmap.calibrate(real_data / "larch/xrf_spectra.mca").model
    assert model.calibration.gain == pytest.approx(0.0139, rel=1e-4)
    assert model.lines == ("Fe_K", "Cu_K", "Pt_L")


def test_a_measured_film_shows_its_elements_although_its_header_has_another_beam(real_data):
    with pytest.warns(XrfmapWarning, match="as 12.5 keV, not the input's 35"):
        model = xrfmap.calibrate(real_data / "larch/srm1832.mca").model
    film = {"Ca_K", "V_K", "Mn_K", "Co_K", "Cu_K"}
    assert film <= set(model.lines) <= film | {"Cl_K", "Ar_K", "Fe_K", "Ni_K", "Zn_K", "W_L"}
    assert len(model.detectors) == 4
