"""The most memory that a job takes in a fresh worker. benchmarks/scale.py holds it to the truth."""

import math
from dataclasses import dataclass

from xrfmap.engine.capacity import Capacity
from xrfmap.engine.plan import Pass, Plan
from xrfmap.engine.tiling import MB, Tiling
from xrfmap.grid import ceil_div
from xrfmap.io.placement import Placement
from xrfmap.io.readers.unpacked import MEMORY_BYTES as UNPACKED_BYTES
from xrfmap.io.source import Source
from xrfmap.kernels.device import GPU

# Python, the libraries and the kernels; on a GPU also the host's side of the CUDA context.
_PROCESS_BYTES = {"cpu": 300 * MB, "gpu": 1000 * MB}
_CONTEXT_BYTES = 700 * MB
# A stack, a heap and a compressor; on a GPU also the pinned ring.
_THREAD_BYTES = {"cpu": 4 * MB, "gpu": 12 * MB}
_INDEX_BYTES_A_CHUNK = 64
# Bright parts of a map compress less than the whole.
_DENSEST_TO_MEAN = 2


@dataclass(frozen=True)
class Memory:
    """In bytes. `card` is 0 for a job on the CPU."""

    host: int
    card: int = 0


def worker_memory(plan: Plan, tilings: list[Tiling], capacity: Capacity) -> Memory:
    """Threads keep their buffers, and CuPy keeps what each has freed, so their peaks add up."""
    source, threads = plan.scan.source, capacity.threads_a_worker
    hosts: list[int] = []
    cards: list[int] = []
    for pass_, tiling in zip(plan.passes, tilings, strict=True):
        busy = min(threads, ceil_div(len(tiling.blocks), capacity.workers))
        block = _block_memory(pass_, tiling, source, capacity.device == GPU)
        hosts += [block.host + _THREAD_BYTES[capacity.device.name]] * busy
        cards += [block.card] * busy
    host, card = (sum(sorted(needs)[-threads:]) for needs in (hosts, cards))
    host += _PROCESS_BYTES[capacity.device.name] + _shared_bytes(source.placement)
    return Memory(host, card and card + _CONTEXT_BYTES)


def _block_memory(pass_: Pass, tiling: Tiling, scan: Source, on_gpu: bool) -> Memory:
    piece, decoding = tiling.input_bytes, tiling.input_bytes
    computing = tiling.step_bytes
    if pass_.input is None:
        decoding = int(piece * _decoding_copies(scan, tiling))
        detectors = max(len(scan.field.detectors), 1)
        if detectors > 1 or scan.field.dtype != pass_.field.dtype:
            computing += (
                piece // detectors * pass_.field.dtype.itemsize // scan.field.dtype.itemsize
            )
    if not on_gpu:
        return Memory(piece + decoding + computing)
    results = 2 * _output_bytes(pass_, tiling)
    if tiling.route == "host":
        # CuPy rounds pinned memory up to a power of two.
        return Memory(2 ** math.ceil(math.log2(piece)) + decoding + results, piece + computing)
    return Memory(results, piece + decoding + computing)


def _output_bytes(pass_: Pass, tiling: Tiling) -> int:
    return sum(
        tiling.blocks[0].shrunk(step.stage.shrink).pixels * field.depth * field.dtype.itemsize
        for step in pass_.steps
        for field in step.stage.outputs.values()
        if field.is_map
    )


def _decoding_copies(scan: Source, tiling: Tiling) -> float:
    """What reading a piece takes besides the piece, in multiples of it."""
    if (placement := scan.placement) is None:
        return 1
    array = placement.arrays[0]
    copies = _stored_share(scan, placement) if array.compression else 0
    if array.chunks and tiling.route != "host":
        in_place = "shuffle" not in (array.compression or "") and math.prod(array.chunks) == (
            scan.chunks[1] * scan.field.depth
        )
        copies += not in_place
    return copies


def _stored_share(scan: Source, placement: Placement) -> float:
    stored = sum(file.stat().st_size for file in {f for a in placement.arrays for f in a.files})
    whole = sum(math.prod(array.shape) * array.dtype.itemsize for array in placement.arrays)
    return min(_DENSEST_TO_MEAN * stored / whole, 1)


def _shared_bytes(placement: Placement | None) -> int:
    """What the threads have in common: the index of the chunks, and very large ones decoded."""
    if placement is None:
        return 0
    chunks = sum(
        math.prod(map(ceil_div, array.shape, array.chunks))
        for array in placement.arrays
        if array.chunks
    )
    return _INDEX_BYTES_A_CHUNK * chunks + UNPACKED_BYTES * placement.large_tiles
