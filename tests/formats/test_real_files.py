"""Measured maps, opened with no options."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.reading import by_detector, opened
from xrfmap import ops
from xrfmap.sources.info import describe

TOTAL = ops.Reduce("sum", over="channel")
RAW_MAPS = "aps/2xfm_0011_2xfm3__0.h5"


def pixl(file):
    return sum(file[f"det{name}/counts"][()].sum(axis=2) for name in "AB")


TOTALS = {
    "nsls2/scan2D_16411_1.h5": lambda f: f["xrfmap/detsum/counts"][()].sum(axis=2),
    "chess/citrus_leaves.dat.h5": lambda f: (
        f["entry_1/measurement/MCA/counts"][()].sum(axis=1, dtype="f8").reshape(11, 11)
    ),
    RAW_MAPS: lambda f: sum(f[f"MAPS_RAW/data_{name}"][()].sum(axis=0) for name in "abcd"),
    "aps/axo_standard.h5": lambda f: f["counts_per_detector"][()].sum(axis=(2, 3)),
    "diamond/testfluo2.nxs": lambda f: f["entry1/fluo_entry/data/data"][()].sum(axis=2),
    "diamond/i18_test_data.nxs": lambda f: f["entry1/xspress3/MCAs"][()].sum(axis=(2, 3)),
    "pixl/c303.h5": pixl,
    "pixl/mars_beaujeu.h5": pixl,
}


@pytest.mark.parametrize("name", TOTALS)
def test_total_counts(real_data, run, name):
    with h5py.File(real_data / name) as file:
        expected = TOTALS[name](file)
    result = run(real_data / name, {"total": TOTAL}, block=(16, 8))["total"]
    assert_allclose(result, expected, rtol=0 if expected.dtype.kind in "iu" else 1e-6)


def test_live_time_removes_the_stripe(real_data, run):
    result = run(
        real_data / RAW_MAPS, {"total": TOTAL, "rate": ops.Normalize(input="total", by="live_time")}
    )

    def stripe(image):
        return image[:, 0].mean() / image[:, 1:].mean()

    assert stripe(result["total"].values) > 2.2
    assert stripe(result["rate"].values) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "scaler", "dataset"),
    [
        ("nsls2/scan2D_16411_1.h5", "i0", "xrfmap/scalers/val"),
        ("chess/citrus_leaves.dat.h5", "i0", "entry_1/measurement/scalar_data/I0"),
        ("chess/citrus_leaves.dat.h5", "live_time", "entry_1/measurement/MCA/live"),
        ("aps/axo_standard.h5", "i0", "us_ic"),
        ("diamond/testfluo2.nxs", "i0", "entry1/fluo_entry/monitor/data"),
        ("diamond/i18_test_data.nxs", "i0", "entry1/raster_counterTimer01/I0"),
        (RAW_MAPS, "real_time", "MAPS_RAW/realtime"),
        ("chess/citrus_leaves.dat.h5", "real_time", "entry_1/measurement/scalar_data/seconds"),
    ],
)
def test_scalers(real_data, name, scaler, dataset):
    values = by_detector(opened(real_data / name).scaler(scaler), (16, 16))
    with h5py.File(real_data / name) as file:
        assert_array_equal(values.ravel(), file[dataset][()].ravel())


def test_detectors_keep_their_own_times_and_calibrations(real_data):
    axo = opened(real_data / "aps/axo_standard.h5", detectors=[3, 1])
    with h5py.File(real_data / "aps/axo_standard.h5") as file:
        expected = np.moveaxis(file["live_time"][()], 2, 0)[[3, 1]]
    assert_array_equal(by_detector(axo.scaler("live_time"), (16, 16)), expected)
    assert axo.field.coords["x"].units == "mm"
    detectors = opened(real_data / "pixl/mars_beaujeu.h5").field.detectors
    assert_allclose([each.calibration.gain for each in detectors], [0.007862, 0.007881])


def test_a_wrong_energy_axis_is_pointed_out(real_data):
    (warning,) = describe(opened(real_data / "diamond/testfluo2.nxs"))["warnings"]
    assert "well above the beam's 11 keV" in warning


@pytest.mark.parametrize(("name", "kev"), [("testfluo2.nxs", 11), ("i18_test_data.nxs", 13)])
def test_beam_energy(real_data, name, kev):
    assert opened(real_data / "diamond" / name).field.incident_energy == pytest.approx(kev)
