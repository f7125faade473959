import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrfmap.errors import InputError
from xrfmap.grid import Window
from xrfmap.physics.columns import design
from xrfmap.physics.phantom import Phantom, standard_model

PHANTOM = Phantom((40, 60), 2048, 500, seed=3)
WHOLE = Window.covering(PHANTOM.shape)
ABUNDANCE = PHANTOM.abundance(WHOLE)


def test_the_standard_map():
    columns = design(standard_model(4096), 4096)
    assert (columns.channels, len(columns.sensitivity)) == ((100, 1636), 24)


@pytest.mark.parametrize("channels", [64, 100, 256, 511, 512, 1024])
def test_any_channel_count_gives_columns_that_can_be_told_apart(channels):
    assert design(standard_model(channels), channels).warnings == ()
    assert Phantom((1, 3), channels, 10).truth(Window(0, 1, 0, 3)).sum() > 0


def test_counts_continuum_and_truth():
    by_phase = ABUNDANCE.mean(axis=(0, 1)) * PHANTOM.spectra.sum(axis=1)
    assert (by_phase.sum(), by_phase[-1]) == pytest.approx((500, 150))
    columns = design(PHANTOM.model, 2048)
    peaks = (ABUNDANCE[..., :-1] @ PHANTOM.spectra[:-1, slice(*columns.channels)]).reshape(2400, -1)
    fitted = np.linalg.pinv(columns.matrix) @ peaks.T
    np.testing.assert_allclose(fitted, PHANTOM.truth(WHOLE).reshape(-1, 2400), atol=1e-6)
    assert ABUNDANCE.min() >= 0


@given(st.integers(0, 39), st.integers(0, 59), st.integers(1, 20))
def test_a_window_is_a_cut_of_the_whole(y, x, side):
    window = Window(y, min(y + side, 40), x, min(x + side, 60))
    np.testing.assert_allclose(PHANTOM.abundance(window), ABUNDANCE[window.slices], atol=1e-9)


def test_too_few_channels():
    with pytest.raises(InputError, match="64 channels"):
        standard_model(63)
