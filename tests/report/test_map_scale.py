import numpy as np
import pytest

from xrfmap.fields import IMAGE, Coordinate, Field
from xrfmap.report.map_scale import MapScale


@pytest.mark.parametrize(
    ("y", "x", "aspect", "bar", "label"),
    [
        ((3, "um"), (2, "um"), 4 / 3, 20 / 80, "20 µm"),
        ((-0.003, "mm"), (2, "um"), 4 / 3, 20 / 80, "20 µm"),
        ((50, "nm"), (25, "nm"), 1, 0.2, "200 nm"),
        ((0.125, "mm"), (0.125, "mm"), 2, 0.2, "1 mm"),
        ((1, "um"), (50, "um"), 8, 0.25, "500 µm in x"),
        ((500, "um"), (1, "um"), 1 / 8, 0.25, "10 µm in x"),
        ((0.4, ""), (0.1, ""), 0.5, 0.25, "10 px in x"),
        ((0.1, ""), (0.1, ""), 2, 0.25, "10 px"),
        ((0.001, ""), (1, ""), 2, 0.25, "10 px"),
        ((3, "deg"), (1, "um"), 2, 0.25, "10 px"),
        ((3, ""), None, 2, 0.25, "10 px"),
        (None, None, 2, 0.25, "10 px"),
    ],
)
def test_the_shape_and_the_bar_follow_the_steps(y, x, aspect, bar, label):
    coords = {
        dim: Coordinate(dim, 7 + step[0] * np.arange(size), step[1])
        for dim, size, step in zip(IMAGE, (20, 40), (y, x), strict=True)
        if step
    }
    scale = MapScale.of(Field(IMAGE, (20, 40), np.dtype(float), coords))
    assert [scale.aspect, scale.bar, scale.label] == pytest.approx([aspect, bar, label])
