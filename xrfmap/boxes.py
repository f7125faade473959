"""Arithmetic on boxes: tuples of slices into an array of any rank."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

Box = tuple[slice, ...]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_at(origin: np.ndarray, chunks: tuple[int, ...]) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(origin.tolist(), chunks, strict=True))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def within(box: Box, outer: Box) -> Box:
    """`box` counted from the corner of `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def overlap(first: Box, second: Box) -> Box | None:
    shared = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return shared if all(part.start < part.stop for part in shared) else None


def chunks_in(box: Box, chunks: tuple[int, ...]) -> Iterator[Box]:
    """`box` cut at the edges of chunks."""
    cuts = [
        [
            slice(max(start, part.start), min(start + size, part.stop))
            for start in range(part.start - part.start % size, part.stop, size)
        ]
        for part, size in zip(box, chunks, strict=True)
    ]
    return itertools.product(*cuts)


def slab_shape(shape: tuple[int, ...], values: int) -> tuple[int, ...]:
    """The largest block of at most `values` that lies in one run of a C-ordered array."""
    return tuple(
        min(size, max(values // math.prod(shape[axis + 1 :]), 1)) for axis, size in enumerate(shape)
    )
