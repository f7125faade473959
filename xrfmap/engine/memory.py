"""Estimate a job's peak memory in a fresh worker. benchmarks/scale.py measures the real one."""

import math
from dataclasses import dataclass

from xrfmap.engine.capacity import Capacity
from xrfmap.engine.plan import Pass, Plan
from xrfmap.engine.tiling import MB, Tiling
from xrfmap.engine.workspaces import BLOCKS_BEING_WRITTEN
from xrfmap.grid import ceil_div
from xrfmap.kernels.device import GPU
from xrfmap.sources.base import Source
from xrfmap.store.writer import chunk_shape

# Python, the libraries, and the compilers while they make the kernels. On a GPU also the host's
# side of the CUDA context, and the readers' pinned buffers.
_PROCESS_BYTES = {"cpu": 360 * MB, "gpu": 1200 * MB}
_CONTEXT_BYTES = 750 * MB
# A stack, a heap of its own, and a compressor.
_THREAD_BYTES = 6 * MB


@dataclass(frozen=True)
class Memory:
    """Bytes of host and of GPU memory."""

    host: int
    gpu: int = 0


def worker_memory(plan: Plan, tilings: list[Tiling], capacity: Capacity) -> Memory:
    """Estimate one worker's peak. Threads and streams keep their buffers, so their peaks add up."""
    scan, threads, device = plan.scan.source, capacity.threads_a_worker, capacity.device.name
    hosts: list[int] = []
    gpus: list[int] = []
    on_shared_streams = fixed = fixed_on_gpu = 0
    for pass_, tiling in zip(plan.passes, tilings, strict=True):
        busy = min(threads, ceil_div(len(tiling.blocks), capacity.workers))
        block = _block_memory(pass_, tiling, scan, capacity.device == GPU and not pass_.on_host)
        for stage in (step.stage for step in pass_.steps):
            fixed += stage.fixed_bytes(busy, capacity.device == GPU)
            fixed_on_gpu += stage.fixed_bytes(0, on_gpu=True)
        at_once = min(tiling.pieces_at_once or busy, busy)
        begun = min(at_once + BLOCKS_BEING_WRITTEN, busy)
        hosts += [block.host + _THREAD_BYTES] * begun + [_THREAD_BYTES] * (busy - begun)
        if tiling.route == "host":
            gpus += [block.gpu] * busy
        else:
            held = block.gpu * at_once
            if scan.copies_to_read(tiling.piece, any(pass_.halo), tiling.route) >= 1:
                # CuPy may cut a small, lasting array from freed scratch memory, and need it anew.
                held += tiling.input_bytes
            on_shared_streams = max(on_shared_streams, held)
    # At worst, each thread has had one of the most demanding blocks.
    host, gpu = (sum(sorted(needs)[-threads:]) for needs in (hosts, gpus))
    host += _PROCESS_BYTES[device] + scan.kept_bytes() + fixed
    # The driver samples the scan, and so does a worker that joins late.
    if any(step.stage.sampled or step.stage.scalers for step in plan.steps.values()):
        host += plan.scan.sampler.peak_bytes()
    gpu += on_shared_streams + (_CONTEXT_BYTES + fixed_on_gpu) * (capacity.device == GPU)
    return Memory(host, gpu)


def _block_memory(pass_: Pass, tiling: Tiling, scan: Source, on_gpu: bool) -> Memory:
    piece, computing = tiling.input_bytes, tiling.step_bytes
    # An earlier step's chunk is held as it is stored, and also decoded if a halo cuts it.
    reading = piece * (1 + any(pass_.halo))
    if pass_.input is None:
        reading = int(piece * scan.copies_to_read(tiling.piece, any(pass_.halo), tiling.route))
        detectors, stored = max(len(scan.field.detectors), 1), scan.field.dtype
        if detectors > 1 or stored != pass_.field.dtype:
            computing += piece // detectors // stored.itemsize * pass_.field.dtype.itemsize
    # Chunks are copied and compressed once the last piece's scratch memory is free.
    maps, writing = tiling.output_bytes, 2 * _chunks_written_at_once(pass_, tiling)
    if not on_gpu:
        return Memory(piece + maps + max(reading + computing, writing))
    # Both ways, data passes through pinned memory, which CuPy rounds up to a power of two.
    results = 2 * maps + writing
    if tiling.route == "host":
        return Memory(2 ** (piece - 1).bit_length() + reading + results, piece + computing)
    return Memory(results, piece + reading + computing)


def _chunks_written_at_once(pass_: Pass, tiling: Tiling) -> int:
    """Return the bytes of one chunk of each map."""
    total = 0
    for step in pass_.steps_and_levels:
        owned = tiling.blocks[0].shrunk(step.stage.shrink).shape
        for field in (field for field in step.stage.outputs.values() if field.is_map):
            chunk = chunk_shape(field, owned)
            total += math.prod(chunk) * field.dtype.itemsize
    return total
