import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from tests.reading import by_detector, opened
from xrfmap.physics.count_unit import find, of_each

ENERGY = 0.02 * np.arange(700)
PEAKS = {3.69: 10, 6.4: 55, 7.06: 8, 8.05: 7, 12.0: 5}
SHAPE = 0.3 * np.exp(-ENERGY / 6) + sum(
    height * np.exp(-0.5 * ((ENERGY - kev) / 0.07) ** 2) for kev, height in PEAKS.items()
)
PIXELS = 200
OWN_UNITS = np.random.default_rng(9).uniform(0.05, 0.15, PIXELS)
each_total = pytest.mark.parametrize("total", [30, 3e3, 1e7])


def expected(total):
    """The spectra of a sample that differs far more between pixels than their noise does."""
    return total * SHAPE / SHAPE.sum() * np.random.default_rng(0).uniform(0.2, 1.8, (PIXELS, 1))


def counted(total, seed=1):
    return np.random.default_rng(seed).poisson(expected(total))


def stretched(spectra, gain, offset=0.3):
    """The counts shared out over the channels of another calibration."""
    edges = np.arange(spectra.shape[1] + 1)
    return np.diff([np.interp(edges * gain + offset, edges, [0, *s.cumsum()]) for s in spectra])


def aligned_sum(total):
    """Four detectors, interpolated onto the first one's scale and added."""
    gains = enumerate([1.01, 0.99, 1.004], start=2)
    return counted(total / 4) + sum(stretched(counted(total / 4, n), gain) for n, gain in gains)


@pytest.mark.parametrize("dtype", ["u2", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("factor", [1, 4])
def test_whole_numbers_are_counts(dtype, factor):
    unit = find((factor * counted(3e3)).astype(dtype))
    assert (unit.value, unit.each, unit.stepped) == (1, None, False)


@each_total
@pytest.mark.parametrize("unit", [1 / 16, 1 / 4, 1 / 3, 1.05, 3.7, 1.3e-9])
def test_scaled_counts_give_their_unit(total, unit):
    found = find((counted(total) * unit).astype(np.float32))
    assert found.value == pytest.approx(unit, rel=2e-3)


def test_floats_too_large_for_fractions_are_not_taken_for_counts():
    assert find(np.float32(counted(3e3) * 1.7e9)).value == pytest.approx(1.7e9, rel=2e-3)


@each_total
def test_spectra_that_were_normalised_give_each_pixels_unit(device, total):
    spectra = (counted(total) * OWN_UNITS[:, None]).astype(np.float32)
    spectra[7] = 0
    unit = find(spectra)
    assert unit.stepped
    assert unit.value == pytest.approx(np.median(OWN_UNITS), rel=0.02)
    each = device.to_host(of_each(device.xp, device.xp.asarray(spectra.reshape(10, 20, -1)), 5.0))
    told = (each != 5).ravel()
    assert not told[7]
    assert told.mean() > 0.95
    assert_allclose(each.ravel()[told], OWN_UNITS[told], rtol=0.01)


def test_detectors_that_were_corrected_and_added_give_the_unit_by_their_noise():
    factors = np.array([9.1, 9.7, 10.2, 11.3])
    parts = [counted(1e4, seed) * factor for seed, factor in enumerate(factors)]
    unit = find(np.float32(sum(parts) * OWN_UNITS[:, None] / 100))
    truth = (factors**2).sum() / factors.sum() * OWN_UNITS / 100
    assert unit.value == pytest.approx(np.median(truth), rel=0.15)
    assert np.corrcoef(unit.each, truth)[0, 1] > 0.8


@each_total
def test_rounding_to_a_few_decimals_is_not_the_unit(total):
    assert find((counted(total) * 0.137).round(2)).value == pytest.approx(0.137, rel=0.1)


@each_total
def test_an_interpolated_sum_is_counts_unless_it_was_scaled_too(total):
    spectra = aligned_sum(total).astype(np.float32)
    assert find(spectra).value == 1
    assert find(spectra / 16).value == pytest.approx(1 / 16, rel=0.15)


@each_total
@pytest.mark.parametrize("shift", [0.5, 0.25, 0.1, 0.37])
def test_a_shift_by_part_of_a_channel_keeps_counts(total, shift):
    assert find(stretched(counted(total), 1, shift).astype(np.float32)).value == 1


@each_total
@pytest.mark.parametrize(
    "spectra",
    [
        pytest.param(expected, id="no noise"),
        pytest.param(lambda n: counted(n) - 0.1 * expected(n).mean(), id="baseline taken off"),
        pytest.param(lambda n: counted(n) + 0.1, id="floor added"),
        pytest.param(lambda n: ndimage.gaussian_filter1d(1.0 * counted(n), 2), id="smoothed"),
    ],
)
def test_the_unit_is_1_where_the_noise_is_not_that_of_counts(total, spectra):
    assert find(spectra(total).astype(np.float32)).value == 1


@pytest.mark.parametrize("shape", [(0, 50), (3, 0), (3, 1), (3, 4), (3, 50)], ids=str)
@pytest.mark.parametrize("value", [0.0, 0.3, -0.3])
def test_the_unit_is_1_where_there_is_nothing_to_go_by(shape, value):
    assert find(np.full(shape, value)).value == 1


@pytest.mark.parametrize("make", [counted, aligned_sum])
def test_a_lost_beam_does_not_move_the_unit(make):
    spectra = make(3e3) / 16
    spectra[:60], spectra[60:65] = 0, spectra[60:65] * 1e6
    assert find(spectra.astype(np.float32)).value == pytest.approx(1 / 16, rel=0.1)


def measured(path):
    cubes = by_detector(opened(path), block=(64, 64))
    return cubes.reshape(len(cubes), -1, cubes.shape[-1])


def test_diamonds_means_of_16_counts(real_data):
    assert find(measured(real_data / "diamond/testfluo2.nxs")[0]).value == pytest.approx(1 / 16)


def test_a_slight_dead_time_correction_leaves_counts(real_data):
    detectors = measured(real_data / "diamond/i18_test_data.nxs")
    assert [find(spectra).value for spectra in detectors] == pytest.approx([1] * len(detectors))


@pytest.mark.parametrize(
    "name",
    [
        "nsls2/scan2D_16411_1.h5",
        "chess/citrus_leaves.dat.h5",
        "aps/axo_standard.h5",
        "aps/axo_std_v9.h5",
        "aps/2xfm_0011.mda.h50",
        "pixl/c303.h5",
        "pixl/mars_beaujeu.h5",
    ],
)
def test_measured_counts_as_they_are_interpolated_and_averaged(real_data, name):
    spectra = measured(real_data / name)[0]
    moved = stretched(spectra, 1.013)
    assert find(spectra).value == find(moved).value == 1
    assert find(spectra / 4).value == pytest.approx(1 / 4)
    assert find(moved / 4).value == pytest.approx(1 / 4, rel=0.1)
