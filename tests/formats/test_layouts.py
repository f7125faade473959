"""Each facility's layout, built as its programs write it."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.reading import by_detector, counts, opened, snaked, summed, write
from xrfmap.errors import InputError
from xrfmap.fields import STACK, Calibration
from xrfmap.sources.info import describe

A, B = counts(4, 5, 16, seed=1), counts(4, 5, 16, seed=2)
I0, LIVE = counts(4, 5, dtype="f8", seed=3), counts(2, 4, 5, dtype="f8", seed=4)
Y, X = np.meshgrid(10 + 0.5 * np.arange(4), -1 + 0.25 * np.arange(5), indexing="ij")
FIRST = A.transpose(2, 0, 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.h5"


def assert_placed(source, units=""):
    assert_allclose(source.field.coords["y"].values, Y[:, 0])
    assert_allclose(source.field.coords["x"].values, X[0])
    assert source.field.coords["x"].units == units
    assert_allclose(summed(source.scaler("position_y")), Y)
    assert_allclose(summed(source.scaler("position_x")), X)


def pyxrf(names=(b"x_pos", b"y_pos"), positions=(X, Y)):
    return {
        "xrfmap/detsum/counts": A + B,
        "xrfmap/det1/counts": A,
        "xrfmap/det2/counts": B,
        "xrfmap/detsum/xrf_fit": LIVE,
        "xrfmap/detsum/xrf_fit_name": [b"Fe_K", b"Cu_K"],
        "xrfmap/scalers/name": [b"time", b"i0"],
        "xrfmap/scalers/val": np.dstack([LIVE[0], I0]),
        "xrfmap/positions/name": list(names),
        "xrfmap/positions/pos": np.array(positions),
        "xrfmap/scan_metadata@instrument_mono_incident_energy": 12.5,
        "xrfmap/scan_metadata@param_snake": 1,
    }


def test_pyxrf(path):
    source = opened(write(path, pyxrf()))
    assert_array_equal(summed(source), A + B)
    assert_array_equal(summed(source.scaler("i0")), I0)
    assert source.field.incident_energy == 12.5
    assert_array_equal(summed(opened(path, detectors=[1])), B)
    assert_array_equal(by_detector(opened(path, detectors="all")), [A, B])
    for one in (opened(f"{path}::/xrfmap/det2/counts"), opened(f"{path}::xrfmap/det2")):
        assert_array_equal(summed(one), B)
        assert_array_equal(summed(one.scaler("I0")), I0)
    with pytest.raises(InputError, match=r"no detector 2: .* numbered 0 to 1"):
        opened(path, detectors=[2])


@pytest.mark.parametrize(
    ("names", "positions"),
    [
        ((b"x_pos", b"y_pos"), (X, Y)),
        ((b"y_pos", b"x_pos"), (Y, X)),
        ((b"x_pos", b"y_pos"), (Y, X)),
        ((b"stage_z", b"theta"), (Y, X)),
    ],
)
def test_positions_go_by_how_they_move_not_by_name(path, names, positions):
    assert_placed(opened(write(path, pyxrf(names, positions))))


def test_an_earlier_fit_is_never_taken_for_spectra(path):
    write(path, {name: value for name, value in pyxrf().items() if "counts" not in name})
    with pytest.raises(InputError, match="no map of spectra"):
        opened(path)
    fit = opened(f"{path}::/xrfmap/detsum/xrf_fit")
    assert fit.field.dims == STACK
    assert fit.field.coords["component"].values.tolist() == ["Fe_K", "Cu_K"]
    assert_array_equal(summed(fit), LIVE)


MAPS_V9 = {
    "MAPS/mca_arr": {"data": FIRST, "chunks": (16, 1, 1), "compression": "gzip"},
    "MAPS/energy_calib": [0.01, 0.02, 1e-7],
    "MAPS/scalers": np.array([LIVE[0], I0]),
    "MAPS/scaler_names": [b"ELT1", b"US_IC"],
    "MAPS/x_axis": X[0],
    "MAPS/y_axis": Y[:, 0],
    "MAPS/XRF_fits": LIVE,
}
MAPS_V10 = {
    "MAPS/Spectra/mca_arr": {"data": FIRST, "chunks": (16, 1, 1), "compression": "gzip"},
    "MAPS/Spectra/Energy_Calibration": [0.01, 0.02, 1e-7],
    "MAPS/Spectra/Elapsed_Livetime": LIVE[0],
    "MAPS/Scalers/Values": np.array([LIVE[1], I0]),
    "MAPS/Scalers/Names": [b"DS_IC", b"US_IC"],
    "MAPS/Scan/x_axis": X,
    "MAPS/Scan/y_axis": Y,
    "MAPS/XRF_Analyzed/NNLS/Counts_Per_Sec": LIVE,
}


@pytest.mark.parametrize(
    "contents", [MAPS_V9, MAPS_V10, MAPS_V9 | MAPS_V10 | {"MAPS/mca_arr": FIRST * 0}]
)
def test_maps(tmp_path, contents):
    source = opened(write(tmp_path / "scan.mda.h50", contents))
    assert_array_equal(summed(source), A)
    assert source.field.calibration == Calibration(0.01, 0.02, 1e-7)
    assert_array_equal(summed(source.scaler("i0")), I0)
    assert_array_equal(summed(source.scaler("live_time")), LIVE[0])
    assert_placed(source, "mm")


def test_raw_maps_keeps_each_detectors_own_times(path):
    times = np.array([LIVE[0], I0, LIVE[1]])
    spectra = {"MAPS_RAW/data_a": FIRST, "MAPS_RAW/data_c": B.transpose(2, 0, 1)}
    rates = {"MAPS_RAW/inputcounts": 3 * times, "MAPS_RAW/ouputcounts": 2 * times}
    source = opened(write(path, spectra | rates | {"MAPS_RAW/livetime": times}))
    assert_array_equal(by_detector(source), [A, B])
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE)
    assert source.scaler("live_time").field.detectors == source.field.detectors
    assert (by_detector(source.scaler("dead_time_factor")) == 1.5).all()
    assert_array_equal(by_detector(opened(path, detectors=[1]).scaler("live_time")), LIVE[1:])


@pytest.mark.parametrize(("root", "det"), [("xrmmap", "mca"), ("xrfmap", "mca"), ("xrfmap", "det")])
@pytest.mark.parametrize("last_row", [3, "3"])
def test_larch(path, root, det, last_row):
    def ahead(values):
        return np.concatenate([values, np.zeros_like(values)])

    contents = {f"{root}/scalars/I0": ahead(I0), f"{root}@Last_Row": last_row}
    contents[f"{root}/positions/pos"] = ahead(np.dstack([X, Y, I0]))
    for name, spectra, slope, factor in (
        ("sum", A + B, 0.01, I0),
        (1, A, 0.011, LIVE[0]),
        (2, B, 0.012, LIVE[1]),
    ):
        group = f"{root}/{det}{name}"
        contents |= {
            f"{group}/counts": ahead(spectra),
            f"{group}/dtfactor": ahead(factor),
            f"{group}/livetime": ahead(factor * 1e6),
            f"{group}/energy": slope * np.arange(16),
            f"{group}/energy@cal_offset": -0.1,
            f"{group}/energy@cal_slope": slope,
        }
    source = opened(write(path, contents))
    assert (describe(source)["layout"], source.warnings) == ("Larch", ())
    assert_array_equal(summed(source), A + B)
    assert source.field.calibration == Calibration(-0.1, 0.01)
    for name in ("i0", "dead_time_factor", "live_time"):
        assert_allclose(summed(source.scaler(name)), I0)
    assert_placed(source, "mm")
    apart = opened(path, detectors=[1, 0])
    assert [detector.calibration.gain for detector in apart.field.detectors] == [0.012, 0.011]
    assert_array_equal(by_detector(apart.scaler("dead_time_factor")), LIVE[::-1])


def bliss(entry="1.1", snake=False, points=20):
    def flat(grid):
        return (snaked(grid) if snake else grid.reshape(20, *grid.shape[2:]))[:points]

    contents = {f"{entry}/instrument/i0/data": flat(I0)}
    for name, spectra, live in (("fx_det0", A, LIVE[0]), ("fx_det1", B, LIVE[1])):
        group = f"{entry}/instrument/{name}"
        contents[f"{group}/spectrum"] = {
            "data": flat(spectra),
            "chunks": (3, 16),
            "compression": "gzip",
        }
        contents[f"{group}/data"] = h5py.SoftLink(f"/{group}/spectrum")
        contents[f"{group}/live_time"] = flat(live)
    for name, position in (("sampy", X), ("sampz", Y)):
        contents[f"{entry}/instrument/{name}/value"] = flat(position)
        contents[f"{entry}/instrument/{name}/value@units"] = "mm"
    return contents


FSCAN = {f"1.1/instrument/fscan_parameters/{k}_npoints": n for k, n in (("slow", 4), ("fast", 5))}
TITLE = {"1.1/title": "amesh sampy -1 0 4 sampz 10 11.5 3 0.1"}


@pytest.mark.parametrize("snake", [False, True])
@pytest.mark.parametrize("declared", [FSCAN, TITLE, {}], ids=["fscan", "title", "motors"])
def test_bliss(path, declared, snake):
    source = opened(write(path, bliss(snake=snake) | declared))
    assert source.warnings == ()
    assert_array_equal(by_detector(source), [A, B])
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE)
    assert_array_equal(summed(source.scaler("i0")), I0)
    assert_placed(source, "mm")


def test_an_aborted_bliss_scan_ends_with_its_shortest_detector(path):
    contents = bliss(snake=True, points=18) | TITLE
    contents["1.1/instrument/fx_det1/spectrum"] = snaked(B)[:17]
    source = opened(write(path, contents))
    expected = (A + B).astype(float)
    expected[3, :3] = np.nan
    assert_array_equal(summed(source), expected)
    assert "17 of the 20 points" in source.warnings[0]
    assert_allclose(source.field.coords["y"].values, Y[:, 0])


def test_bliss_entries_are_chosen_by_name(path):
    write(path, bliss("1.1") | bliss("2.1", points=10))
    with pytest.raises(
        InputError, match=r"(?s)/1\.1/instrument +\(20, 16\).*/2\.1/instrument +\(10, 16\)"
    ):
        opened(path)
    for name in ("/2.1", "/2.1/instrument"):
        assert_array_equal(summed(opened(path, dataset=name)), (A + B)[:2])
    one = opened(path, dataset="/1.1/instrument/fx_det1/data")
    assert_array_equal(summed(one), B)
    assert_array_equal(summed(one.scaler("live_time")), LIVE[1])


def nxdata(values, axes, group="entry/data"):
    return {
        f"{group}/counts": values,
        f"{group}@NX_class": np.bytes_("NXdata"),
        f"{group}@signal": np.bytes_("counts"),
        f"{group}@axes": np.array(axes, dtype="S"),
    }


@pytest.mark.parametrize(
    ("values", "axes"),
    [
        (A + B, ["y", "x", "energy"]),
        ((A + B).transpose(2, 0, 1), ["energy", "y", "x"]),
        ((A + B).transpose(1, 0, 2), ["x", "y", "energy"]),
        (np.stack([A, B], axis=2), ["y", "x", ".", "energy"]),
    ],
)
def test_nexus(path, values, axes):
    contents = nxdata(values, axes) | {
        "entry/data/y": Y[:, 0],
        "entry/data/x": X[0],
        "entry/data/x@units": np.bytes_("um"),
        "entry/data/energy": 30 + 10.0 * np.arange(16),
        "entry/data/energy@units": "eV",
        "entry/monitor/data": I0.T if axes[0] == "x" else I0,
        "entry/monitor@NX_class": "NXmonitor",
        "entry/instrument/monochromator/energy": 12000,
    }
    source = opened(write(path, contents))
    assert_array_equal(summed(source), A + B)
    assert source.field.calibration == Calibration(0.03, 0.01)
    assert source.field.incident_energy == 12
    assert_array_equal(summed(source.scaler("i0")), I0)
    assert_placed(source, "um")


def test_nexus_default_decides_and_processed_data_does_not_compete(path):
    write(path, nxdata(A, ["y", "x", "."]) | nxdata(B, ["y", "x", "."], "entry/run/maps"))
    with pytest.raises(InputError, match="several datasets"):
        opened(path)
    write(path, {"entry/run@NX_class": "NXprocess"})
    assert_array_equal(summed(opened(path)), A)
    write(path, nxdata(B, ["y", "x", "."], "second/data"))
    write(path, {"/@default": np.bytes_("second"), "second@default": "data"})
    assert_array_equal(summed(opened(path)), B)


def test_nexus_list_of_points(path):
    contents = nxdata(snaked(A), ["sy", "energy"]) | {
        "entry/data/sy": snaked(Y),
        "entry/data/sx": snaked(X),
        "entry/data@sx_indices": 0,
    }
    source = opened(write(path, contents))
    assert_array_equal(summed(source), A)
    assert_placed(source)


@pytest.mark.parametrize("axes", [["energy", "y", "x", "."], ["y", "x", "dcm_energy", "."]])
def test_an_energy_scan_is_not_summed_as_detectors(path, axes):
    with pytest.raises(InputError, match="4 dimensions"):
        opened(write(path, nxdata(counts(3, 4, 5, 16), axes)))


def xspress3(frames, factors, attributes="entry/instrument/NDAttributes"):
    return {
        "entry/instrument/detector/data": frames,
        "entry/data/data": h5py.SoftLink("/entry/instrument/detector/data"),
        **{f"{attributes}/CHAN{n + 1}DTFactor": factor for n, factor in enumerate(factors)},
    }


@pytest.mark.parametrize("attributes", ["entry/instrument", "entry/instrument/detector"])
@pytest.mark.parametrize("dtype", ["u4", "f8"])
def test_xspress3(path, attributes, dtype):
    frames = np.stack([A, B], axis=2).reshape(20, 2, 16).astype(dtype)
    write(path, xspress3(frames, LIVE.reshape(2, 20), f"{attributes}/NDAttributes"))
    with pytest.raises(InputError, match=r"list of 20 points.*`shape"):
        opened(path)
    source = opened(path, shape="4x5")
    assert_array_equal(by_detector(source), [A, B])
    factors = by_detector(source.scaler("dead_time_factor"))
    assert_array_equal(factors, LIVE if dtype == "u4" else np.ones((1, 4, 5)))


def test_xspress3_rows_with_one_lost(tmp_path):
    for number, y in ((8, 0), (9, 1), (11, 3)):
        step = -1 if y % 2 else 1
        frames = np.stack([A[y], B[y]], axis=1)[::step]
        write(
            tmp_path / f"row_{number}.h5",
            xspress3(frames, LIVE[:, y, ::step]) | {"i0": I0[y, ::step]},
        )
    source = opened(tmp_path / "row_{row}.h5", snake=True, detectors=[1])
    lost = np.where(np.arange(4) == 2, np.nan, 1)[:, None]
    assert_array_equal(summed(source), B * lost[..., None])
    assert_array_equal(summed(source.scaler("dead_time_factor")), LIVE[1] * lost)
    assert_array_equal(summed(source.scaler("/i0")), I0 * lost)
    assert len(source.identity["files"]) == 3
    assert "in row 2" in source.warnings[0]


def test_row_files_that_make_no_map(tmp_path):
    rows = {"a1": A[0], "a01": A[0], "b1": A, "c1": A[0], "c2": A[1, :, :8], "d1": A[0], "d2": A[0]}
    for name, values in (rows | {"d90": A[0]}).items():
        write(tmp_path / f"{name}.h5", {"data": values})
    for scan, message in zip(
        "abcd", ("same row", "axes", "rows differ", "from 1 to 90"), strict=True
    ):
        with pytest.raises(InputError, match=message):
            opened(tmp_path / f"{scan}{{row}}.h5")


def test_one_dataset_a_detector_in_any_file(path):
    contents = {"us_ic": I0, "x_mm": X, "y_mm": Y[:, 0], "xyz": counts(4, 5, 3)}
    spectra = counts(2, 4, 5, 256)
    for index, name in enumerate(("detA", "detB")):
        contents |= {f"{name}/counts": spectra[index], f"{name}/live_time": LIVE[index]}
        contents |= {f"{name}@offset_eV": -10, f"{name}@eV_per_channel": 8 + 2 * index}
    source = opened(write(path, contents))
    assert_array_equal(by_detector(source), spectra)
    assert [d.calibration for d in source.field.detectors] == [
        Calibration(-0.01, 0.008),
        Calibration(-0.01, 0.01),
    ]
    assert source.field.calibration.gain == pytest.approx(0.009)
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE)
    assert_array_equal(summed(source.scaler("i0")), I0)
    assert_placed(source, "mm")
    one = opened(f"{path}::/detB/counts")
    assert one.field.calibration.gain == 0.01
    assert_array_equal(summed(one.scaler("live_time")), LIVE[1])


def test_a_stored_sum_beside_its_detectors(path):
    contents = {
        "total": A + B,
        "each": np.stack([A, B], axis=2),
        "live_time": LIVE.transpose(1, 2, 0),
    }
    source = opened(write(path, contents))
    assert_array_equal(by_detector(source), [A, B])
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE)
    total = opened(f"{path}::/total")
    assert_array_equal(by_detector(total), [A + B])
    for name in ("live_time", "/live_time"):
        assert_array_equal(by_detector(total.scaler(name)), [LIVE.mean(axis=0)])
    with pytest.raises(InputError, match="several datasets"):
        opened(write(path.with_name("other.h5"), contents | {"total": A}))


def test_scalers_are_not_taken_from_another_map(path):
    write(path, {"one/counts": A, "one/i0": I0, "two/counts": B, "two/live_time": LIVE[0]})
    source = opened(f"{path}::/one/counts")
    assert_array_equal(summed(source.scaler("i0")), I0)
    with pytest.raises(InputError, match=r"unknown per-pixel value 'live_time'.* has i0"):
        source.scaler("live_time")
    assert_array_equal(summed(source.scaler("/two/live_time")), LIVE[0])
    with pytest.raises(InputError, match="does not give one value for each"):
        source.scaler("/two/counts")


@pytest.mark.parametrize("name", ["Mono Energy", "Mono.Energy", "mono energy (eV)"])
def test_a_larch_line_scan_has_a_beam_and_no_y(path, name):
    contents = {
        "xrmmap/mcasum/counts": A[:1],
        "xrmmap/positions/pos": np.dstack([X, I0, I0])[:1],
        "xrmmap/positions/name": [b"Fine X", b"mca realtime", b"mca livetime"],
        "xrmmap/config/environ/name": [b"Mono Energy Offset", name.encode()],
        "xrmmap/config/environ/value": [b"3", b"18000.0"],
    }
    field = opened(write(path, contents)).field
    assert (list(field.coords), field.incident_energy) == (["x"], 18)


def hspy(values, *axes, title="map"):
    keys = ("name", "units", "offset", "scale", "navigate")
    return {f"Experiments/{title}/data": values} | {
        f"Experiments/{title}/axis-{index}@{key}": value
        for index, axis in enumerate(axes)
        for key, value in zip(keys, axis, strict=True)
    }


HEIGHT, WIDTH = ("height", "µm", 10, 0.5, True), ("width", "µm", -1, 0.25, True)


@pytest.mark.parametrize("energy", [("keV", -0.1, 0.01), ("eV", -100, 10)])
def test_hyperspy(path, energy):
    contents = hspy(A, HEIGHT, WIDTH, ("Energy", *energy, False))
    contents |= hspy(I0, HEIGHT, WIDTH, title="video")
    contents["Experiments/map/metadata/Acquisition_instrument/SEM/Detector/EDS@live_time"] = 0.25
    source = opened(write(path, contents))
    assert_array_equal(summed(source), A)
    assert source.field.calibration == Calibration(-0.1, 0.01)
    assert_placed(source, "um")
    assert_array_equal(summed(source.scaler("live_time")), np.full((4, 5), 0.25))
    assert_array_equal(summed(opened(path, dataset="Experiments/video")), I0)


def test_a_hyperspy_line_scan_is_one_row(path):
    unequal = {"Experiments/map/axis-1/axis": 0.5 + 0.02 * np.arange(16)}
    source = opened(write(path, hspy(A[0], WIDTH, ("E", "keV", 0, 1, False)) | unequal))
    assert_array_equal(summed(source), A[:1])
    assert source.field.calibration == Calibration(0.5, 0.02)
    assert_allclose(source.field.coords["x"].values, X[0])


def test_a_hyperspy_tilt_series_is_no_map(path):
    write(path, hspy(A, ("tilt", "deg", 0, 5, True), WIDTH, ("E", "keV", 0, 0.01, False)))
    with pytest.raises(InputError, match=r"tilt.*--axes"):
        opened(path)


def h5oina(group, spectra, live, width):
    header = {"X Cells": 5, "Y Cells": 4, "X Step": 0.25, "Y Step": 0.5}
    header |= {"Start Channel": -200.0, "Channel Width": width}
    contents = {f"1/{group}/Header/{key}": [value] for key, value in header.items()}
    contents |= {f"1/{group}/Data/Live Time": live, f"1/{group}/Data/Peak Area/Fe K": I0.ravel()}
    if spectra is not None:
        contents[f"1/{group}/Data/Spectrum"] = {
            "data": spectra.reshape(20, 16),
            "compression": "lzf",
        }
    return contents | {"1/Layered Image/EDS 1/Data/Color": counts(20, 3)}


@pytest.mark.parametrize("column", [(20,), (20, 1)])
def test_oxford(path, column):
    contents = h5oina("EDS1", A, LIVE[0].reshape(column), 10.0)
    source = opened(write(path, contents | h5oina("EDS2", B, LIVE[1].reshape(column), 20.0)))
    assert_array_equal(by_detector(source), [A, B])
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE)
    scales = [detector.calibration for detector in source.field.detectors]
    assert scales == [Calibration(-0.2, 0.01), Calibration(-0.2, 0.02)]
    assert_allclose(source.field.coords["y"].values, Y[:, 0] - 10)
    assert_allclose(source.field.coords["x"].values, X[0] + 1)
    assert (source.field.coords["x"].units, source.warnings) == ("um", ())


def test_an_oxford_file_without_spectra_offers_its_element_maps(path):
    write(path, h5oina("EDS", None, LIVE[0].ravel(), 10.0))
    with pytest.raises(InputError, match=r"(?s)no map of spectra.*Peak Area/Fe K"):
        opened(path)
    assert_array_equal(summed(opened(path, dataset="/1/EDS/Data/Peak Area/Fe K")), I0)
