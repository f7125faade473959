"""Arrays take the same options as files."""

import dask.array as da
import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal

from tests.reading import counts, snaked, summed
from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats.options import ReadOptions
from xrfmap.sources.arrays import open_array

CUBE = counts(4, 5, 6)
THREE = np.stack([CUBE, CUBE + 40_000, CUBE + 50_000], axis=2)


@pytest.mark.parametrize("kind", [np.asarray, lambda values: da.from_array(values, chunks=3)])
@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (CUBE, {"snake": False, "shape": (4, 5)}, CUBE),
        (CUBE.reshape(20, 6), {"shape": (4, 5)}, CUBE),
        (snaked(CUBE).T, {"shape": (4, 5), "snake": True, "axes": "channel,point"}, CUBE),
        (THREE.reshape(20, 3, 6), {"shape": (4, 5)}, THREE.sum(axis=2)),
        (THREE, {"axes": "y,x,detector,channel", "detectors": 1}, THREE[:, :, 1]),
    ],
)
def test_options(kind, stored, options, expected):
    assert_array_equal(summed(open_array(kind(stored), ReadOptions(**options))), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (4, 6)}, "list of 20 points"),
        ({"detectors": 1}, "no detector 1"),
        ({"axes": "y,x,channel"}, "do not describe"),
        ({"dataset": "/d"}, "applies to files"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(InputError, match=cause):
        open_array(CUBE.reshape(20, 6), ReadOptions(**options))


def test_a_data_array_brings_its_positions_and_calibration():
    coords = {"sample_x": np.arange(5) * 2.0, "Energy": np.arange(6) * 10.0 + 20}
    named = xarray.DataArray(CUBE, coords, ("row", "sample_x", "Energy"))
    named["Energy"].attrs["units"] = "eV"
    field = open_array(named).field
    assert field.calibration == Calibration(0.02, 0.01)
    assert_array_equal(field.coords["x"].values, [0, 2, 4, 6, 8])


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4", "i8", "?"])
@pytest.mark.parametrize("slab_bytes", [8, 100, 2**22])
def test_identity_follows_every_value_and_not_the_layout(monkeypatch, dtype, slab_bytes):
    monkeypatch.setattr("xrfmap.sources.identity._BYTES_A_CHECKSUM", slab_bytes)
    cube = np.random.default_rng(0).integers(2, size=(4, 5, 6)).astype(dtype)
    identity = open_array(cube).identity
    for same in (
        np.asfortranarray(cube),
        cube.repeat(2, axis=2)[..., ::2],
        cube[::-1].copy()[::-1],
    ):
        assert open_array(same).identity == identity
    assert open_array(cube[::-1]).identity != identity
    for place in np.ndindex(cube.shape):
        changed = cube.copy()
        changed[place] = not cube[place]
        assert open_array(changed).identity != identity
