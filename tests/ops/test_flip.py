import numpy as np
from numpy.testing import assert_array_equal

from tests.ops.scans import fitted, labelled
from tests.ops.stages import random_mask, random_values
from xrfmap.ops import Flip


def test_pixels_move_with_their_coordinates_and_mask(run):
    source, mask = labelled(random_values("uint16", (2, 7, 9)), ["a", "b"]), random_mask((7, 9))
    result = run(source, {axis: Flip(axis) for axis in ("y", "x", "both")}, block=(4, 5), mask=mask)
    for name, axes in {"y": 1, "x": 2, "both": (1, 2)}.items():
        assert_array_equal(result[name], np.flip(np.where(mask, source, np.nan), axes))
    assert_array_equal(result["y"].y, source.y[::-1])
    assert_array_equal(result["y"].x, source.x)


def test_a_cube_and_a_sigma(run, tmp_path):
    counts, fit = fitted(tmp_path)
    steps = {"cube": Flip("x"), "fit": fit, "flipped": Flip("y", input="fit")}
    result = run(counts, steps, block=(4, 5))
    assert result["cube"].dtype == counts.dtype
    assert_array_equal(result["cube"], counts[:, ::-1])
    assert_array_equal(result["flipped/sigma"], result["fit/sigma"][:, ::-1])


def test_axes_may_be_listed():
    assert [Flip(axes).axis for axes in (["y", "X"], ("x", "y"), ["y"])] == ["both", "both", "y"]
