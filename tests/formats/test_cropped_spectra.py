"""Spectra that begin above channel 0, while calibrations count from there."""

import h5py
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import xrfmap
from tests.reading import by_detector, counts, opened, write
from xrfmap import ops
from xrfmap.errors import InputError
from xrfmap.physics.model import Model
from xrfmap.sources.info import describe

FIRST, TERMS = 400, [0.02, 0.01, 2e-8]
NUMBERS = np.arange(FIRST, 1400)
ENERGIES = np.polynomial.polynomial.polyval(NUMBERS, TERMS)
SCALE = dict(zip(("offset", "gain", "quadratic"), TERMS, strict=True))
AREAS = {"Fe_K": 4000, "Zn_K": 1500}
KEYS = {"lines": list(AREAS), "incident_energy": 12}
# The keV and the share of each line, from the tables.
LINES = {
    "Fe_K": {6.4039: 0.583, 6.3909: 0.298, 7.058: 0.119},
    "Zn_K": {8.6389: 0.580, 8.6158: 0.299, 9.572: 0.121},
    "elastic": {12.0: 1.0},
}


def spectra():
    expected = 0.4 * np.exp(-ENERGIES / 9)
    for name, area in (AREAS | {"elastic": 600}).items():
        for kev, share in LINES[name].items():
            peak = np.exp(-0.5 * (ENERGIES - kev) ** 2 / ((0.12 / 2.355) ** 2 + 4.39e-4 * kev))
            expected = expected + area * share * peak / peak.sum()
    return np.random.default_rng(0).poisson(expected, (6, 8, len(NUMBERS))).astype("u2")


SPECTRA = spectra()
LIST = SPECTRA.reshape(48, -1)


def beside(group, terms=TERMS):
    return {f"{group}/channels": NUMBERS, f"{group}/calibration": terms}


def pymca(data=SPECTRA, meaning="spectrum", number=0):
    group = f"stack/instrument/detector_{number:02}"
    return beside(group) | {
        f"{group}/data": data,
        f"{group}/data@interpretation": meaning,
        f"stack/measurement/detector_{number:02}": h5py.SoftLink(f"/{group}/data"),
        "stack/measurement@NX_class": "NXdata",
        "stack/measurement@signal": "detector_00",
        "stack@default": "measurement",
    }


NXDATA = {"e/data@NX_class": "NXdata", "e/data@signal": "data"}
PLAIN = {"mca/data": SPECTRA} | beside("mca")
FILES = {
    "plain": PLAIN,
    "an attribute": {"data": SPECTRA, "data@calibration": TERMS, "channels": NUMBERS * 1.0},
    "energies": {"data": SPECTRA, "energy": ENERGIES, "channel": NUMBERS},
    "PyMca": pymca(),
    "PyMca's images": pymca(SPECTRA.transpose(2, 0, 1), "image"),
    "SPEC through silx": beside("1.1/instrument/mca_0")
    | {"1.1/instrument/mca_0/data": LIST, "1.1/title": "mesh x 0 1 7 y 0 1 5 0.1"},
    "Praxes": {
        "e/measurement/MCA/counts": LIST,
        "e/measurement/MCA/channels": NUMBERS,
        "e/measurement/MCA@calibration": str(tuple(TERMS)),
        "e@acquisition_shape": "(6, 8)",
    },
    "a NeXus axis": NXDATA
    | {"e/data/data": SPECTRA, "e/data/bin": NUMBERS, "e/data/calibration": TERMS}
    | {"e/data@axes": ["y", "x", "bin"]},
    "a NeXus link": beside("e/instrument/sdd")
    | {"e/instrument/sdd/data": SPECTRA, "e/data/data": h5py.SoftLink("/e/instrument/sdd/data")}
    | NXDATA,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.h5"


def assert_areas(maps, factor=1):
    for name, area in AREAS.items():
        assert float(maps.sel(component=name).mean()) == pytest.approx(factor * area, rel=0.015)


@pytest.mark.parametrize("layout", FILES)
def test_each_channel_has_its_energy(path, layout):
    source = opened(write(path, FILES[layout]))
    assert_array_equal(by_detector(source), [SPECTRA])
    assert_allclose(source.field.calibration.energy(np.arange(len(NUMBERS))), ENERGIES)
    told = describe(source)
    assert (told["first_channel"], told["scalers"]) == (FIRST, {})
    assert told["calibration"] == pytest.approx(SCALE)


def test_channels_in_steps_of_two_have_their_energies(path):
    contents = {"data": SPECTRA[..., ::2], "channels": NUMBERS[::2], "calibration": TERMS}
    scale = opened(write(path, contents)).field.calibration
    assert_allclose(scale.energy(np.arange(500)), ENERGIES[::2])


@pytest.mark.parametrize("terms", [[0, 1, 0], TERMS[::-1], [1, 2, 3, 4]])
def test_other_numbers_are_no_calibration(path, terms):
    assert opened(write(path, PLAIN | beside("mca", terms))).field.calibration is None


def test_every_step_counts_a_calibration_from_channel_0(path, run_cpu):
    model = Model(**KEYS, calibration=SCALE, channels=(100, 1260))
    steps = {
        "own": ops.Fit(model=Model(**KEYS)),
        "given": ops.Fit(model=model),
        "spectrum": ops.Reduce(stat="sum", over="pixels", calibration=SCALE),
        "window": ops.Roi(kev={"Fe": (6.2, 6.6)}, calibration=SCALE),
        "binned": ops.Bin(y=2, x=2),
        "later": ops.Fit(input="binned", model=model),
    }
    result = run_cpu(write(path, PLAIN), steps)
    assert_areas(result["own"])
    assert_areas(result["given"])
    assert_areas(result["later"], 4)
    assert_allclose(result["spectrum"]["energy"], ENERGIES)
    assert float(result["window"].mean()) == pytest.approx(0.881 * 4000, rel=0.02)
    again = run_cpu(f"{result.path}::/binned", {"fit": ops.Fit(model=model)})
    assert_areas(again["fit"], 4)


@pytest.mark.parametrize("terms", [TERMS, [0, 1, 0]], ids=["calibrated", "not calibrated"])
def test_calibrate_gives_a_model_for_the_whole_detector(path, terms, run_cpu):
    model = xrfmap.calibrate(write(path, PLAIN | beside("mca", terms)), energy=12).model
    assert model.lines == tuple(AREAS)
    assert_allclose(model.calibration.calibration().energy(NUMBERS), ENERGIES, atol=0.01)
    assert_areas(run_cpu(path, {"fit": ops.Fit(model=model)})["fit"])


def test_xarray_keeps_the_numbers_of_the_channels(tmp_path, run_cpu):
    cube = xarray.DataArray(SPECTRA, {"channel": NUMBERS}, ("y", "x", "channel"), name="counts")
    cube.to_zarr(tmp_path / "scan.zarr", consolidated=False)
    found = xrfmap.calibrate(cube.sum(["y", "x"]), energy=12, lines=list(AREAS))
    assert found.counts["Fe_K"] == pytest.approx(48 * 4000, rel=0.015)
    assert_allclose(found.model.calibration.calibration().energy(NUMBERS), ENERGIES, atol=0.01)
    for source in (cube, tmp_path / "scan.zarr"):
        assert_areas(run_cpu(source, {"fit": ops.Fit(model=found.model)})["fit"])


def test_a_model_whose_channels_were_cropped_away_is_refused(path, run_cpu):
    model = Model(**KEYS, calibration=SCALE, channels=(100, 300))
    with pytest.raises(InputError, match="before the input's first channel, 400"):
        run_cpu(write(path, PLAIN), {"fit": ops.Fit(model=model)})


def test_pymcas_detectors_are_all_read_with_their_times(path):
    live = counts(2, 6, 8, dtype="f4")
    contents = pymca() | pymca(2 * SPECTRA, number=1)
    contents |= {f"stack/instrument/detector_0{n}/live_time": live[n].ravel() for n in (0, 1)}
    contents |= {"stack/instrument/detector_00/map/dim1": 5 + 0.5 * np.arange(8)}
    source = opened(write(path, contents))
    assert_array_equal(by_detector(source), [SPECTRA, 2 * SPECTRA])
    assert_array_equal(by_detector(source.scaler("live_time")), live)
    assert_array_equal(source.field.coords["x"].values, 5 + 0.5 * np.arange(8))


def test_detectors_that_were_cropped_differently_are_not_added(path):
    contents = {"det1/data": SPECTRA, "det2/data": SPECTRA, "det2/channels": NUMBERS}
    with pytest.raises(InputError, match=r"several datasets(?s:.*)--dataset"):
        opened(write(path, contents))
    assert opened(path, dataset="det2/data").field.first_channel == FIRST
