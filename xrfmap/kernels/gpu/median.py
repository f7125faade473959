"""Median filter: selection networks in registers, and radix selection where those do not fit."""

import functools
from typing import get_args

import cupy
import numpy as np

from xrfmap.grid import Shape, Window, ceil_div
from xrfmap.kernels.device import Array
from xrfmap.kernels.edges import Mode
from xrfmap.kernels.gpu import cuda
from xrfmap.kernels.selection import median_network

_THREADS_Y, _THREADS_X = 4, 32
# The largest windows that a network serves better than radix selection, by the bytes in a value.
# It is slow to compile, and spills once its values outnumber a thread's 255 registers.
_LARGEST_NETWORK = {1: 11 * 11, 2: 13 * 13, 4: 15 * 15, 8: 11 * 10}
# Beyond this height, a block has shared memory for only one row of pixels a warp.
_TALLEST_FOR_TILES = 47


def median(planes: Array, size: Shape, core: Window, mode: Mode, cval: float) -> Array:
    key = np.dtype(np.uint64 if planes.itemsize == 8 else np.uint32)
    macros = {"T": planes.dtype, "KEY": key, "HEIGHT": size[0], "WIDTH": size[1]}
    tile = (4 if size[0] <= _TALLEST_FOR_TILES else 1, 1)
    if size[0] * size[1] <= _LARGEST_NETWORK[planes.itemsize]:
        tile = (min(size[0], 4), min(size[1], 2))
        macros["NETWORK"] = _network_code(size, tile)
    kernel = cuda.kernel("median", "median", TILE_Y=tile[0], TILE_X=tile[1], **macros)

    out = cupy.empty((len(planes), *core.shape), planes.dtype)
    down = ceil_div(core.shape[0], _THREADS_Y * tile[0])
    across = ceil_div(core.shape[1], _THREADS_X * tile[1])
    layout = (*planes.shape[1:], core.y0, core.x0, *core.shape, get_args(Mode).index(mode))
    kernel(
        (len(planes) * down * across,),
        (_THREADS_X, _THREADS_Y),
        (cupy.ascontiguousarray(planes), *map(np.int32, layout), planes.dtype.type(cval), out),
    )
    return out


@functools.lru_cache(maxsize=16)
def _network_code(size: Shape, tile: Shape) -> str:
    """The network in the macros of median.cu. A pixel is loaded just before it is first used."""
    network = median_network(size, tile)
    unloaded = set(range(network.footprint[0] * network.footprint[1]))
    code = []

    def used(value: int) -> int:
        if value in unloaded:
            unloaded.remove(value)
            code.append("IN({},{},{})".format(value, *divmod(value, network.footprint[1])))
        return value

    for a, b, low, high in network.exchanges:
        pair = f"{used(a)},{used(b)}"
        code += [f"{op}({to},{pair})" for op, to in (("MIN", low), ("MAX", high)) if to is not None]
    for pixel, value in enumerate(network.medians):
        code.append(f"OUT({pixel},{used(value)})")
    return "".join(code)
