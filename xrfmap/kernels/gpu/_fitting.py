"""Prepare and launch the three fit kernels: the code that they share."""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from xrfmap.grid import ceil_div, rounded_up
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import cuda

# As in warps.cuh and pivoting.cuh.
PIXELS, _TILE, _MOST_COLUMNS_IN_REGISTERS = 4, 8, 96
# Shared memory that a kernel may use without asking, and what ours declare statically.
_PLAIN_SHARED_BYTES, _STATIC_SHARED_BYTES = 48 * 1024, 256
_SPILL_BYTES = 64 * 2**20
_CACHE_LINE = 128
_TOTAL_THREADS, _TOTAL_PIXELS_PER_THREAD, _MOST_BLOCKS_IN_Y = 128, 64, 65535
_NULL = np.uintp(0)

# Starts a kernel, given the number of pixels and the arguments that all fit kernels begin with.
Launch = Callable[[int, tuple[Any, ...]], None]


class Constants:
    """Arrays that stay on the GPU for as long as this object lives."""

    def __init__(self) -> None:
        self._held: list[Array] = []

    def send(self, *arrays: np.ndarray) -> list[np.uintp]:
        """Upload the arrays in one copy, each on a cache line, and return their addresses."""
        starts = np.cumsum([0, *(rounded_up(array.nbytes, _CACHE_LINE) for array in arrays)])
        packed = np.zeros(starts[-1], np.uint8)
        for start, array in zip(starts, arrays, strict=False):
            packed[start : start + array.nbytes] = array.ravel().view(np.uint8)
        self._held.append(cupy.asarray(packed))
        return [np.uintp(self._held[-1].data.ptr + int(start)) for start in starts[:-1]]


@dataclass(frozen=True)
class _Prepared:
    constants: Constants
    launch: Launch
    total: Any


_preparing = threading.Lock()
_prepared: weakref.WeakKeyDictionary[Any, dict[np.dtype, _Prepared]] = weakref.WeakKeyDictionary()


def run(
    prepare: Callable[[Any, np.dtype, Constants], Launch],
    problem: Any,
    spectra: Array,
    valid: Array | None,
) -> tuple[Array, Array]:
    """Fit `spectra`.

    `prepare` is called once for a problem and a dtype. It must keep no reference to the problem.
    """
    prepared = _prepared.get(problem, {}).get(spectra.dtype)
    if prepared is None:
        prepared = _prepare_once(prepare, problem, spectra.dtype)
    (pixels, depth), (lo, hi) = spectra.shape, problem.channels
    maps, total = cupy.empty((problem.rows, pixels), np.float32), cupy.zeros(hi - lo)
    kept = _NULL if valid is None else cupy.ascontiguousarray(valid)
    source = (cupy.ascontiguousarray(spectra), kept, pixels, depth, lo)
    down = min(ceil_div(pixels, _TOTAL_PIXELS_PER_THREAD), _MOST_BLOCKS_IN_Y)
    grid = (ceil_div(hi - lo, _TOTAL_THREADS), down)
    prepared.total(grid, (_TOTAL_THREADS,), (*source, hi - lo, total))
    prepared.launch(pixels, (*source, maps))
    return maps, total


def _prepare_once(
    prepare: Callable[[Any, np.dtype, Constants], Launch], problem: Any, dtype: np.dtype
) -> _Prepared:
    with _preparing:
        known = _prepared.setdefault(problem, {})
        if dtype not in known:
            constants = Constants()
            launch = prepare(problem, dtype, constants)
            # Other threads will read the constants from other streams.
            cupy.cuda.get_current_stream().synchronize()
            total = cuda.kernel("fit_total", "fit_total", T=dtype)
            known[dtype] = _Prepared(constants, launch, total)
        return known[dtype]


def tableau_stride(columns: int) -> int:
    return rounded_up(columns, _TILE)


def tiled_cells(stride: int) -> int:
    return stride * (stride + _TILE) // 2


def margins_bytes(stride: int) -> int:
    """The size of pivoting.cuh's `Margins`."""
    in_registers = stride <= _MOST_COLUMNS_IN_REGISTERS
    return 8 * (4 * stride + (2 if in_registers else tiled_cells(stride)))


def resident_threads(stride: int) -> int:
    """The number of threads that a multiprocessor has registers for, if these hold tableaus."""
    if stride <= 40 or stride > _MOST_COLUMNS_IN_REGISTERS:
        return 512
    return 384 if stride <= 48 else 256


def with_workspace(
    name: str, threads: int, workspace: int, arguments: tuple[Any, ...], macros: dict[str, Any]
) -> Launch:
    """Compile a kernel whose blocks each fit `PIXELS` pixels, and return its launcher.

    A block's `workspace` bytes are in shared memory if they fit, and in global memory if not.
    """
    most = _most_shared_bytes() - _STATIC_SHARED_BYTES
    shared = workspace <= most
    kernel = cuda.kernel(name, f"fit_{name}", SHARED=shared, WORKSPACE_BYTES=workspace, **macros)
    if shared and workspace > _PLAIN_SHARED_BYTES - _STATIC_SHARED_BYTES:
        kernel.max_dynamic_shared_size_bytes = most

    def in_shared_memory(pixels: int, common: tuple[Any, ...]) -> None:
        grid = (ceil_div(pixels, PIXELS),)
        kernel(grid, (threads,), (*common, _NULL, *arguments), shared_mem=workspace)

    def spilled(pixels: int, common: tuple[Any, ...]) -> None:
        blocks = min(ceil_div(pixels, PIXELS), ceil_div(_SPILL_BYTES, workspace))
        spill = cupy.empty(blocks * workspace, np.uint8)
        kernel((blocks,), (threads,), (*common, spill, *arguments))

    return in_shared_memory if shared else spilled


@functools.cache
def _most_shared_bytes() -> int:
    return int(cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"])
