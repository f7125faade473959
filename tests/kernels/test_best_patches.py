import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from xrfmap.grid import Grid, Window
from xrfmap.kernels.cpu import patches


def best_by_hand(values, sigma, leaks):
    best = np.zeros((patches.levels(values.shape[1:]), len(values), 3))
    for level, found in enumerate(best):
        side = 2**level
        for y, x in itertools.product(*(range(0, n, side) for n in values.shape[1:])):
            sums, variance = (
                np.nansum(planes[:, y : y + side, x : x + side], axis=(1, 2))
                for planes in (values, sigma**2)
            )
            excess = sums - leaks @ np.abs(sums)
            deviations = excess / np.sqrt(np.where(variance > 0, variance, np.inf))
            better = deviations > np.maximum(found[:, 0], patches.LEAST)
            found[better] = np.column_stack([deviations, excess, variance])[better]
    return best


@pytest.mark.parametrize("shape", [(1, 1), (1, 19), (21, 13)])
@pytest.mark.parametrize("block", [(32, 32), (5, 3), (1, 7)])
def test_the_best_patches_are_those_of_the_whole_map_in_any_blocks(shape, block):
    rng = np.random.default_rng(0)
    values = rng.normal(np.arange(5)[:, None, None] * 2, 3, (5, *shape))
    sigma, leaks = rng.uniform(0.5, 1.5, values.shape), rng.uniform(0, 0.05, (5, 5))
    gaps = rng.random(shape) < 0.1
    values[:, gaps] = sigma[:, gaps] = np.nan
    single = leaks.astype(np.float32)
    pieces = [
        patches.of_piece(values[:, *core.slices], sigma[:, *core.slices], single, core, shape)
        for core in Grid(Window.covering(shape), block)
    ]
    rng.shuffle(pieces)
    best, unfinished, sums = pieces[0]
    for other, more, own in pieces[1:]:
        best, sums = np.where(best[..., :1] > other[..., :1], best, other), sums + own
        unfinished = patches.joined(best, np.concatenate([unfinished, more]), single, shape, False)
    assert not len(unfinished)
    assert_allclose(best, best_by_hand(values, sigma, leaks), rtol=1e-4)
    assert_allclose(sums, np.nansum([values, sigma**2], axis=(2, 3)), rtol=1e-4, atol=1e-4)
