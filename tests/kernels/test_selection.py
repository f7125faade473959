import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from xrfmap.kernels.selection import median_network

SIDES = st.integers(0, 8).map(lambda half: 2 * half + 1)


@given(size=st.tuples(SIDES, SIDES), tile=st.tuples(st.integers(1, 8), st.integers(1, 8)))
def test_a_network_finds_every_median_of_its_tile(size, tile):
    tile = (min(tile[0], size[0]), min(tile[1], size[1]))
    network = median_network(size, tile)
    trials = np.random.default_rng(0).random((*network.footprint, 200))
    values = dict(enumerate(trials.reshape(-1, 200)))
    for a, b, low, high in network.exchanges:
        values[low], values[high] = (
            np.minimum(values[a], values[b]),
            np.maximum(values[a], values[b]),
        )
    expected = np.median(sliding_window_view(trials, size, axis=(0, 1)), axis=(3, 4))
    assert np.array_equal([values[pixel] for pixel in network.medians], expected.reshape(-1, 200))
