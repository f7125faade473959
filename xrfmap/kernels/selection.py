"""Networks of min and max that find the medians of a whole tile of neighbouring pixels.

The windows of a tile overlap. What they all share is sorted once; the tile is then halved again
and again, each half merging in what its own windows share and dropping the values that can no
longer be a median. See Adams, "Fast median filters using separable sorting networks" (2021).
"""

import functools
from dataclasses import dataclass

from xrfmap.grid import Shape

# The spans that a line of pixels has grown through, the widest last.
_Spans = tuple[range, ...]


@dataclass(frozen=True)
class Network:
    """A fixed sequence of min and max operations on numbered values.

    Attributes
    ----------
    footprint
        The pixels that the tile's windows cover. They are the first values, in row order.
    exchanges
        (a, b, low, high): `low` becomes min(a, b) and `high` max(a, b). Either may be None,
        if nothing needs it.
    medians
        The value that ends as each pixel's median, in the tile's row order.
    """

    footprint: Shape
    exchanges: list[tuple[int, int, int | None, int | None]]
    medians: list[int]


def median_network(size: Shape, tile: Shape) -> Network:
    """The network for odd windows of `size` over a `tile` that is no larger than a window."""
    builder = _Builder(size, tile)
    builder.solve((range(tile[0]), range(tile[1])), ((), ()), [], 0)
    medians = [builder.medians[pixel] for pixel in sorted(builder.medians)]
    needed, exchanges = set(medians), []
    for a, b, low, high in reversed(builder.exchanges):
        if low in needed or high in needed:
            needed |= {a, b}
            exchanges.append(
                (a, b, low if low in needed else None, high if high in needed else None)
            )
    return Network(builder.footprint, exchanges[::-1], medians)


class _Builder:
    def __init__(self, size: Shape, tile: Shape) -> None:
        self.size = size
        self.footprint = (size[0] + tile[0] - 1, size[1] + tile[1] - 1)
        self.exchanges: list[tuple[int, int, int, int]] = []
        self.medians: dict[Shape, int] = {}
        self.lines = functools.cache(self._lines)

    def solve(
        self, tile: tuple[range, range], grown: tuple[_Spans, _Spans], ranked: list[int], below: int
    ) -> None:
        """Find the medians of `tile` among the candidates `ranked`.

        `below` is the number of smaller values that have been dropped from the candidates.
        """
        shared = [range(tile[axis][-1], tile[axis][0] + self.size[axis]) for axis in (0, 1)]
        if not grown[0]:
            grown = ((shared[0],), (shared[1],))
            ranked = self.lines(1, tuple(shared[1]), grown[0])
        elif shared[0] != grown[0][-1]:
            ranked = self.merged(ranked, self.lines(0, _added(shared[0], grown[0]), grown[1]))
            grown = ((*grown[0], shared[0]), grown[1])
        else:
            ranked = self.merged(ranked, self.lines(1, _added(shared[1], grown[1]), grown[0]))
            grown = (grown[0], (*grown[1], shared[1]))

        area = self.size[0] * self.size[1]
        unseen = area - len(shared[0]) * len(shared[1])
        highest = area // 2 - below
        lowest = max(highest - unseen, 0)
        ranked, below = ranked[lowest : highest + 1], below + lowest

        rows, columns = tile
        if len(rows) == len(columns) == 1:
            self.medians[rows[0], columns[0]] = ranked[0]
        elif len(rows) > len(columns):
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                self.solve((half, columns), grown, ranked, below)
        else:
            for half in (columns[: len(columns) // 2], columns[len(columns) // 2 :]):
                self.solve((rows, half), grown, ranked, below)

    def _lines(self, axis: int, places: tuple[int, ...], spans: _Spans) -> list[int]:
        """The rows (axis 0) or columns at `places`, over the last of `spans`, sorted together."""
        if len(places) > 1:
            half = len(places) // 2
            return self.merged(
                self.lines(axis, places[:half], spans), self.lines(axis, places[half:], spans)
            )
        before = self.lines(axis, places, spans[:-1]) if len(spans) > 1 else []
        place, width = places[0], self.footprint[1]
        added = _added(spans[-1], spans[:-1])
        pixels = [at * width + place if axis else place * width + at for at in added]
        return self.merged(before, self.ranked(pixels))

    def ranked(self, values: list[int]) -> list[int]:
        half = len(values) // 2
        return (
            self.merged(self.ranked(values[:half]), self.ranked(values[half:])) if half else values
        )

    def merged(self, first: list[int], second: list[int]) -> list[int]:
        """Batcher's odd-even merge, for lists of any length."""
        if not first or not second:
            return first or second
        if len(first) == len(second) == 1:
            return self.exchanged(first[0], second[0])
        evens, odds = self.merged(first[::2], second[::2]), self.merged(first[1::2], second[1::2])
        merged = evens[:1]
        for odd, even in zip(odds, evens[1:], strict=False):
            merged += self.exchanged(odd, even)
        return merged + evens[len(odds) + 1 :] + odds[len(evens) - 1 :]

    def exchanged(self, a: int, b: int) -> list[int]:
        low = self.footprint[0] * self.footprint[1] + 2 * len(self.exchanges)
        self.exchanges.append((a, b, low, low + 1))
        return [low, low + 1]


def _added(span: range, before: _Spans) -> tuple[int, ...]:
    return tuple(at for at in span if not before or at not in before[-1])
