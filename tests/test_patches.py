import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrfmap.errors import InputError
from xrfmap.patches import PatchGrid


def test_the_last_patch_is_shifted_inward_and_zero_is_the_whole_axis():
    grid = PatchGrid((5, 11), (0, 4), overlap=0.25)
    assert [(w.y0, w.y1, w.x0) for w in grid] == [(0, 5, 0), (0, 5, 3), (0, 5, 6), (0, 5, 7)]


@given(
    patch=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    extra=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    overlap=st.floats(0, 0.99),
)
def test_patches_have_one_size_and_cover_the_map(patch, extra, overlap):
    covered = np.zeros(np.add(patch, extra), bool)
    grid = PatchGrid(covered.shape, patch, overlap)
    for window in grid:
        assert covered[window.slices].shape == patch
        covered[window.slices] = True
    assert covered.all()
    assert len(grid) == len(set(grid))


def test_random_patches_follow_the_seed_and_reach_every_place():
    grid = PatchGrid((6, 7), (4, 4))
    assert grid.random(200, seed=1) == grid.random(200, seed=1) != grid.random(200, seed=2)
    assert set(grid.random(200, seed=1)) == set(PatchGrid((6, 7), (4, 4), overlap=0.75))


@pytest.mark.parametrize(
    ("patch", "overlap", "message"),
    [((9, 2), 0, "does not fit"), ((-1, 2), 0, "does not fit"), ((2, 2), 1, "fraction")],
)
def test_refusals(patch, overlap, message):
    with pytest.raises(InputError, match=message):
        PatchGrid((8, 8), patch, overlap)
