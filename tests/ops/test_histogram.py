import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops.scans import labelled
from tests.ops.stages import random_mask, random_values
from xrfmap.errors import InputError, RunError
from xrfmap.ops import Histogram, Normalize, Threshold


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_narrow_integers_get_a_bin_for_each_value(run, dtype):
    data, least = random_values(dtype, (150, 250)), np.iinfo(dtype).min
    steps = {"all": Histogram(), "some": Histogram(range=(3, 40))}
    result = run(data, steps, block=(140, 200))
    expected = np.bincount(data.ravel().astype(int) - least, minlength=256**data.itemsize)
    assert_array_equal(result["all"], expected)
    assert_array_equal(result["some"], expected[3 - least : 41 - least])
    assert_array_equal(result["some/edges"], np.arange(2.5, 41))


@pytest.mark.parametrize(("span", "width"), [(65_536, 1), (200_000, 4)])
def test_wide_integers_are_counted_from_their_least(run, span, width):
    above = np.random.default_rng(0).integers(0, span, (7, 9))
    above[0, :2] = 0, span - 1
    result = run(10**12 + above, {"h": Histogram()}, block=(4, 5))
    assert_array_equal(result["h"], np.bincount(above.ravel() // width, minlength=65_536))


def test_each_component_equals_numpy_without_nan_and_masked_pixels(run):
    # Tenths fall on the edges, where an index computed by division can be off by one.
    data = np.random.default_rng(0).integers(0, 71, (2, 19, 23)) * np.array([[[0.1]], [[0.3]]])
    data[1, 3], mask = np.nan, random_mask((19, 23))
    options = {"default": {}, "bins": {"bins": 70}, "range": {"bins": 30, "range": (0.3, 3.3)}}
    steps = {name: Histogram(**keys) for name, keys in options.items()}
    result = run(labelled(data, ["a", "b"]), steps, block=(10, 12), mask=mask)
    for name, keys in options.items():
        for number, plane in enumerate(data):
            counts, edges = np.histogram(plane[mask & ~np.isnan(plane)], **{"bins": 256} | keys)
            assert_array_equal(result[name][number], counts)
            assert_array_equal(result[f"{name}/edges"][number], edges)


def test_a_cube_is_counted_as_a_whole(run):
    data, mask = random_values("int8", (7, 9, 5)), random_mask((7, 9))
    result = run(data, {"h": Histogram(10)}, block=(4, 5), mask=mask)
    assert_array_equal(result["h"], np.histogram(data[mask], 10)[0])


@pytest.mark.parametrize(("value", "counts"), [(3.0, [0, 4, 0]), (np.nan, [0, 0, 0])])
def test_a_flat_image(run_cpu, value, counts):
    assert_array_equal(run_cpu(np.full((2, 2), value), {"h": Histogram(3)})["h"], counts)


def test_a_span_that_overflows_needs_a_range(run_cpu):
    with pytest.raises(RunError, match="give a 'range'"):
        run_cpu(np.array([[-1e308, 1e308]]), {"h": Histogram()})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bins": 0}, "bins"),
        ({"range": (2, 2)}, "low to high"),
        ({"range": (0, 1e12)}, "set 'bins'"),
    ],
)
def test_refusals(run_cpu, keys, message):
    with pytest.raises(InputError, match=message):
        run_cpu(np.ones((2, 2), int), {"h": Histogram(**keys)})


def test_the_range_is_that_of_the_finite_values(run):
    data = np.random.default_rng(0).normal(size=(7, 9)).astype(np.float32)
    data[0, 0], data[5, 6], data[2, 2] = np.inf, -np.inf, np.nan
    finite = data[np.isfinite(data)].astype(float)
    steps = {"h": Histogram(5), "scaled": Normalize("minmax"), "otsu": Threshold()}
    result = run(data, steps, block=(4, 5))
    counts, edges = np.histogram(finite, 5)
    assert_array_equal(result["h"], counts)
    assert_allclose(result["h/edges"], edges)
    assert_allclose(result["scaled"], (data - finite.min()) / np.ptp(finite), atol=1e-6)
    assert finite.min() < result.dataset("otsu").attrs["threshold"] < finite.max()
    assert (result["otsu"][0, 0], result["otsu"][5, 6]) == (1, 0)


def test_a_span_too_narrow_to_divide_by(run_cpu):
    result = run_cpu(np.arange(6).reshape(2, 3) * 5e-324, {"h": Histogram(4)})
    assert_array_equal(result["h"], [6, 0, 0, 0])
