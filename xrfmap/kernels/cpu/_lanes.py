"""Turns spectra of any dtype into float32 vectors that hold one channel of sixteen pixels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from xrfmap.kernels.cpu._vectors import LANES, double, internal, item, load, store


@intrinsic
def _transpose(_: Any, square: Any, target: Any, offset: Any, stride: Any) -> Any:
    """Store the columns of a float32 `square` of LANES rows, `stride` apart from `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, out = (
            context.make_array(signature.args[i])(context, builder, values[i]).data for i in (0, 1)
        )
        pointer = ir.VectorType(ir.FloatType(), LANES).as_pointer()
        rows = [
            builder.load(cgutils.pointer_add(builder, source, 4 * LANES * row, pointer), align=4)
            for row in range(LANES)
        ]
        # Each round swaps one bit of the row's index with the same bit of the lane's.
        for bit in (1, 2, 4, 8):
            lower = [lane + (LANES - bit) * bool(lane & bit) for lane in range(LANES)]
            orders = [
                ir.VectorType(cgutils.int32_t, LANES)([lane + by for lane in lower])
                for by in (0, bit)
            ]
            rows = [
                builder.shuffle_vector(rows[row & ~bit], rows[row | bit], orders[bool(row & bit)])
                for row in range(LANES)
            ]
        for index, row in enumerate(rows):
            at = builder.add(values[2], builder.mul(values[3], cgutils.intp_t(index)))
            builder.store(row, builder.bitcast(builder.gep(out, [at]), pointer), align=4)
        return context.get_dummy_value()

    return types.none(square, target, types.intp, types.intp), generate


@internal
def into_lanes(
    spectra: np.ndarray,
    valid: np.ndarray,
    first: int,
    lo: int,
    at: int,
    total: np.ndarray,
    square: np.ndarray,
    target: np.ndarray,
    offset: int,
) -> None:
    """Move LANES channels of LANES pixels into `target` (channel, lane), and add them to `total`.

    The pixels start at `first`, and the channels `at` beyond `lo`. An invalid pixel, and whatever
    lies beyond the last pixel or the end of `total`, is 0. `square` is scratch.
    """
    depth, whole, added = spectra.shape[1], at + LANES <= len(total), double(0.0)
    for row in range(LANES):
        start = (first + row) * depth + lo + at
        wanted = first + row < len(spectra) and valid[np.uint64(first + row)]
        if wanted and whole:
            values = load(spectra, start)
            store(square, row * LANES, values)
            added += values
        else:
            store(square, row * LANES, 0.0)
            for channel in range(len(total) - at if wanted else 0):
                square[row, channel] = item(spectra, start + channel)
                total[at + channel] += item(spectra, start + channel)
    if whole:
        store(total, at, load(total, at) + added)
    _transpose(square, target, offset, target.shape[1])
