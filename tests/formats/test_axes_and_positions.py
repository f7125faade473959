"""Arrays whose shape alone would mislead: lists of points, sinograms, maps stored x first."""

import re

import h5py
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from tests.formats.test_axes import in_hdf5, in_memory, in_nexus, in_zarr
from tests.formats.test_layouts import LIVE, A, B, X, Y, assert_placed, bliss, nxdata
from tests.reading import by_detector, counts, opened, snaked, summed, write
from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats.motors import row_length, turns_back
from xrfmap.formats.options import ReadOptions
from xrfmap.sources.arrays import open_array

POINTS = np.stack([A, B], axis=2).reshape(20, 2, 16)
FLAT = {"x": X.ravel(), "y": Y.ravel()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.h5"


@pytest.mark.parametrize(
    "contents",
    [
        {"data": POINTS} | FLAT,
        {"data": POINTS.transpose(1, 0, 2)} | FLAT,
        {"data": POINTS, "motors/samz": Y.ravel(), "motors/samy": X.ravel()},
        {"data": POINTS, "positions": np.stack([Y.ravel(), X.ravel()], axis=1)},
        {"data": POINTS, "positions": np.stack([X.ravel(), Y.ravel()])},
        {"data": POINTS, "x": X.reshape(20, 1), "y": Y.reshape(20, 1)},
        {"data": POINTS, "clock": np.arange(20.0), "enc1": X.ravel(), "enc2": Y.ravel()},
        {"data": snaked(POINTS.reshape(4, 5, 2, 16)), "x": snaked(X), "y": snaked(Y)},
        {"det1/data": POINTS[:, 0], "det2/data": POINTS[:, 1]} | FLAT,
        nxdata(POINTS, [".", ".", "energy"]) | {f"entry/data/{k}": v for k, v in FLAT.items()},
    ],
)
def test_points_and_detectors_are_no_rows_and_columns(path, contents):
    source = opened(write(path, contents))
    assert_array_equal(by_detector(source), [A, B])
    assert_placed(source)
    assert source.warnings == ()


@pytest.mark.parametrize("dataset", [None, "data"])
def test_a_list_of_spectra_is_no_image(path, dataset):
    source = opened(write(path, {"data": POINTS[:, 0]} | FLAT), dataset=dataset)
    assert_array_equal(summed(source), A)


def test_a_stopped_list_keeps_its_times_and_calibrations(path):
    terms = [[0, 0.01, 0], [0.1, 0.02, 0]]
    contents = {"data": POINTS[:18], "live_time": LIVE.reshape(2, 20).T[:18], "calibration": terms}
    source = opened(write(path, contents | FLAT))
    measured = np.where(np.arange(20).reshape(4, 5) < 18, 1, np.nan)
    assert_array_equal(summed(source), (A + B) * measured[..., None])
    assert_array_equal(by_detector(source.scaler("live_time")), LIVE * measured)
    assert [d.calibration for d in source.field.detectors] == [Calibration(*t) for t in terms]


def test_as_many_detectors_as_points_are_still_no_map(path):
    contents = {"data": counts(4, 4, 16), "x": [0.0, 1, 0, 1], "y": [0.0, 0, 1, 1]}
    assert opened(write(path, contents)).field.shape == (2, 2, 16)


@pytest.mark.parametrize(("x", "y"), [(X, Y), (X[0], Y[:, 0])])
def test_a_list_beside_the_positions_of_a_grid_is_asked_about(path, x, y):
    with pytest.raises(InputError, match=r"raster of 4x5.*--shape"):
        opened(write(path, {"data": POINTS, "x": x, "y": y}))
    assert_array_equal(by_detector(opened(path, shape=(4, 5))), [A, B])


def test_a_map_with_the_positions_of_its_first_rows_is_asked_about(path):
    with pytest.raises(InputError, match="--axes y,x,channel"):
        opened(write(path, {"data": A, "x": X[:2].ravel(), "y": Y[:2].ravel()}))


@pytest.mark.parametrize(
    ("shape", "lists"),
    [
        ((12, 5), {"y_set": np.arange(12.0), "y_rbv": np.arange(12.0)}),
        ((12, 80), {"sample_y": np.arange(12.0), "sample_z": np.zeros(12)}),
        ((12, 5), {"clock": np.arange(12.0), "current": 100 - np.arange(12.0) % 4}),
        ((2, 5), {"x_range": [0.0, 1.0], "y_range": [0.0, 1.0]}),
    ],
)
def test_a_map_with_values_for_each_row_stays_a_map(path, shape, lists):
    cube = counts(*shape, 16)
    assert_array_equal(summed(opened(write(path, {"data": cube} | lists))), cube)


def test_positions_that_fit_both_readings_are_asked_about(path):
    write(path, {"data": POINTS, "x": np.arange(20.0), "y": np.zeros(20)})
    with pytest.raises(InputError, match=r"--axes point,detector,channel.*--axes y,x,channel"):
        opened(path)
    assert opened(path, axes="point,detector,channel").field.shape == (1, 20, 16)


@pytest.mark.parametrize(
    ("cube", "x", "y"),
    [(A, X[0], Y[:, 0]), (A[:, :4], X[0, :4], Y[:, 0]), (A, X.ravel(), Y.ravel()), (A, X, Y)],
)
def test_a_map_with_its_positions_stays_a_map(path, cube, x, y):
    assert_array_equal(summed(opened(write(path, {"data": cube, "x": x, "y": y}))), cube)


@pytest.mark.parametrize("x", ["sample_x", "samx", "StageX", "table_x_value_set"])
@pytest.mark.parametrize("rest", [["energy"], ["."], [".", "energy"]])
def test_nexus_x_may_come_first(path, x, rest):
    y = x.replace("x", "y").replace("X", "Y")
    values = (A + B if len(rest) == 1 else np.stack([A, B], axis=2)).swapaxes(0, 1)
    contents = nxdata(values, [x, y, *rest]) | {f"entry/data/{x}": X[0], f"entry/data/{y}": Y[:, 0]}
    source = opened(write(path, contents))
    assert_array_equal(summed(source), A + B)
    assert_placed(source)


def test_a_nexus_image_may_have_x_first(path):
    image = A.sum(axis=2)
    source = opened(write(path, nxdata(image.T, ["sample_x", "sample_y"])))
    assert_array_equal(summed(source), image)


def test_indices_alone_may_say_that_x_comes_first(path):
    motors = {"sample_x": X[0], "sample_y": Y[:, 0]}
    contents = nxdata(A.swapaxes(0, 1), [".", ".", "."])
    for index, (name, values) in enumerate(motors.items()):
        contents |= {f"entry/data/{name}": values, f"entry/data@{name}_indices": index}
    source = opened(write(path, contents))
    assert_array_equal(summed(source), A)
    assert_placed(source)


def test_angles_beside_an_unlabelled_sinogram_show_it(path):
    write(path, {"exchange/data": counts(6, 1, 16), "exchange/theta": np.arange(6.0)})
    with pytest.raises(InputError, match=r"sinogram.*--axes y,detector,x\)"):
        opened(path)


@pytest.mark.parametrize("holder", [in_hdf5, in_nexus, in_zarr, in_memory])
def test_z_above_y_is_not_transposed(tmp_path, holder):
    assert_array_equal(summed(holder(tmp_path, A, ["sample_z", "sample_y", "energy"])), A)


def test_nexus_axes_may_hold_edges(path):
    contents = nxdata(A.swapaxes(0, 1), ["sample_x", "sample_y", "energy"]) | {
        "entry/data/counts_scaling_factor": 2.0,
        "entry/data/sample_x": -1.125 + 0.25 * np.arange(6),
        "entry/data/sample_y": 9.75 + 0.5 * np.arange(5),
        "entry/data/energy": 200 * np.arange(17),
        "entry/data/energy@units": "eV",
    }
    source = opened(write(path, contents))
    assert_array_equal(summed(source), 2 * A)
    assert (source.field.calibration, source.warnings) == (Calibration(0.1, 0.2), ())
    assert_placed(source)


@pytest.mark.parametrize(
    ("name", "value", "units", "kev"),
    [
        ("instrument/monochromator/wavelength", 1.0, "Angstrom", 12.3984),
        ("instrument/beam/incident_wavelength", 0.1, "nm", 12.3984),
        ("sample/beam/incident_wavelength", 1e-10, "m", 12.3984),
        ("instrument/monochromator/wavelength", 1.0, "", None),
        ("instrument/monochromator/energy", [9000.1, 9000.0, 8999.9], "eV", 9.0),
        ("instrument/monochromator/energy", [7000.0, 7100.0], "eV", None),
    ],
)
def test_the_beam_of_a_nexus_file(path, name, value, units, kev):
    beam = {f"entry/{name}": value, f"entry/{name}@units": units}
    source = opened(write(path, nxdata(A, ["y", "x", "energy"]) | beam))
    assert source.field.incident_energy == (kev and pytest.approx(kev, abs=1e-4))


def advised_axes(error):
    return re.findall(r"--axes ([a-z,]+)", str(error.value))


@pytest.mark.parametrize("holder", [in_hdf5, in_nexus, in_zarr, in_memory])
@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (A[:, None], ["theta", "y", "x", "energy"]),
        (A[:, None], ["theta", "x", "y", "energy"]),
        (A[:, None], ["rotation_angle", "a", "b", "c"]),
        (A[:, :, None], ["omega", "sample_x", "detector", "energy"]),
        (A, ["theta", "x", "energy"]),
        (A[:, None, :, 0], ["theta", "y", "x"]),
    ],
)
def test_a_sinogram_is_refused_with_the_axes_that_read_it(tmp_path, holder, values, labels):
    with pytest.raises(InputError, match=f"'{labels[0]}'.*rotation.*sinogram") as error:
        holder(tmp_path, values, labels)
    (axes,) = advised_axes(error)
    if holder is in_memory:
        source = open_array(xarray.DataArray(values, dims=labels), ReadOptions(axes=axes))
    else:
        source = opened(next(tmp_path.iterdir()), axes=axes)
    assert_array_equal(summed(source), values.squeeze())


@pytest.mark.parametrize("mark", [{"units": "deg"}, {"transformation_type": "rotation"}])
def test_nexus_tells_a_rotation_of_any_name(path, mark):
    contents = nxdata(A[:, None], ["m7", ".", ".", "energy"]) | {"entry/data/m7": Y[:, 0]}
    contents |= {f"entry/data/m7@{key}": value for key, value in mark.items()}
    write(path, contents | {"entry/i0": LIVE[0][:, None]})
    with pytest.raises(InputError, match=r"'m7'.*sinogram") as error:
        opened(path)
    source = opened(path, axes=advised_axes(error)[0])
    assert_array_equal(summed(source.scaler("i0")), LIVE[0])
    assert_allclose(source.field.coords["y"].values, Y[:, 0])


def test_a_real_tomogram_is_read_by_angle_or_by_height(real_data):

    with pytest.raises(InputError, match=r"'theta'.*tomogram.*--detectors") as error:
        opened(path := real_data / "diamond/fluo_tomography.nxs")
    with h5py.File(path) as file:
        stored = file["entry1/fluo_entry/data/data"][()]
    projection, sinogram = (opened(path, axes=axes, detectors=1) for axes in advised_axes(error))
    assert_array_equal(summed(projection), stored[1])
    assert_array_equal(summed(sinogram), stored[:, 1])
    assert sinogram.field.incident_energy == pytest.approx(17)


@pytest.mark.parametrize("seed", range(40))
def test_a_raster_is_found_despite_lost_positions(seed):
    rng = np.random.default_rng(seed)
    ny, nx = rng.integers(4, 9, 2)
    snake = bool(rng.integers(2))
    grid = np.mgrid[:ny, :nx] + rng.normal(0, 0.03, (2, ny, nx)) + rng.uniform(-20, 20, (2, 1, 1))
    slow, fast = (snaked(each) if snake else each.ravel() for each in grid)
    stop = rng.integers(2 * nx + 2, ny * nx - 1) if seed % 2 else ny * nx
    for track in (slow, fast):
        track[rng.integers(stop)] = np.nan
        track[stop:] = np.nan if seed % 4 == 1 else 0
    assert row_length(slow, fast) == row_length(fast, slow) == nx
    assert (turns_back(fast, nx), turns_back(slow, nx)) == (snake, False)


@pytest.mark.parametrize("points", [6, 20])
def test_bliss_zigzag_holds_whatever_the_motors(path, points):
    contents = bliss(snake=True, points=points)
    contents["1.1/instrument/sampy/value"] = np.where(np.arange(points) < 3, 1.0, np.nan)
    stated = {"slow_npoints": 4, "fast_npoints": 5, "fast_motor_mode": "ZIGZAG"}
    contents |= {f"1.1/instrument/fscan_parameters/{key}": value for key, value in stated.items()}
    values = snaked(summed(opened(write(path, contents))))
    assert_array_equal(values[:points], snaked(A + B)[:points])
