"""Live and real times, as the programs that write each layout understand them."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.formats.test_layouts import A, B, bliss, pyxrf, xspress3
from tests.reading import by_detector, corrupt_chunk, counts, opened, summed, write

REAL = 0.1 + counts(2, 4, 5, seed=5) / 1000
FACTOR = 1 + counts(2, 4, 5, seed=6) / 100
CLOCK = 0.1 * np.arange(20)
FRAMES = np.stack([A, B], axis=2).reshape(20, 2, 16)
ATTRIBUTES = "entry/instrument/NDAttributes"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.h5"


def assert_times(source, live, real=REAL):
    for role, expected in (("live_time", live), ("real_time", real)):
        assert source.scaler(role).field.attrs == {"role": role, "units": "s"}
        assert_allclose(by_detector(source.scaler(role)), expected)


def test_the_live_time_of_a_raw_fly_scan_is_that_of_xrf_maps(real_data):
    raw = opened(real_data / "aps/2xfm_0011_2xfm3__0.h5", detectors=[0])
    with h5py.File(real_data / "aps/2xfm_0011.mda.h50") as file:
        expected = file["MAPS/Spectra/Elapsed_Livetime"][:, :9]
    assert_allclose(summed(raw.scaler("live_time")), expected, rtol=1e-6)


def test_a_pixel_without_counts_is_live_throughout(path):
    kept = np.full((2, 4, 5), 1000.0)
    kept[0, 1, 2] = 0
    contents = {"data_a": A.transpose(2, 0, 1), "data_b": B.transpose(2, 0, 1)}
    contents |= {"realtime": REAL, "livetime": 0.99 * REAL}
    contents |= {"inputcounts": kept * FACTOR, "ouputcounts": kept}
    source = opened(write(path, {f"MAPS_RAW/{key}": value for key, value in contents.items()}))
    assert_times(source, np.where(kept > 0, REAL / FACTOR, REAL))
    assert_allclose(by_detector(source.scaler("livetime")), 0.99 * REAL)


def test_larch_has_its_live_time_from_the_factor_and_its_gain_from_the_environment(path):
    contents = {
        "xrmmap/scalars/I0": REAL[0],
        "xrmmap/config/environ/name": [
            b"I0 Sensitivity",
            b"I0 Sensitivity Unit",
            b"I1 Sensitivity",
        ],
        "xrmmap/config/environ/address": [b"A1sens_num.VAL", b"A1sens_unit.VAL", b"A2sens_num.VAL"],
        "xrmmap/config/environ/value": [b"20", b"nA/V", b"5"],
    }
    for index, spectra in enumerate((A, B)):
        own = {"counts": spectra, "dtfactor": FACTOR[index]}
        own |= dict.fromkeys(("realtime", "livetime"), 1e6 * REAL[index])
        contents |= {f"xrmmap/mca{index + 1}/{key}": value for key, value in own.items()}
    source = opened(write(path, contents))
    assert_times(source, REAL / FACTOR)
    assert source.scaler("i0").field.attrs["gain"] == pytest.approx(5e7)


@pytest.mark.parametrize("leaf", ["data", "value"])
def test_the_timer_of_bliss_is_no_real_time(path, leaf):
    write(path, bliss() | {f"1.1/instrument/elapsed_time/{leaf}": CLOCK})
    source = opened(path)
    assert source.scaler_roles() == ("i0", "live_time")
    assert "role" not in source.scaler("elapsed_time").field.attrs
    own = {f"1.1/instrument/fx_det{i}/elapsed_time": REAL[i].ravel() for i in (0, 1)}
    assert_allclose(by_detector(opened(write(path, own)).scaler("real_time")), REAL)


@pytest.mark.parametrize("name", ["elapsed_time", "Seconds"])
@pytest.mark.parametrize(
    ("values", "is_time"),
    [
        (REAL[0], True),
        (np.full((4, 5), 0.1), True),
        (CLOCK.reshape(4, 5), False),
        (np.tile(CLOCK[1:6], (4, 1)), False),
        (1e9 + CLOCK, False),
    ],
)
def test_a_clock_is_told_from_durations(path, name, values, is_time):
    assert opened(write(path, {"data": A, name: values})).scaler_roles() == ("real_time",) * is_time


def test_a_clock_among_pyxrfs_scalers_yields_to_the_dwell(path):
    contents = pyxrf() | {
        "xrfmap/scalers/name": [b"elapsed_time"],
        "xrfmap/scalers/val": CLOCK.reshape(4, 5, 1),
        "xrfmap/scan_metadata@param_dwell": 0.05,
    }
    assert_array_equal(summed(opened(write(path, contents)).scaler("real_time")), 0.05)


@pytest.mark.parametrize("name", ["dwell", "Dwell_Time", "count_time", "exposure_time", "acq_time"])
@pytest.mark.parametrize("value", [50, np.full((4, 5), 50)])
def test_a_dwell_is_the_real_time(path, name, value):
    source = opened(write(path, {"data": A, name: value, f"{name}@units": "ms"}))
    assert source.scaler("real_time").field.attrs == {"role": "real_time", "units": "s"}
    assert_allclose(summed(source.scaler("real_time")), np.full((4, 5), 0.05))


def test_count_rates_give_the_dead_time_where_nothing_else_does(path):
    kept = np.moveaxis(1e4 * REAL, 0, 2)
    write(path, {"data": np.stack([A, B], 2), "ICR": kept * np.moveaxis(FACTOR, 0, 2), "OCR": kept})
    options = {"axes": "y,x,detector,channel"}
    assert_allclose(by_detector(opened(path, **options).scaler("dead_time_factor")), FACTOR)
    assert opened(write(path, {"live_time": kept}), **options).scaler_roles() == ("live_time",)


def attributes(**columns):
    return {
        f"{ATTRIBUTES}/CHAN{index + 1}{key}": values[index]
        for key, values in columns.items()
        for index in (0, 1)
    }


def after(first, values):
    return np.insert(values, 0, first, axis=-1 if values.ndim < 3 else 0)


TICKS, FACTORS = 80e6 * REAL.reshape(2, 20), FACTOR.reshape(2, 20)


@pytest.mark.parametrize("key", ["DTFactor", "DTFACTOR"])
def test_xspress3_has_its_times_from_the_clock(path, key):
    write(path, xspress3(FRAMES, ()) | attributes(SCA0=TICKS, **{key: FACTORS}))
    source = opened(path, shape="4x5")
    assert_array_equal(by_detector(source), [A, B])
    assert_times(source, REAL / FACTOR)


@pytest.mark.parametrize(("width", "ticks_an_event"), [({}, 6), ({"EventWidth": 0 * TICKS + 7}, 8)])
def test_xspress3_without_factors_has_them_from_its_events(path, width, ticks_an_event):
    dead = TICKS - TICKS / FACTORS
    columns = attributes(SCA0=TICKS, SCA1=dead / 4, SCA3=0.75 * dead / ticks_an_event, **width)
    assert_times(opened(write(path, xspress3(FRAMES, ()) | columns), shape="4x5"), REAL / FACTOR)


def test_corrected_xspress3_spectra_are_live_throughout(path):
    write(path, xspress3(FRAMES.astype("f8"), FACTORS) | attributes(SCA0=TICKS))
    assert_times(opened(path, shape="4x5"), REAL)


def test_the_frame_of_an_erase_is_no_pixel(path):
    stored = {"data": after(0, FRAMES), "chunks": (1, 2, 16), "compression": "gzip"}
    contents = xspress3(stored, after(1, FACTORS)) | attributes(SCA0=after(3, TICKS))
    write(path, contents | {"with": after(-1, CLOCK), "without": CLOCK})
    source = opened(path, shape="4x5")
    assert not source.warnings
    assert_array_equal(by_detector(source), [A, B])
    assert_times(source, REAL / FACTOR)
    for name in ("/with", "/without"):
        assert_array_equal(summed(source.scaler(name)).ravel(), CLOCK)
    corrupt_chunk(path, "entry/data/data", (8, 0, 0))
    lost = np.isnan(summed(opened(path, shape="4x5", skip_bad_chunks=True))).any(axis=2)
    assert np.flatnonzero(lost).tolist() == [7]


def test_an_erase_in_one_row_shifts_none(tmp_path):
    for y in range(4):
        frames, ticks = FRAMES[5 * y : 5 * y + 5], TICKS[:, 5 * y : 5 * y + 5]
        if y == 2:
            frames, ticks = after(0, frames), after(0, ticks)
        write(tmp_path / f"row_{y}.h5", xspress3(frames, ()) | attributes(SCA0=ticks))
    source = opened(tmp_path / "row_{row}.h5")
    assert_array_equal(by_detector(source), [A, B])
    assert_allclose(by_detector(source.scaler("real_time")), REAL)


@pytest.mark.parametrize("ticks", [0 * TICKS, TICKS * np.r_[0.3, np.ones(19)]])
def test_a_short_first_frame_or_a_dead_clock_loses_no_pixel(path, ticks):
    source = opened(write(path, xspress3(FRAMES, ()) | attributes(SCA0=ticks)), shape="4x5")
    assert_array_equal(by_detector(source), [A, B])
