"""Handle the pixels that hold no value, because they are masked, NaN or not measured."""

from typing import Any

import numpy as np

from xrfmap.fields import CUBE, Field
from xrfmap.kernels.device import Array, Device
from xrfmap.ops.base import Piece


def core_valid(piece: Piece) -> Array | None:
    """`piece.valid` without the halo."""
    return None if piece.valid is None else piece.valid[piece.core.within(piece.window).slices]


def per_pixel(image: Array, field: Field) -> Array:
    """A (y, x) array, shaped to broadcast against an array with the dims of `field`."""
    return image[..., None] if field.dims == CUBE else image


def nan_where_invalid(device: Device, values: Array, valid: Array | None, field: Field) -> Array:
    """Return `values` in the dtype of `field`, with NaN where `valid` is False.

    `values` itself is not changed.
    """
    if valid is None:
        return values.astype(field.dtype, copy=False)
    values = device.xp.where(per_pixel(valid, field), values, field.dtype.type(np.nan))
    return values.astype(field.dtype, copy=False)


def valid_values(device: Device, planes: Array, valid: Array | None) -> Array | None:
    """Which values of an image or a stack are valid and not NaN; None if all must be."""
    if planes.dtype.kind == "f":
        numbers = planes == planes
        return numbers if valid is None else numbers & valid
    if valid is None:
        return None
    return device.xp.ascontiguousarray(device.xp.broadcast_to(valid, planes.shape))


def usable_values(piece: Piece, field: Field) -> Array | None:
    """Which values of a piece can be used; None if all can.

    A spectrum is valid or not as a whole, so for a cube the result is (y, x).
    """
    return (
        piece.valid if field.dims == CUBE else valid_values(piece.device, piece.data, piece.valid)
    )


def float_dtype(dtype: Any) -> np.dtype:
    """The narrowest float that holds the values of `dtype`, as far as any does."""
    return np.result_type(dtype, np.float32)
