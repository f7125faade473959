import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops.scans import fitted, labelled
from tests.ops.stages import cube, image, random_mask, random_values
from xrfmap.errors import InputError, RunError
from xrfmap.fields import CUBE, Calibration
from xrfmap.ops import Bin, Flip, Normalize, Roi


def binned(values, factors):
    padded = np.pad(values, [(0, -n % f) for n, f in zip(values.shape, factors, strict=True)])
    split = [n for size, f in zip(padded.shape, factors, strict=True) for n in (size // f, f)]
    return padded.reshape(split).sum(axis=tuple(range(1, len(split), 2)))


def test_a_cube_keeps_every_count(run):
    data = random_values("uint16", (13, 23, 45))
    factors = [(2, 3, 1), (1, 1, 4), (4, 9, 10), (2, 1, 45)]
    result = run(data, {str(n): Bin(*f) for n, f in enumerate(factors)}, block=(7, 8))
    for number, factor in enumerate(factors):
        assert result[str(number)].dtype == np.int64
        assert_array_equal(result[str(number)], binned(data, factor))
        assert_array_equal(result[f"{number}/pixels"], binned(np.ones((13, 23)), factor[:2]))


def test_missing_pixels_are_left_out(run):
    data, mask = random_values("float32", (2, 7, 9)), random_mask((7, 9))
    mask[:2, :2], data[1, 4, :] = False, np.nan
    steps = {"sum": Bin(2, 2), "mean": Bin(2, 2, stat="mean")}
    result = run(labelled(data, ["a", "b"]), steps, block=(3, 5), mask=mask)
    kept = mask & ~np.isnan(data)
    counts = np.where(binned(kept, (1, 2, 2)), binned(kept, (1, 2, 2)), np.nan)
    means = binned(np.where(kept, data.astype(float), 0), (1, 2, 2)) / counts
    assert_allclose(result["mean"], means)
    assert_allclose(result["sum"], means * counts)
    assert_array_equal(result["sum"].y, [11, 15, 19, 23])
    assert result["sum"].x.attrs["units"] == "um"


def test_a_masked_cube_and_a_sigma(run, tmp_path):
    (counts, fit), mask = fitted(tmp_path), np.indices((7, 9)).sum(axis=0) % 2 == 0
    steps = {"cube": Bin(2, 2, 2), "fit": fit, "coarse": Bin(2, 3, input="fit")}
    result = run(counts, steps, block=(4, 6), mask=mask)
    assert_array_equal(result["cube"], binned(counts * mask[..., None], (2, 2, 2)))
    variance = binned(np.nan_to_num(result["fit/sigma"].values) ** 2, (1, 2, 3))
    assert_allclose(result["coarse/sigma"], np.sqrt(variance), rtol=1e-6)


def test_a_bin_has_the_energy_of_its_centre():
    old = Calibration(0.1, 0.01, 1e-6)
    stage = Bin(channel=4).bind(cube(np.ones((1, 1, 400)), calibration=old))
    channels = np.arange(100)
    assert_allclose(
        stage.outputs["data"].calibration.energy(channels), old.energy(4 * channels + 1.5)
    )


def test_overflow_is_an_error(run):
    with pytest.raises(RunError, match="overflows int64"):
        run(np.full((2, 2), 2**62), {"binned": Bin(2, 2)})


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "above 1"), ({"y": 0}, "y: "), ({"x": 4}, "only 3"), ({"channel": 2}, "no channels")],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        Bin(**keys).bind(image(np.ones((3, 3))))


def test_a_stored_cube_keeps_its_calibration(run_cpu):
    energy = 0.1 + 0.01 * np.arange(16)
    counts = random_values("uint8", (3, 4, 16))
    source = xarray.DataArray(counts, {"energy": ("channel", energy, {"units": "keV"})}, CUBE)
    steps = {"binned": Bin(channel=4), "flipped": Flip("x"), "scaled": Normalize("max")}
    result = run_cpu(source, steps)
    assert_allclose(result["binned"].energy, energy.reshape(4, 4).mean(axis=1))
    assert_allclose(result["flipped"].energy, energy)
    assert_allclose(result["scaled"].energy, energy)
    again = run_cpu(f"{result.path}::/binned/data", {"window": Roi(kev={"a": (0.14, 0.22)})})
    assert_array_equal(again["window"][0], counts[..., 4:12].sum(axis=2))
