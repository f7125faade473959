"""The options of `xrfmap fit` that choose among its corrections."""

import numpy as np
import pytest
import yaml

import xrfmap
from tests.ops import rough
from tests.reading import write

BEAM = np.linspace(1.3, 0.7, 8)[:, None] * np.ones(8)


@pytest.fixture
def fit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(rough.model()))

    def fit(*options, model="model.yaml"):
        status, _, err = cli(
            "fit", "scan.h5", "-o", "out.zarr", "--model", model, "--device", "cpu", *options
        )
        assert status == 0, err
        return xrfmap.open("out.zarr")

    return fit


@pytest.mark.parametrize(
    ("options", "corrected"),
    [
        ([], True),
        (["--correct", "false"], False),
        (["--correct", "drift, I0"], True),
        (["--method", "nnls"], False),
        (["--method", "nnls", "--correct", "true"], True),
    ],
)
def test_correct(fit, options, corrected):
    rough.scan_file("scan.h5", rough.counted(BEAM[..., None] * rough.rate()), i0=BEAM)
    rows = fit(*options)["elements"].sel(component="Fe_K").mean("x")
    np.testing.assert_allclose(rows, 4000 * (1 if corrected else BEAM[:, 0]), rtol=0.03)


def test_energy_and_range_override_the_scan_and_the_model(fit):
    spectra = rough.counted(rough.rate(beam=11), (8, 8))
    stated = "xrfmap/scan_metadata@instrument_mono_incident_energy"
    write("scan.h5", {"xrfmap/detsum/counts": spectra, stated: 9.5})
    result = fit("--energy", "11", "--range", "3,11.5")
    assert result.attrs["resolved"]["elements"]["model"]["incident_energy"] == 11
    assert result.dataset("elements").attrs["channels"] == [150, 576]


@pytest.mark.parametrize("options", [[], ["--range", "3,11"]])
@pytest.mark.parametrize("pair_energy", [3.58, 2.96])
def test_the_spectrum_tells_which_widths_a_maps_file_was_tuned_for(
    fit, tmp_path, pair_energy, options
):
    keys = {
        "CAL_OFFSET_[E_OFFSET]": 0,
        "CAL_SLOPE_[E_LINEAR]": rough.GAIN,
        "FWHM_OFFSET": 0.12,
        "FWHM_FANOPRIME": 0.00385 * 0.114 / pair_energy,
        "COHERENT_SCT_ENERGY": rough.BEAM,
        "ELEMENTS_TO_FIT": "Fe, Co",
    }
    (tmp_path / "maps.txt").write_text("".join(f"{key}: {value}\n" for key, value in keys.items()))
    rough.scan_file("scan.h5", rough.counted(rough.rate({"Fe_K": 40000, "Co_K": 200}), (8, 8)))
    cobalt = fit(*options, model="maps.txt")["elements"].sel(component="Co_K")
    assert float(cobalt.mean()) == pytest.approx(200, abs=30)
