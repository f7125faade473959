import numpy as np
import pytest
from scipy.special import erfc

from xrfmap.physics import agreement, continuum

CHANNEL = np.arange(1200.0)
PEAKS = np.exp(-0.5 * ((CHANNEL[:, None] - [200, 390, 440, 490, 540, 700, 1000]) / 6) ** 2)
PEAKS /= PEAKS.sum(axis=0)
AREAS = np.array([100, 6000, 600, 25_000, 0, 60, 3000.0])
SMOOTH = continuum.smooth_columns(PEAKS)
CONTINUA = {
    "smooth": np.exp(-CHANNEL / 400) + 0.1,
    "hump": 0.2 + np.exp(-0.5 * ((CHANNEL - 500) / 70) ** 2),
    "tube": (2800 - CHANNEL) / (CHANNEL + 150) * np.exp(-((300 / (CHANNEL + 150)) ** 3)) + 0.05,
    "shoulder": 0.2 + erfc((CHANNEL - 620) / 70),
}


def expected(shape):
    return PEAKS @ AREAS + 15_000 * CONTINUA[shape] / CONTINUA[shape].sum()


def sample(spectrum, pixels=1024):
    return np.random.default_rng(0).poisson(spectrum * pixels).astype(float)


def worst_bias(columns, weights, spectrum):
    root = np.sqrt(weights)
    inverse = (np.linalg.pinv(np.hstack([PEAKS, columns]) * root[:, None]) * root)[: len(AREAS)]
    return np.abs((inverse @ spectrum - AREAS) / np.sqrt(inverse**2 @ spectrum)).max()


@pytest.mark.parametrize("shape", CONTINUA)
def test_the_learnt_continuum_leaves_no_bias(shape):
    learnt = continuum.learn(PEAKS, SMOOTH, sample(expected(shape)))
    assert learnt.continuum.min() >= 0
    np.testing.assert_allclose(learnt.continuum.sum(axis=0), 1)
    assert worst_bias(learnt.continuum, learnt.weights, expected(shape)) < 0.1
    if shape == "smooth":
        np.testing.assert_array_equal(learnt.continuum, SMOOTH)
    elif shape != "tube":
        assert worst_bias(SMOOTH, learnt.weights, expected(shape)) > 0.1


def test_weights_follow_the_expectation_and_not_the_noise():
    spectrum = expected("smooth")
    weights = continuum.learn(PEAKS, SMOOTH, sample(spectrum, pixels=1)).weights
    assert np.std(weights * spectrum / spectrum.mean()) < 0.1


@pytest.mark.parametrize("channels", [4, 9, 40, 400])
def test_a_narrow_range_gets_few_enough_splines_to_tell_a_peak(channels):
    peak = np.exp(-0.5 * ((np.arange(channels) - channels / 2) / min(channels / 8, 6)) ** 2)
    smooth = continuum.smooth_columns(peak[:, None])
    residual = peak - smooth @ np.linalg.lstsq(smooth, peak)[0]
    assert np.linalg.norm(residual) > 0.6 * np.linalg.norm(peak)


@pytest.mark.parametrize("pixels", [0.002, 1, 1e5])
@pytest.mark.parametrize("shape", CONTINUA)
def test_a_right_model_agrees_at_any_counts(shape, pixels):
    assert agreement.judge(sample(expected(shape), pixels), PEAKS, -150).agrees


def test_the_kind_of_disagreement_is_told():
    spectrum = sample(expected("smooth"))
    assert "7.5 channels higher" in agreement.judge(np.roll(spectrum, 7), PEAKS, -150).fault
    lacking = agreement.judge(spectrum, np.delete(PEAKS, 3, axis=1), -150)
    assert lacking.fault.endswith("are unexplained")


@pytest.mark.parametrize("sigma", [5.3, 7, 8])
def test_the_continuum_does_not_mend_peaks_of_the_wrong_width(sigma):
    real = np.exp(-0.5 * ((CHANNEL[:, None] - PEAKS.argmax(axis=0)) / sigma) ** 2)
    level = 1500 * CONTINUA["smooth"] / CONTINUA["smooth"].sum()
    total = sample(real / real.sum(axis=0) @ AREAS + level, pixels=100)
    learnt = continuum.learn(PEAKS, SMOOTH, total)
    root = np.sqrt(learnt.weights)

    def error(columns):
        x = np.linalg.lstsq(np.hstack([PEAKS, columns]) * root[:, None], total * root)[0]
        return np.abs(columns @ x[len(AREAS) :] / 100 - level).max()

    assert error(learnt.continuum) <= 1.2 * error(SMOOTH)
