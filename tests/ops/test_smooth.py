import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from tests.ops.stages import cube, image, random_mask, random_values, run, stack
from xrfmap.errors import InputError
from xrfmap.ops import Smooth


@pytest.mark.parametrize("mode", ["nearest", "reflect", "mirror", "constant"])
@pytest.mark.parametrize("shape", [(23, 29), (2, 5), (1, 4)], ids=str)
def test_equals_scipy(device, mode, shape):
    data = random_values("uint16", shape)
    edges = {"mode": mode, "cval": 5}
    boxcar = run(Smooth((3, 7), **edges), image(data), device).data
    assert boxcar.dtype == np.float32
    assert_allclose(boxcar, ndimage.uniform_filter(data.astype(float), (3, 7), **edges), rtol=1e-6)
    for sigma in (1.3, (0, 2)):
        gaussian = run(Smooth(sigma=sigma, **edges), image(data), device).data
        assert_allclose(
            gaussian, ndimage.gaussian_filter(data.astype(float), sigma, **edges), rtol=1e-6
        )


@pytest.mark.parametrize("mode", ["mirror", "constant"])
@pytest.mark.parametrize("kind", [stack, cube])
def test_missing_pixels_are_left_out(device, kind, mode):
    data, valid = random_values("float64", (2, 9, 14)), random_mask((9, 14))
    valid[4, 4] = True
    if kind is stack:
        data[0, 4, 4] = np.nan
    kept = np.where(valid, data, np.nan)
    expected = [
        ndimage.generic_filter(plane, lambda w: np.nanmean(w), 5, mode=mode, cval=3)
        for plane in kept
    ]
    order = (0, 1, 2) if kind is stack else (1, 2, 0)
    smoothed = run(Smooth(5, mode=mode, cval=3), kind(data.transpose(order), valid), device).data
    assert_allclose(smoothed, np.where(valid, expected, np.nan).transpose(order))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "either"),
        ({"size": 3, "sigma": 1}, "either"),
        ({"size": 4}, "odd"),
        ({"sigma": -1}, "sigma"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        Smooth(**keys)
