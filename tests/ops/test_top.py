import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.ops.scans import labelled
from tests.ops.stages import cube, image, random_mask, run, stack
from xrfmap.errors import InputError
from xrfmap.ops import Top


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
@pytest.mark.parametrize("k", [1, 7, 40])
def test_equals_a_stable_sort(device, k, dtype, masked):
    data = np.random.default_rng(0).integers(0, 12, (2, 9, 14)).astype(dtype)
    if dtype == "float32":
        data[1, 2] = np.nan
    valid = random_mask((9, 14)) if masked else None
    found = run(Top(k), stack(data, valid), device).arrays
    flat = np.where(valid if masked else True, data, np.nan).reshape(2, -1)
    order = np.argsort(-flat, kind="stable")[:, :k]
    assert_array_equal(found["data"], np.take_along_axis(flat, order, 1))
    assert_array_equal(found["y_index"] * 14 + found["x_index"], order)


def test_positions_are_stored(run_cpu):
    data = np.zeros((7, 9))
    data[5, 8], data[1, 2] = 9, 4
    top = run_cpu(labelled(data), {"top": Top(2)}, block=(4, 5)).dataset("top")
    assert_array_equal([top.data, top.y_position, top.x_position], [[9, 4], [20, 12], [4, 1]])
    assert top.x_position.attrs["units"] == "um"


def test_too_few_valid_pixels(device):
    result = run(Top(3), image(np.array([[1, 5], [3, 2]]), np.eye(2, dtype=bool)), device)
    assert_array_equal(result.data, [2, 1, np.nan])
    assert_array_equal(result.arrays["x_index"], [1, 0, -1])
    assert "fewer than 3" in result.warnings[0]


def test_refusals():
    with pytest.raises(InputError, match="only 4 pixels"):
        Top(5).bind(image(np.ones((2, 2))))
    with pytest.raises(InputError, match="not on spectra"):
        Top(1).bind(cube(np.ones((2, 2, 2))))
