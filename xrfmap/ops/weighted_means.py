"""Means of neighbouring pixels under separable weights, and the variance of those means."""

from dataclasses import dataclass

import numpy as np

from xrfmap.fields import IMAGE, Field
from xrfmap.kernels.device import Array
from xrfmap.kernels.edges import Mode, extended
from xrfmap.ops.base import Piece
from xrfmap.ops.gaps import per_pixel


@dataclass(frozen=True, eq=False)
class WeightedMeans:
    """A filter that leaves out missing pixels.

    Its methods take arrays over a piece's window, with the dims of `field`, and give arrays over
    its core. `kept` says which values are there, and is None if all are.

    Attributes
    ----------
    profiles
        The weights along y and along x. Each is of odd length and sums to 1.
    """

    profiles: tuple[np.ndarray, ...]
    mode: Mode

    def means(
        self, piece: Piece, field: Field, values: Array, kept: Array | None, cval: float = 0.0
    ) -> Array:
        """The filtered values, in the dtype of `field`."""
        if kept is None:
            return self._filtered(piece, field, values, cval)
        kept = per_pixel(kept, field)
        total = self._filtered(piece, field, piece.device.xp.where(kept, values, 0), cval)
        with np.errstate(invalid="ignore"):
            return total / self._filtered(piece, field, kept, 1.0)

    def variances(self, piece: Piece, field: Field, variances: Array, kept: Array | None) -> Array:
        """The variance of `means` of an image or a stack with these independent variances."""
        if kept is not None:
            variances = piece.device.xp.where(kept, variances, 0)
        core = piece.core.within(piece.window).slices
        with np.errstate(invalid="ignore"):
            for axis, profile, part in zip((-2, -1), self.profiles, core, strict=True):
                variances = self._along(piece, variances.swapaxes(0, axis), profile, part)
                variances = variances.swapaxes(0, axis)
            if kept is None:
                return variances
            return variances / self._filtered(piece, field, kept, 1.0) ** 2

    def _filtered(self, piece: Piece, field: Field, values: Array, cval: float) -> Array:
        weights = {
            field.dims.index(d): profile for d, profile in zip(IMAGE, self.profiles, strict=True)
        }
        values = values.astype(field.dtype, copy=False)
        filtered = piece.device.kernels("smooth").correlate(values, weights, self.mode, cval)
        return filtered[field.index(piece.core.within(piece.window))]

    def _along(self, piece: Piece, variances: Array, profile: np.ndarray, core: slice) -> Array:
        """Filter `variances` with the squared weights along their first axis, over `core`."""
        xp, length, radius = piece.device.xp, len(variances), len(profile) // 2
        kernels = piece.device.kernels("smooth")
        result = kernels.correlate(variances, {0: profile**2}, "constant", 0.0)
        rows = np.arange(length)[core]
        rim = rows[(rows < radius) | (rows >= length - radius)]
        if self.mode == "constant" or not len(rim):
            return result[core]
        # A pixel that also stands for some beyond the edge has the sum of their weights.
        offsets = np.arange(len(profile))
        stands_for = extended(-radius, length + radius, length, self.mode)[rim[:, None] + offsets]
        weights = np.zeros(stands_for.shape)
        np.add.at(
            weights, (np.arange(len(rim))[:, None], stands_for - rim[:, None] + radius), profile
        )
        squares = xp.asarray(weights.T**2).reshape(len(profile), -1, *[1] * (variances.ndim - 1))
        neighbours = xp.asarray((rim + offsets[:, None] - radius).clip(0, length - 1))
        result[xp.asarray(rim)] = sum(
            squares[k] * variances[neighbours[k]] for k in range(len(profile))
        )
        return result[core]
