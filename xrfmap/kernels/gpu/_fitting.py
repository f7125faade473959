"""What the launches of the three fit kernels have in common."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from xrfmap.grid import ceil_div, rounded_up
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import cuda
from xrfmap.kernels.problems import Columns

# Shared memory that a kernel may use without asking, and what ours declare statically.
_PLAIN_SHARED_BYTES, _STATIC_SHARED_BYTES = 48 * 1024, 256
# A quad of channels for each lane of a warp.
WARP_CHANNELS = 128
_SPILL_BYTES = 64 * 2**20
_TOTAL_THREADS, _TOTAL_PIXELS_PER_THREAD, _MOST_BLOCKS_IN_Y = 128, 64, 65535

_uploading = threading.Lock()
_uploads: weakref.WeakKeyDictionary[Any, tuple[Array, ...]] = weakref.WeakKeyDictionary()


def uploaded(problem: Any, arrays: Callable[[], Iterable[np.ndarray]]) -> tuple[Array, ...]:
    """`arrays()` on the card. They are sent once, and stay for as long as `problem` lives."""
    with _uploading:
        if problem not in _uploads:
            sent = tuple(cupy.asarray(array, order="C") for array in arrays())
            # Other threads will read them from other streams.
            cupy.cuda.get_current_stream().synchronize()
            _uploads[problem] = sent
        return _uploads[problem]


def tableau_bytes(stride: int) -> int:
    """As in pivoting.cuh."""
    return 8 * ((stride + 3) * stride + 2)


def in_fours(columns: Columns, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The values and spans of a `Banded<width>`."""
    values = np.pad(columns.values, ((0, 0), (0, width - columns.values.shape[1])))
    # Eight lanes read a cache line of 32 channels together.
    return values, (columns.spans + np.array([0, 31], np.int32)) // 32 * 8


class Launch:
    """The arguments that every fit kernel starts with, and the results that it leaves."""

    def __init__(self, problem: Any, spectra: Array, valid: Array | None) -> None:
        self.pixels, depth = spectra.shape
        self.dtype = spectra.dtype
        lo, hi = problem.channels
        self.maps = cupy.empty((problem.rows, self.pixels), np.float32)
        self.total = cupy.zeros(hi - lo)
        kept = np.uintp(0) if valid is None else cupy.ascontiguousarray(valid)
        source = (cupy.ascontiguousarray(spectra), kept, self.pixels, depth, lo)
        self.arguments = (*source, self.maps)
        down = min(ceil_div(self.pixels, _TOTAL_PIXELS_PER_THREAD), _MOST_BLOCKS_IN_Y)
        cuda.kernel("fit_total", "fit_total", T=self.dtype)(
            (ceil_div(hi - lo, _TOTAL_THREADS), down),
            (_TOTAL_THREADS,),
            (*source, hi - lo, self.total),
        )

    def block_per_pixel(
        self, name: str, workspace: int, arguments: tuple[Any, ...], **macros: Any
    ) -> None:
        """Run a kernel whose blocks each need `workspace` bytes of scratch memory."""
        workspace = rounded_up(workspace, 16)
        most = _most_shared_bytes() - _STATIC_SHARED_BYTES
        shared = workspace <= most
        kernel = cuda.kernel(name, f"fit_{name}", T=self.dtype, SHARED=shared, **macros)
        if shared and workspace > _PLAIN_SHARED_BYTES - _STATIC_SHARED_BYTES:
            kernel.max_dynamic_shared_size_bytes = most
        blocks = self.pixels if shared else min(self.pixels, ceil_div(_SPILL_BYTES, workspace))
        spill = np.uintp(0) if shared else cupy.empty(blocks * workspace, np.uint8)
        kernel(
            (blocks,),
            (macros["THREADS"],),
            (*self.arguments, spill, workspace, *arguments),
            shared_mem=workspace if shared else 0,
        )


@functools.cache
def _most_shared_bytes() -> int:
    return int(cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"])
