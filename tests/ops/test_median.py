import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from tests.ops.stages import cube, image, random_mask, random_values, run, stack
from xrfmap.errors import InputError
from xrfmap.ops import Median

PAD_MODES = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "constant": "constant"}


def windows(data, size, mode="nearest"):
    padded = np.pad(data, [(side // 2, side // 2) for side in size], PAD_MODES[mode])
    return sliding_window_view(padded, size).reshape(*data.shape, -1)


def nanmedian(data, size, mode="nearest"):
    with warnings.catch_warnings(action="ignore"):
        return np.nanmedian(windows(data, size, mode), axis=2)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("size", [1, 3, 5, 7, 11, 21, 31, (1, 5), (9, 1), (3, 17)], ids=str)
def test_equals_scipy(device, size, mode):
    data = random_values("float32", (37, 45))
    filtered = run(Median(size, mode=mode, cval=7), image(data), device, block=(16, 19)).data
    assert filtered.dtype == data.dtype
    assert np.array_equal(filtered, ndimage.median_filter(data, size, mode=mode, cval=7))


@pytest.mark.parametrize("size", [3, 17])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64", "float64"])
def test_is_exact_in_every_dtype_across_a_wide_block(device, dtype, size):
    # scipy passes 64-bit integers through float64, so a sort is the reference.
    data = random_values(dtype, (40, 1100 if size == 3 else 300))
    expected = np.sort(windows(data, (size, size)))[..., size * size // 2]
    filtered = run(Median(size), image(data), device, block=(40, 1100)).data
    assert filtered.dtype == dtype
    assert np.array_equal(filtered, expected)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("shape", [(2, 5), (1, 9), (4, 1), (1, 1)], ids=str)
def test_image_smaller_than_the_window(device, shape, mode):
    data = random_values("float32", shape)
    filtered = run(Median(7, mode=mode), image(data), device, block=(1, 2)).data
    assert np.array_equal(filtered, ndimage.median_filter(data, 7, mode=mode))


@pytest.mark.parametrize("size", [[3, 5], "3x5", "3 X 5", "3, 5", (np.int64(3), 5.0)], ids=str)
def test_spellings_of_a_size(size):
    assert Median(size).size == (3, 5)


@pytest.mark.parametrize("size", [(61, 1), (37, 3), (3, 35), (47, 61)], ids=str)
def test_long_windows_ignore_nan(device, size):
    data = random_values("float64", (19, 70))
    data[::5, ::9] = np.nan
    filtered = run(Median(size), image(data), device, block=(19, 70)).data
    np.testing.assert_array_equal(filtered, nanmedian(data, size))


def test_largest_window(device):
    data = random_values("float64", (9, 70))
    filtered = run(Median(61), image(data), device, block=(9, 40)).data
    assert np.array_equal(filtered, ndimage.median_filter(data, 61, mode="nearest"))


@given(
    size=st.sampled_from([(3, 3), (5, 5), (3, 17), (21, 21)]),
    mode=st.sampled_from(list(PAD_MODES)),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 150)),
    block=st.tuples(st.integers(3, 20), st.integers(20, 150)),
    holes=st.sampled_from([0, 0.002, 0.3, 0.95]),
    levels=st.sampled_from([2, 10, 10**6]),
)
def test_ignores_nan_like_nanmedian(device, size, mode, shape, block, holes, levels):
    rng = np.random.default_rng(0)
    data = rng.integers(-levels, levels, shape).astype(np.float32)
    data[rng.random(shape) < 0.01] = np.inf
    data[rng.random(shape) < holes] = np.nan
    filtered = run(Median(size, mode=mode), image(data), device, block).data
    np.testing.assert_array_equal(filtered, nanmedian(data, size, mode))


def test_masked_pixels_are_ignored_and_stay_nan(device):
    data, valid = random_values("uint16", (9, 14)), random_mask((9, 14))
    filtered = run(Median(3), image(data, valid), device).data
    expected = nanmedian(np.where(valid, data, np.nan), (3, 3))
    assert filtered.dtype == np.float32
    np.testing.assert_array_equal(filtered, np.where(valid, expected, np.nan))


@pytest.mark.parametrize(("kind", "size"), [(stack, (1, 3, 3)), (cube, (3, 3, 1))])
def test_each_plane_is_filtered_by_itself(device, kind, size):
    data = random_values("uint16", (6, 9, 8))
    filtered = run(Median(3), kind(data), device).data
    assert np.array_equal(filtered, ndimage.median_filter(data, size, mode="nearest"))


@pytest.mark.parametrize("mode", ["mirror", "constant"])
def test_repeats(device, mode):
    data = expected = random_values("float32", (23, 29))
    for _ in range(3):
        expected = ndimage.median_filter(expected, 5, mode=mode)
    assert np.array_equal(run(Median(5, mode=mode, repeats=3), image(data), device).data, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "float32"])
def test_threshold_replaces_only_outliers(device, dtype):
    data = random_values(dtype, (9, 14))
    medians = ndimage.median_filter(data, 3, mode="nearest")
    distance = abs(data.astype(float) - medians)
    threshold = float(np.median(distance))
    cleaned = run(Median(3, threshold=threshold), image(data), device).data
    assert np.array_equal(cleaned, np.where(distance > threshold, medians, data))


def test_threshold_fills_dead_pixels(device):
    data = np.array([[1, 2, np.nan, 4, 5, 900, 6]], np.float32)
    assert run(Median(3, threshold=10), image(data), device).data.tolist() == [
        [1, 2, 3, 4, 5, 6, 6]
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"size": 4}, "size: .*odd.* not 4"),
        ({"size": [3, -1]}, "odd"),
        ({"size": 63}, "limit is 61"),
        ({"size": 2.5}, "size"),
        ({"mode": "wrap"}, "unknown mode"),
        ({"cval": -1}, "uint16 can hold"),
        ({"cval": 0.5}, "uint16 can hold"),
        ({"cval": float("nan")}, "uint16 can hold"),
        ({"repeats": 0}, "repeats"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        Median(**keys).bind(image(np.ones((3, 3), np.uint16)))
