import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrfmap.errors import InputError
from xrfmap.grid import Grid, Window, parse_shape

shapes = st.tuples(st.integers(1, 30), st.integers(1, 30))


@given(shapes, shapes, shapes)
def test_tiles_cover_their_area_once(shape, tile, corner):
    area = Window.covering(shape).shifted(*corner)
    visits = np.zeros((60, 60), int)
    for window in Grid(area, tile):
        assert window.pixels > 0
        visits[window.slices] += 1
    assert (visits[area.slices] == 1).all()
    assert visits.sum() == area.pixels


@pytest.mark.parametrize("typed", ["3x40", " 3 X 40 ", "3×40", "3,40", (3, 40), np.array([3, 40])])
def test_ways_to_write_a_shape(typed):
    assert parse_shape(typed, "block") == (3, 40)


@pytest.mark.parametrize("typed", ["3", "0x4", "-1x4", "2x3x4", "ax4", (2.5, 4), 7])
def test_what_is_no_shape(typed):
    with pytest.raises(InputError, match="block must be two whole numbers"):
        parse_shape(typed, "block")
