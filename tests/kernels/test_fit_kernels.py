"""The three fit kernels against float64 references from numpy and scipy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize, nnls

from xrfmap.fields import Calibration
from xrfmap.kernels.problems import NnlsProblem, PoissonProblem, WeightedProblem
from xrfmap.physics import continuum

NO_SNIP = np.empty((0, 1, 2), int)


def gaussians(channels, centres, width):
    peaks = np.exp(-0.5 * ((np.arange(channels)[:, None] - np.asarray(centres)) / width) ** 2)
    return peaks / peaks.sum(axis=0)


def scattered(channels, lines, seed=0):
    """Peaks at random places, each with a smaller one above it, so that many overlap."""
    centres = np.random.default_rng(seed).uniform(0.03, 0.87, lines) * channels
    width = max(2, channels / 500)
    return 0.85 * gaussians(channels, centres, width) + 0.15 * gaussians(
        channels, centres * 1.1, width
    )


def counted(matrix, pixels, counts, seed=0, flat=0.3):
    """Poisson spectra in which about half of the columns are absent."""
    rng = np.random.default_rng(seed)
    shape = (pixels, matrix.shape[1])
    amounts = rng.exponential(2 * counts / shape[1], shape) * (rng.random(shape) < 0.5)
    return rng.poisson(amounts @ matrix.T + flat * counts / len(matrix)).astype(np.float32)


def fit(device, topic, problem, spectra, valid=None):
    kept = None if valid is None else device.xp.asarray(valid)
    maps, total = device.kernels(topic).fit(problem, device.xp.asarray(spectra), kept)
    assert (maps.dtype, maps.shape) == (np.float32, (problem.rows, len(spectra)))
    return device.to_host(maps).astype(float), device.to_host(total)


def problem_of(topic, channels, peaks):
    if topic == "nnls":
        snip = continuum.snip_neighbours(len(peaks), Calibration(0.01, 0.01), 0.5)
        return NnlsProblem.of(channels, peaks, snip)
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    if topic == "weighted":
        return WeightedProblem.of(channels, matrix, peaks.shape[1], np.ones(len(peaks)), 1e-6)
    return PoissonProblem.of(channels, matrix, peaks.shape[1])


def plain_snip(spectrum, neighbours):
    padded = np.pad(spectrum.astype(float), 1)
    with np.errstate(all="ignore"):
        level = np.log(np.log((padded[:-2] + padded[1:-1] + padded[2:]) / 3 + 1) + 1)
        for left, right in neighbours.transpose(0, 2, 1):
            mean = (level[left] + level[right]) / 2
            level[level > mean] = mean[level > mean]
        background = np.exp(np.exp(level) - 1) - 1
    return np.where(np.isfinite(background), background, 0)


def assert_least_squares_optimum(matrix, spectra, found):
    for spectrum, x in zip(spectra.astype(float), found.T, strict=True):
        best = nnls(matrix, spectrum, maxiter=10_000)[0]
        assert x.min() >= 0
        assert np.linalg.norm(matrix @ (x - best)) <= 2e-5 * np.linalg.norm(spectrum)


@pytest.mark.parametrize(
    ("channels", "lines"),
    [(5, 1), (97, 3), (1536, 24), (2047, 33), (900, 100), (3000, 180), (16384, 20)],
)
def test_nnls_equals_snip_then_scipy(device, channels, lines):
    peaks = scattered(channels, lines)
    problem = problem_of("nnls", (0, channels), peaks)
    spectra = counted(peaks, 5, 30 * channels)
    maps, _ = fit(device, "nnls", problem, spectra)
    for spectrum, found in zip(spectra, maps.T, strict=True):
        background = plain_snip(spectrum, problem.neighbours)
        net = spectrum - background
        x = nnls(peaks, net, maxiter=10_000)[0]
        np.testing.assert_allclose(found[:lines], x, atol=2e-5 * spectrum.sum() / lines)
        sums = [background.sum(), abs(net - peaks @ x).sum(), abs(net).sum()]
        np.testing.assert_allclose(found[lines:], sums, rtol=2e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e7, 0), (1, -5), (0.3, -0.5)])
def test_snip_keeps_its_digits_on_tiny_huge_and_negative_values(device, scale, offset):
    peaks = scattered(400, 4)
    problem = problem_of("nnls", (0, 400), peaks)
    spectra = counted(peaks, 4, 8000) * np.float32(scale) + np.float32(offset + 0.01 * scale)
    maps, _ = fit(device, "nnls", problem, spectra)
    expected = [plain_snip(spectrum, problem.neighbours).sum() for spectrum in spectra]
    np.testing.assert_allclose(maps[4], expected, rtol=2e-5)


@pytest.mark.parametrize("apart", [1.0, 0.1, 0.01])
def test_nnls_splits_nearly_collinear_columns_as_scipy_does(device, apart):
    peaks = gaussians(300, [60, 60 + apart, 150, 150 + apart, 156, 240], 6)
    spectra = counted(peaks, 40, 1e6)
    maps, _ = fit(device, "nnls", NnlsProblem.of((0, 300), peaks, NO_SNIP), spectra)
    expected = np.array([nnls(peaks, spectrum.astype(float))[0] for spectrum in spectra]).T
    np.testing.assert_allclose(maps[:6], expected, atol=1e-4 * expected.max())


@given(
    seed=st.integers(0, 10**6),
    lines=st.integers(1, 40),
    apart=st.sampled_from([0, 1e-9, 1e-6, 1e-4, 1e-2]),
)
def test_nnls_reaches_the_optimum_with_duplicate_and_dependent_columns(device, seed, lines, apart):
    rng = np.random.default_rng(seed)
    centres = rng.uniform(5, 115, lines)
    peaks = gaussians(120, np.concatenate([centres, centres[::2] + apart]), 4)
    peaks = np.column_stack([peaks, peaks[:, :3].mean(axis=1)])
    spectra = counted(peaks, 3, 10 ** rng.uniform(1, 7), seed) - np.float32(rng.integers(3))
    maps, _ = fit(device, "nnls", NnlsProblem.of((0, 120), peaks, NO_SNIP), spectra)
    assert_least_squares_optimum(peaks, spectra, maps[:-3])


@pytest.mark.parametrize(
    ("channels", "lines"), [(9, 1), (97, 3), (1536, 24), (3000, 150), (16384, 20)]
)
def test_weighted_equals_the_pseudo_inverse(device, channels, lines):
    peaks = scattered(channels, lines)
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    spectra = counted(peaks, 70, 5 * channels)
    weights = 1 / (spectra.mean(axis=0, dtype=float) + 1)
    problem = WeightedProblem.of((0, channels), matrix, lines, weights, 1e-6)
    maps, _ = fit(device, "weighted", problem, spectra)

    inverse = np.linalg.pinv(matrix * np.sqrt(weights)[:, None]) * np.sqrt(weights)
    x, variance = inverse @ spectra.T, inverse[:lines] ** 2 @ spectra.T
    assert (abs(maps[:lines] - x[:lines]) < 1e-3 * np.sqrt(variance)).all()
    np.testing.assert_allclose(maps[lines:-2], variance, rtol=1e-4)
    np.testing.assert_allclose(maps[-2], weights @ (spectra.T - matrix @ x) ** 2, rtol=1e-3)
    leverage = np.einsum("ij,ji->i", matrix, inverse)
    np.testing.assert_allclose(maps[-1], spectra @ (weights * (1 - leverage)), rtol=1e-4)


def test_weighted_recovers_collinear_columns_and_shares_between_duplicates(device):
    peaks = gaussians(300, [60, 60.05, 150, 150, 240], 6)
    truth = np.array([7e4, 2e4, 5e4, 1e4, -3e3])
    for columns, expected in (([0, 1, 2, 4], [7e4, 2e4, 6e4, -3e3]), ([0, 1, 2, 3, 4], None)):
        problem = WeightedProblem.of((0, 300), peaks[:, columns], len(columns), np.ones(300), 1e-6)
        maps, _ = fit(device, "weighted", problem, (peaks @ truth)[None])
        expected = expected or [7e4, 2e4, 3e4, 3e4, -3e3]
        np.testing.assert_allclose(maps[: len(columns), 0], expected, atol=10)


def likelihood_gap(matrix, spectrum, x):
    """How much better than x scipy can do, starting from it."""
    spectrum, unit = spectrum.astype(float), np.sqrt(x + 1)
    start = matrix @ x + 1e-9

    def loss(step):
        change = matrix @ (step * unit)
        ratio = np.maximum(1 + change / start, 1e-12)
        slope = unit * (matrix.T @ (1 - spectrum / (start * ratio)))
        return change.sum() - spectrum @ np.log(ratio), slope

    bounds = [(low, None) for low in -x / unit]
    options = {"ftol": 1e-13, "gtol": 1e-7, "maxiter": 300}
    return -minimize(loss, 0 * x, jac=True, bounds=bounds, options=options).fun


@pytest.mark.parametrize(
    ("channels", "lines", "counts"),
    [
        (9, 1, 50),
        (300, 8, 3),
        (1536, 24, 100),
        (1536, 24, 2000),
        (1023, 12, 1e7),
        (2000, 44, 2e4),
        (2000, 60, 2e4),
        (2000, 150, 2e4),
        (16384, 20, 2e4),
    ],
)
def test_poisson_reaches_the_likelihoods_maximum(device, channels, lines, counts):
    peaks = scattered(channels, lines)
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    size = matrix.shape[1]
    spectra = counted(peaks, 4, counts)
    maps, _ = fit(device, "poisson", PoissonProblem.of((0, channels), matrix, size), spectra)
    assert maps[:size].min() >= 0
    assert not maps[-2:].any()
    np.testing.assert_allclose(maps[:size].sum(axis=0), spectra.sum(axis=1), rtol=1e-3)
    for spectrum, x in zip(spectra, maps[:size].T, strict=True):
        assert likelihood_gap(matrix, spectrum, x) < 1e-3


@given(seed=st.integers(0, 10**6), lines=st.integers(1, 30), power=st.floats(0, 7))
def test_poisson_converges_with_duplicate_columns_and_a_wrong_model(device, seed, lines, power):
    peaks = scattered(200, lines, seed)
    matrix = np.hstack([peaks, peaks[:, :2], continuum.smooth_columns(peaks)])
    size = matrix.shape[1]
    spectra = counted(np.hstack([peaks, scattered(200, 2, seed + 1)]), 2, 10**power, seed)
    maps, _ = fit(device, "poisson", PoissonProblem.of((0, 200), matrix, size), spectra)
    assert np.isfinite(maps).all()
    assert not maps[-2].any()
    for spectrum, x in zip(spectra, maps[:size].T, strict=True):
        assert likelihood_gap(matrix, spectrum, x) < 1e-2


@pytest.mark.parametrize("counts", [2, 2000])
@pytest.mark.parametrize("hot", [False, True])
def test_poisson_starts_on_wide_bins_and_ends_at_the_channels_optimum(device, counts, hot):
    peaks = gaussians(601, np.random.default_rng(0).uniform(20, 580, 14), 9)
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    problem = PoissonProblem.of((0, 601), matrix, matrix.shape[1])
    spectra = counted(peaks, 5, counts)
    spectra[:, 301] += hot * counts
    maps, _ = fit(device, "poisson", problem, spectra)
    assert problem.coarse.bin > 2
    assert not maps[-2].any()
    for spectrum, x in zip(spectra, maps[: matrix.shape[1]].T, strict=True):
        assert likelihood_gap(matrix, spectrum, x) < 1e-3


def test_poisson_converges_on_single_counts_beside_huge_misplaced_peaks(device):
    centres = np.random.default_rng(0).uniform(0.03, 0.87, 24) * 1536
    peaks = 0.85 * gaussians(1536, centres, 6) + 0.15 * gaussians(1536, centres * 1.1, 6)
    spectra = np.roll(counted(peaks, 1000, 1e8, flat=0), 6, axis=1)
    maps, _ = fit(device, "poisson", PoissonProblem.of((0, 1536), peaks, 24), spectra)
    assert not maps[-2].any()


def test_poisson_variances_are_the_inverse_fisher_matrix(device):
    peaks = gaussians(800, [100, 108, 300, 500, 520], 8)
    matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
    truth = np.linspace(9e4, 1e3, matrix.shape[1])
    problem = PoissonProblem.of((0, 800), matrix, 5)
    maps, _ = fit(device, "poisson", problem, (matrix @ truth)[None])
    bound = np.diag(np.linalg.inv(matrix.T / (matrix @ truth) @ matrix))
    np.testing.assert_allclose(maps[:5, 0], truth[:5], rtol=1e-4)
    np.testing.assert_allclose(np.sqrt(maps[5:10, 0]), np.sqrt(bound[:5]), rtol=0.02)


def test_poisson_takes_fractions_and_fits_negative_values_as_zero(device):
    peaks = scattered(200, 4)
    problem = problem_of("poisson", (0, 200), peaks)
    spectrum = counted(peaks, 1, 400, seed=3)[0]
    spectra = np.array([spectrum, spectrum * 1e-6, np.where(spectrum, spectrum, -2), -spectrum])
    maps, _ = fit(device, "poisson", problem, spectra.astype(np.float32))
    np.testing.assert_allclose(maps[:4, 1] * 1e6, maps[:4, 0], atol=0.05)
    np.testing.assert_array_equal(maps[:4, 2], maps[:4, 0])
    assert not maps[:4, 3].any()
    assert maps[-1].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("topic", ["nnls", "poisson"])
def test_many_columns_give_each_of_many_pixels_its_own_result(device, topic):
    # On a GPU these spill from shared memory, and then a block takes several turns.
    peaks = scattered(2000, 150)
    problem, spectra = problem_of(topic, (0, 2000), peaks), counted(peaks, 3, 2e4)
    few, _ = fit(device, topic, problem, spectra)
    copies = 3 if device.name == "cpu" else 233
    many, _ = fit(device, topic, problem, np.tile(spectra, (copies, 1)))
    np.testing.assert_array_equal(many, np.tile(few, copies))


@pytest.mark.parametrize("topic", ["nnls", "weighted", "poisson"])
class TestEveryMethod:
    peaks = scattered(150, 5)

    def spectra(self, pixels):
        return np.pad(counted(self.peaks, pixels, 600), ((0, 0), (7, 4)), constant_values=99)

    def test_a_pixel_does_not_depend_on_its_neighbours(self, device, topic):
        problem, spectra = problem_of(topic, (7, 157), self.peaks), self.spectra(141)
        alone, _ = fit(device, topic, problem, spectra[:1])
        whole, _ = fit(device, topic, problem, spectra)
        valid = np.arange(141) % 3 != 1
        mixed = spectra[::-1].copy()
        mixed[~valid] = np.resize([np.nan, np.inf, -np.inf, 3e38], (47, 1))
        maps, total = fit(device, topic, problem, mixed, valid)
        np.testing.assert_array_equal(alone[:, 0], whole[:, 0])
        np.testing.assert_array_equal(maps, np.where(valid, whole[:, ::-1], np.nan))
        np.testing.assert_array_equal(total, mixed[valid, 7:157].sum(axis=0, dtype=float))

    @pytest.mark.parametrize("dtype", ["uint16", "int64", "float64"])
    def test_the_dtype_does_not_matter(self, device, topic, dtype):
        problem, spectra = problem_of(topic, (7, 157), self.peaks), self.spectra(9)
        spectra[:, 50] = 60_000
        found, expected = (fit(device, topic, problem, s) for s in (spectra.astype(dtype), spectra))
        np.testing.assert_array_equal(found[0], expected[0])
        np.testing.assert_array_equal(found[1], expected[1])

    def test_an_empty_spectrum_gives_zeros_and_an_overflow_stays_in_its_pixel(self, device, topic):
        problem, spectra = problem_of(topic, (7, 157), self.peaks), self.spectra(4).astype(float)
        expected, _ = fit(device, topic, problem, spectra)
        spectra[0], spectra[1] = 0, 1e300
        maps, _ = fit(device, topic, problem, spectra)
        assert not maps[:, 0].any()
        np.testing.assert_array_equal(maps[:, 2:], expected[:, 2:])
