"""Patches of one fixed size over a map, as a neural network needs them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xrfmap.errors import InputError
from xrfmap.grid import Shape, Window

__all__ = ["PatchGrid"]


@dataclass(frozen=True)
class PatchGrid:
    """Patches that cover a map, in row order. The last of a row or column is shifted inward.

    Parameters
    ----------
    shape
        The map's (ny, nx).
    patch
        The (height, width) of a patch; 0 means the whole axis.
    overlap
        The fraction of a patch that it shares with the next one, from 0 to below 1.

    Examples
    --------
    >>> image = np.zeros((100, 150))
    >>> grid = PatchGrid(image.shape, (64, 64), overlap=0.25)
    >>> np.stack([image[window.slices] for window in grid]).shape
    (6, 64, 64)
    """

    shape: Shape
    patch: Shape
    overlap: float = 0.0

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or len(self.patch) != 2:
            raise InputError("the map's shape and the patch are each two numbers: y and x")
        if not 0 <= self.overlap < 1:
            raise InputError(f"overlap is a fraction from 0 to below 1, not {self.overlap}")
        if not all(0 < side <= length for side, length in zip(self.size, self.shape, strict=True)):
            raise InputError(
                f"a patch of {self.patch[0]}x{self.patch[1]} does not fit a map of "
                f"{self.shape[0]}x{self.shape[1]}; a size of 0 means the whole axis"
            )

    @property
    def size(self) -> Shape:
        """The (height, width) of every patch."""
        return (self.patch[0] or self.shape[0], self.patch[1] or self.shape[1])

    def __len__(self) -> int:
        return len(self._starts(0)) * len(self._starts(1))

    def __iter__(self) -> Iterator[Window]:
        return self.touching(Window.covering(self.shape))

    def touching(self, area: Window) -> Iterator[Window]:
        """The patches that share a pixel with `area`."""
        rows = [y for y in self._starts(0) if area.y0 - self.size[0] < y < area.y1]
        columns = [x for x in self._starts(1) if area.x0 - self.size[1] < x < area.x1]
        return itertools.starmap(self._at, itertools.product(rows, columns))

    def random(self, count: int, seed: int) -> list[Window]:
        """`count` patches from anywhere in the map, not only the grid. A seed fixes them."""
        if count < 0:
            raise InputError(f"cannot draw {count} patches")
        last_corner = np.subtract(self.shape, self.size)
        corners = np.random.default_rng(seed).integers(0, last_corner, (count, 2), endpoint=True)
        return [self._at(y, x) for y, x in corners.tolist()]

    def _starts(self, axis: int) -> list[int]:
        side, last = self.size[axis], self.shape[axis] - self.size[axis]
        # Rounded first, or an overlap of 0.9 on 100 pixels would step by 9.
        step = max(int(round(side * (1 - self.overlap), 6)), 1)
        return [*range(0, last, step), last]

    def _at(self, y: int, x: int) -> Window:
        return Window(y, y + self.size[0], x, x + self.size[1])
