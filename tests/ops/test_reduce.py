import warnings

import numpy as np
import pytest

from tests.ops.stages import cube, image, random_mask, random_values, run, stack
from xrfmap.errors import InputError, RunError
from xrfmap.fields import Calibration
from xrfmap.ops import Reduce

STATS = ["sum", "mean", "std", "min", "max", "absmax", "argmin", "argmax"]


def reference(stat, lines):
    """numpy's statistic of each row of a float64 matrix in which NaN is missing."""
    if stat == "absmax":
        return lines[np.arange(len(lines)), np.nanargmax(abs(lines), axis=1)]
    with warnings.catch_warnings(action="ignore"):
        return getattr(np, f"nan{stat}")(lines, axis=1)


def few_values(dtype, shape):
    """So few that extremes tie across blocks, in both signs."""
    return np.random.default_rng(1).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("stat", STATS)
def test_cube_equals_numpy(device, stat, dtype, masked):
    data = few_values(dtype, (9, 14, 300))
    valid = random_mask((9, 14)) if masked else np.ones((9, 14), bool)
    source = cube(data, valid if masked else None)
    spectra = np.where(valid[..., None], data, np.nan).astype(float).reshape(-1, 300)

    by_pixel = run(Reduce(stat, over="channel"), source, device).data
    assert np.array_equal(np.isnan(by_pixel), ~valid)
    np.testing.assert_allclose(by_pixel[valid], reference(stat, spectra[valid.ravel()]), atol=1e-12)
    by_channel = run(Reduce(stat, over="pixels"), source, device).data
    np.testing.assert_allclose(by_channel, reference(stat, spectra.T), atol=1e-12)
    overall = run(Reduce(stat, over="all"), source, device).data
    np.testing.assert_allclose(overall, reference(stat, spectra.reshape(1, -1))[0], atol=1e-12)


@pytest.mark.parametrize("stat", STATS)
def test_stack_and_image_leave_out_nan_and_masked_pixels(device, stat):
    data, valid = few_values("float32", (3, 9, 14)), random_mask((9, 14))
    data[1][~random_mask((9, 14), seed=5)] = np.nan
    planes = np.where(valid, data, np.nan).astype(float).reshape(3, -1)

    by_pixel = run(Reduce(stat, over="channel"), stack(data, valid), device).data
    assert np.array_equal(np.isnan(by_pixel), ~valid)
    np.testing.assert_allclose(by_pixel[valid], reference(stat, planes.T[valid.ravel()]))
    by_plane = run(Reduce(stat, over="pixels"), stack(data, valid), device)
    np.testing.assert_allclose(by_plane.data, reference(stat, planes))
    assert list(by_plane.fields["data"].coords["component"].values) == ["c0", "c1", "c2"]
    overall = run(Reduce(stat, over="all"), stack(data, valid), device).data
    np.testing.assert_allclose(overall, reference(stat, planes.reshape(1, -1))[0])
    single = run(Reduce(stat, over="pixels"), image(data[1], valid), device).data
    np.testing.assert_allclose(single, reference(stat, planes)[1])


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64", "uint64"])
def test_integer_sums_are_exact(device, dtype):
    data = random_values(dtype, (5, 7, 33)) // (2048 if dtype.endswith("64") else 1)
    for over, axis in [("channel", 2), ("pixels", (0, 1)), ("all", None)]:
        total = run(Reduce("sum", over=over), cube(data), device).data
        assert total.dtype == ("uint64" if dtype == "uint64" else "int64")
        assert np.array_equal(total.astype(object), data.astype(object).sum(axis=axis))


@pytest.mark.parametrize("over", ["channel", "pixels", "all"])
@pytest.mark.parametrize("value", [np.int64(2**62), np.int64(-(2**62) - 1), np.uint64(2**63)])
def test_overflow_is_an_error_but_the_mean_is_right(device, value, over):
    source = cube(np.full((2, 2, 4), value))
    with pytest.raises(RunError, match=f"overflows {value.dtype}"):
        run(Reduce("sum", over=over), source, device, block=(1, 1))
    assert np.all(run(Reduce("mean", over=over), source, device).data == float(value))


def test_float32_sums_stay_exact_beyond_24_bits(device):
    data = np.ones((3, 3, 5), np.float32)
    data[0, 0, 0] = 2**24
    assert run(Reduce("sum", over="all"), cube(data), device).data == 2**24 + 44


def test_std_survives_a_large_offset(device):
    data = 1e9 + np.random.default_rng(0).normal(size=(20, 20))
    assert run(Reduce("std", over="all"), image(data), device).data == pytest.approx(data.std())


def test_absmax_finds_the_most_negative_integer(device):
    data = np.array([[[32767, -32768, 5]]], np.int16)
    for over in ("channel", "all"):
        found = run(Reduce("absmax", over=over), cube(data), device).data
        assert (found.dtype, found.item()) == (np.int16, -32768)


def test_argmax_comes_with_its_parts(device):
    data = np.zeros((9, 14, 5), np.int16)
    data[2, 13, 4] = data[3, 0, 1] = 7
    found = run(Reduce("argmax", over="all"), cube(data), device).arrays
    assert {name: int(array) for name, array in found.items()} == {
        "data": data.argmax(),
        "y_index": 2,
        "x_index": 13,
        "channel_index": 4,
        "extreme": 7,
    }


@pytest.mark.parametrize("flaw", [np.nan, np.inf, -np.inf])
def test_a_spectrum_that_is_not_finite_is_left_out_whole(device, flaw):
    data = np.ones((5, 7, 100), np.float32)
    data[2, 3, 99] = flaw
    counts = run(Reduce("sum", over="channel"), cube(data), device).data
    assert np.argwhere(np.isnan(counts)).tolist() == [[2, 3]]
    spectrum = run(Reduce("sum", over="pixels"), cube(data), device)
    assert np.all(spectrum.data == 34)
    assert spectrum.attrs["pixels"] == 34


@pytest.mark.parametrize(("stat", "given"), [("sum", 0), ("mean", np.nan), ("argmax", -1)])
def test_no_valid_pixel_is_a_warning(device, stat, given):
    source = cube(np.ones((5, 7, 3), np.int16), np.zeros((5, 7), bool))
    result = run(Reduce(stat, over="pixels"), source, device)
    np.testing.assert_array_equal(result.data, [given] * 3)
    assert "no valid pixel" in result.warnings[0]


def test_spectrum_has_energies():
    source = cube(np.ones((2, 2, 3), np.int16), calibration=Calibration(0.5, 0.25))
    energy = Reduce("sum", over="pixels").bind(source).outputs["data"].coords["energy"]
    assert (list(energy.values), energy.units) == ([0.5, 0.75, 1.0], "keV")


def test_a_calibration_replaces_the_inputs():
    source = cube(np.ones((2, 2, 3), np.int16), calibration=Calibration(0.5, 0.25))
    stage = Reduce("sum", over="pixels", calibration={"gain": 0.5}).bind(source)
    assert list(stage.outputs["data"].coords["energy"].values) == [0, 0.5, 1]
    with pytest.raises(InputError, match="over: pixels"):
        Reduce("sum", over="channel", calibration={"gain": 0.5}).bind(source)


def test_an_image_has_no_channels():
    with pytest.raises(InputError, match="no channels"):
        Reduce("sum", over="channel").bind(image(np.ones((2, 2))))


@pytest.mark.parametrize("dtype", ["uint32", "float32"])
@pytest.mark.parametrize("masked", [False, True])
def test_sums_of_long_spectra_take_every_valid_pixel_once(device, dtype, masked):
    data = random_values(dtype, (7, 9, 777))
    valid = random_mask((7, 9)) if masked else np.ones((7, 9), bool)
    source = cube(data, valid if masked else None)
    counts = run(Reduce("sum", "channel"), source, device).data
    spectrum = run(Reduce("sum", "pixels"), source, device).data
    expected = np.where(valid, data.sum(axis=2, dtype=float), np.nan)
    np.testing.assert_allclose(counts, expected, rtol=1e-13, atol=1e-9)
    np.testing.assert_allclose(spectrum, data[valid].sum(0, dtype=float), rtol=1e-13, atol=1e-9)
