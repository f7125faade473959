"""Files that resemble another layout, or hold a thing twice."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.reading import counts, opened, snaked, summed, write
from xrfmap import ops
from xrfmap.errors import InputError

CUBE = counts(4, 5, 8)
Y, X = np.mgrid[:4, :5].astype(float)


def bliss(path, members):
    members = {"fscan_parameters/slow_npoints": 4, "fscan_parameters/fast_npoints": 5} | members
    return write(path, {f"1.1/instrument/{name}": value for name, value in members.items()})


@pytest.mark.parametrize(
    "evidence",
    [
        {"sy/value": snaked(X)},
        {"energy/value": np.full(20, 12.0), "sy/value": snaked(X), "sz/value": snaked(Y)},
        {"fscan_parameters/fast_motor_mode": "ZIGZAG"},
    ],
    ids=["one motor", "three motors", "no motor"],
)
def test_a_bliss_snake_is_undone(tmp_path, evidence):
    path = bliss(tmp_path / "a.h5", {"det0/spectrum": snaked(CUBE)} | evidence)
    assert_array_equal(summed(opened(path)), CUBE)


def test_a_detector_under_two_names_counts_once(tmp_path):
    alias = h5py.SoftLink("/1.1/instrument/det0")
    esrf = bliss(tmp_path / "a.h5", {"det0/spectrum": CUBE.reshape(20, 8), "fluo": alias})
    alias = h5py.SoftLink("/xrmmap/mca1")
    larch = write(tmp_path / "b.h5", {"xrmmap/mca1/counts": CUBE, "xrmmap/det1": alias})
    assert_array_equal(summed(opened(esrf)), CUBE)
    assert_array_equal(summed(opened(larch)), CUBE)


def test_xspress3_frames_without_attributes_are_not_a_narrow_map(tmp_path):
    frames = np.stack([CUBE, CUBE], axis=2).reshape(20, 2, 8)
    path = write(tmp_path / "a.h5", {"entry/instrument/detector/data": frames})
    with pytest.raises(InputError, match=r"--shape.*--axes"):
        opened(path)
    assert_array_equal(summed(opened(path, shape=(4, 5))), 2 * CUBE)
    assert_array_equal(summed(opened(path, axes="y,x,channel")), frames)


def test_a_stopped_nexus_map_is_not_xspress3_frames(tmp_path):
    attributes = {"NX_class": "NXdata", "signal": "data", "axes": ["y", "x", "energy"]}
    contents = {f"entry/data@{key}": value for key, value in attributes.items()}
    path = write(tmp_path / "a.nxs", {"entry/data/data": CUBE[:3]} | contents)
    values = summed(opened(path, shape=(4, 5)))
    assert_array_equal(values[:3], CUBE[:3])
    assert np.isnan(values[3]).all()


def test_old_larch_and_pyxrf_are_told_apart(tmp_path):
    spectra = {"xrfmap/detsum/counts": CUBE}
    larch = write(tmp_path / "a.h5", spectra | {"xrfmap@Last_Row": 1})
    assert_array_equal(summed(opened(larch)), CUBE[:2])
    scalers = {"xrfmap/scalers/val": X[..., None], "xrfmap/scalers/name": [b"i0"]}
    pyxrf = write(tmp_path / "b.h5", spectra | scalers | {"xrfmap/roimap/sum_raw": CUBE})
    assert_array_equal(summed(opened(pyxrf).scaler("i0")), X)


def test_an_unreadable_last_row_is_warned_of(tmp_path):
    path = write(tmp_path / "a.h5", {"xrmmap/mcasum/counts": CUBE, "xrmmap@Last_Row": "?"})
    assert "Last_Row" in opened(path).warnings[0]


def test_the_gaps_of_a_result_are_not_dead_pixels(run_cpu):
    steps = {"counts": ops.Reduce("sum", over="channel"), "clean": ops.Median(input="counts")}
    first = run_cpu(CUBE, steps, mask=X != 2)
    second = run_cpu(f"{first.path}::/counts", {"clean": ops.Median()})
    assert np.isnan(second["clean"][:, 2]).all()
    assert_array_equal(second["clean"], first["clean"])
