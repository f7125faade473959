"""Rectangles of pixels, and the grids that cut a map into them."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xrfmap.errors import InputError

Shape = tuple[int, int]


def ceil_div(count: int, step: int) -> int:
    """How many steps cover `count`."""
    return -(-count // step)


def rounded_up(count: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `count`."""
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True)
class Window:
    """The pixels of rows [y0, y1) and columns [x0, x1)."""

    y0: int
    y1: int
    x0: int
    x1: int

    @classmethod
    def covering(cls, shape: Shape) -> "Window":
        """The window of a whole map of this shape."""
        return cls(0, shape[0], 0, shape[1])

    @property
    def shape(self) -> Shape:
        return (self.y1 - self.y0, self.x1 - self.x0)

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return (slice(self.y0, self.y1), slice(self.x0, self.x1))

    def shifted(self, dy: int, dx: int) -> "Window":
        return Window(self.y0 + dy, self.y1 + dy, self.x0 + dx, self.x1 + dx)

    def within(self, outer: "Window") -> "Window":
        """This window counted from the corner of `outer`."""
        return self.shifted(-outer.y0, -outer.x0)

    def grown(self, halo: Shape, map_shape: Shape) -> "Window":
        """This window with a halo around it, clipped at the map's edges."""
        return Window(
            max(self.y0 - halo[0], 0),
            min(self.y1 + halo[0], map_shape[0]),
            max(self.x0 - halo[1], 0),
            min(self.x1 + halo[1], map_shape[1]),
        )

    def shrunk(self, factors: Shape) -> "Window":
        """Where this window lies once the map is binned; a partial bin at the edge counts."""
        fy, fx = factors
        return Window(self.y0 // fy, ceil_div(self.y1, fy), self.x0 // fx, ceil_div(self.x1, fx))

    def __str__(self) -> str:
        return f"y {self.y0}:{self.y1}, x {self.x0}:{self.x1}"


@dataclass(frozen=True)
class Grid:
    """`area` cut into tiles of the shape `tile`, in row order, ragged at the far edges."""

    area: Window
    tile: Shape

    @property
    def counts(self) -> Shape:
        """The number of tiles along y and along x."""
        ny, nx = self.area.shape
        return (ceil_div(ny, self.tile[0]), ceil_div(nx, self.tile[1]))

    def __len__(self) -> int:
        return self.counts[0] * self.counts[1]

    def __getitem__(self, index: int) -> Window:
        row, column = divmod(index, self.counts[1])
        y0 = self.area.y0 + row * self.tile[0]
        x0 = self.area.x0 + column * self.tile[1]
        return Window(
            y0, min(y0 + self.tile[0], self.area.y1), x0, min(x0 + self.tile[1], self.area.x1)
        )

    def __iter__(self) -> Iterator[Window]:
        return (self[index] for index in range(len(self)))


def parse_shape(shape: object, name: str) -> Shape:
    """Parse (ny, nx) or the text NYxNX. `name` is what an error calls the value."""
    sides: Any = (
        re.split(r"\s*[x×,]\s*", shape.strip().lower()) if isinstance(shape, str) else shape
    )
    try:
        ny, nx = (int(side) if isinstance(side, str) else operator.index(side) for side in sides)
    except (TypeError, ValueError):
        ny = nx = 0
    if min(ny, nx) < 1:
        raise InputError(f"{name} must be two whole numbers above 0, as in 64x128, not {shape!r}")
    return (ny, nx)
