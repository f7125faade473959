"""What the index of a chunked array tells of its content without decoding any of it."""

import math
from dataclasses import dataclass

import numpy as np

# With more, the table would take longer to make than a probe of each row.
MOST_CHUNKS = 2**18
_SLACK_BYTES = 16
# LZF, the weakest of the usual codecs, shrinks zeros 88 times.
_LEAST_RATIO_IF_EMPTY, _HEADER_BYTES = 32, 1024


@dataclass(frozen=True)
class Written:
    """The boxes of an array that were written. All else reads as its fill value.

    Attributes
    ----------
    starts, stops
        (boxes, rank).
    sizes
        The stored bytes of each box that is too large to be empty; 0 for the others.
    """

    starts: np.ndarray
    stops: np.ndarray
    sizes: np.ndarray

    @classmethod
    def everything(cls, shape: tuple[int, ...]) -> "Written":
        return cls(np.zeros((1, len(shape)), np.int64), np.array([shape]), np.zeros(1, np.int64))

    @classmethod
    def nothing(cls, rank: int) -> "Written":
        corners = np.zeros((0, rank), np.int64)
        return cls(corners, corners, np.zeros(0, np.int64))

    @classmethod
    def of_chunks(
        cls,
        origins: np.ndarray,
        sizes: np.ndarray,
        chunks: tuple[int, ...],
        shape: tuple[int, ...],
        fill: np.generic,
    ) -> "Written":
        """Describe chunks by their stored sizes. Empty ones would be the smallest, and alike."""
        plain = math.prod(chunks) * fill.itemsize
        # Written zeros and another fill value need not compress alike.
        slack = _SLACK_BYTES + (plain // 256 if fill else 0)
        limit = sizes.min(initial=plain) + slack
        if sizes.max(initial=0) > limit:
            # The size follows the content, so even the smallest may be too large to be empty.
            limit = min(limit, plain // _LEAST_RATIO_IF_EMPTY + _HEADER_BYTES)
        filled = (sizes > limit) & (sizes < plain)
        return cls(origins, np.minimum(origins + chunks, shape), sizes * filled)

    def inside(self, starts: np.ndarray, stops: np.ndarray) -> "Written":
        """Return what lies between two corners, counted from the first."""
        touched = ((self.starts < stops) & (self.stops > starts)).all(axis=1)
        first, last = self.starts[touched], self.stops[touched]
        whole = ((first >= starts) & (last <= stops)).all(axis=1)
        return Written(
            np.maximum(first, starts) - starts,
            np.minimum(last, stops) - starts,
            self.sizes[touched] * whole,
        )
