"""The most memory that a job takes in a fresh worker. benchmarks/scale.py holds it to the truth."""

import math
from dataclasses import dataclass

from xrfmap.engine.capacity import Capacity
from xrfmap.engine.plan import Pass, Plan
from xrfmap.engine.tiling import MB, Tiling
from xrfmap.engine.workspaces import BLOCKS_BEING_WRITTEN
from xrfmap.grid import Shape, ceil_div, rounded_up
from xrfmap.kernels.device import GPU
from xrfmap.readers import large_chunks
from xrfmap.sources.base import Source
from xrfmap.sources.geometry.placement import Placement
from xrfmap.store.writer import chunk_shape

# Python, the libraries, and the compilers while they make the kernels. On a GPU also the host's
# side of the CUDA context, and the readers' pinned buffers.
_PROCESS_BYTES = {"cpu": 360 * MB, "gpu": 1200 * MB}
_CONTEXT_BYTES = 750 * MB
# A stack, a heap of its own, and a compressor.
_THREAD_BYTES = 6 * MB
# The index, what sorting it takes, and HDF5's own cache while it lists the chunks.
_INDEX_BYTES_A_CHUNK = 64
# The bright parts of a map compress less than the whole.
_DENSEST_TO_MEAN = 2


@dataclass(frozen=True)
class Memory:
    """In bytes. `card` is 0 for a job on the CPU."""

    host: int
    card: int = 0


def worker_memory(plan: Plan, tilings: list[Tiling], capacity: Capacity) -> Memory:
    """A thread keeps its buffers, and CuPy what each stream has freed, so their peaks add up."""
    scan, threads, device = plan.scan.source, capacity.threads_a_worker, capacity.device.name
    hosts: list[int] = []
    cards: list[int] = []
    on_shared_streams = 0
    for pass_, tiling in zip(plan.passes, tilings, strict=True):
        busy = min(threads, ceil_div(len(tiling.blocks), capacity.workers))
        block = _block_memory(pass_, tiling, scan, capacity.device == GPU and not pass_.on_host)
        at_once = min(tiling.pieces_at_once or busy, busy)
        begun = min(at_once + BLOCKS_BEING_WRITTEN, busy)
        hosts += [block.host + _THREAD_BYTES] * begun + [_THREAD_BYTES] * (busy - begun)
        if tiling.route == "host":
            cards += [block.card] * busy
        else:
            held = block.card * at_once
            if _copies_to_read(scan, tiling, any(pass_.halo)) >= 1:
                # CuPy may cut a small, lasting array from freed scratch memory, and need it anew.
                held += tiling.input_bytes
            on_shared_streams = max(on_shared_streams, held)
    # At worst, each thread has had one of the most demanding blocks.
    host, card = (sum(sorted(needs)[-threads:]) for needs in (hosts, cards))
    host += _PROCESS_BYTES[device] + _kept_by_the_reader(scan.placement)
    return Memory(host, card + on_shared_streams + _CONTEXT_BYTES * (capacity.device == GPU))


def _block_memory(pass_: Pass, tiling: Tiling, scan: Source, on_gpu: bool) -> Memory:
    piece, computing = tiling.input_bytes, tiling.step_bytes
    # An earlier step's chunk is held as it is stored, and also decoded if a halo cuts it.
    reading = piece * (1 + any(pass_.halo))
    if pass_.input is None:
        reading = int(piece * _copies_to_read(scan, tiling, any(pass_.halo)))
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
    """The bytes of one chunk of each map, or of both where a block has two."""
    total = 0
    for step in pass_.steps_and_levels:
        owned = tiling.blocks[0].shrunk(step.stage.shrink).shape
        for field in (field for field in step.stage.outputs.values() if field.is_map):
            chunk = chunk_shape(field, owned)
            count = math.prod(map(ceil_div, field.shape_of(owned), chunk))
            total += (2 if count == 2 else 1) * math.prod(chunk) * field.dtype.itemsize
    return total


def _copies_to_read(scan: Source, tiling: Tiling, halo: bool) -> float:
    """What reading a piece takes besides the piece, as a multiple of it."""
    if (placement := scan.placement) is None:
        return 1
    array, piece = placement.arrays[0], tiling.piece
    in_order = tuple(axis for axis in placement.axes if axis != "detector") == placement.dims
    mirrored = placement.raster.snake and piece[1] < placement.raster.shape[1]
    if array.chunks is None:
        return mirrored + (not in_order or array.fortran or scan.route == "host")
    shifted = halo or scan.field.map_shape != placement.raster.shape
    touched, inside = _in_chunks(piece, scan.chunks, shifted)
    if "detector" in placement.axes:
        # A chunk is read whole, with any detectors in it that were not chosen.
        together = array.chunks[placement.axes.index("detector")]
        touched *= max(together / len(scan.field.detectors), 1)
    copies = touched * _stored_share(placement)
    if scan.route == "host":
        # A library decodes whole chunks, and gathers them in an array of its own.
        copies += touched + 1
    elif tiling.route != "host":
        # The card decodes a chunk in place only if it is one run of the piece.
        one_run = in_order and math.prod(array.chunks) == scan.chunks[1] * scan.field.depth
        copies += touched - inside * (one_run and "shuffle" not in (array.compression or ""))
    # Detectors that are stored apart are read one after another.
    return mirrored + copies / len(placement.arrays)


def _in_chunks(piece: Shape, chunks: Shape, shifted: bool) -> tuple[float, float]:
    """The pixels in the chunks that a piece touches, and in those wholly inside, for each own."""
    touched = inside = 1 / math.prod(piece)
    for side, chunk in zip(piece, chunks, strict=True):
        extra = chunk if shifted and chunk > 1 else 0
        touched *= rounded_up(side, chunk) + extra
        inside *= max(side // chunk * chunk - extra, 0)
    return touched, inside


def _stored_share(placement: Placement) -> float:
    """The most that the stored bytes of a piece are taken to be, of its decoded ones."""
    files = {file for array in placement.arrays for file in array.files}
    stored = sum(file.stat().st_size for file in files)
    whole = sum(math.prod(array.shape) * array.dtype.itemsize for array in placement.arrays)
    return min(_DENSEST_TO_MEAN * stored / whole, 1)


def _kept_by_the_reader(placement: Placement | None) -> int:
    """For all threads: the index of the chunks, and very large chunks once they are decoded."""
    if placement is None:
        return 0
    chunked = [(array.shape, array.chunks) for array in placement.arrays if array.chunks]
    chunks = sum(math.prod(map(ceil_div, *sizes)) for sizes in chunked)
    decoded = any(isinstance(array, large_chunks.LargeChunks) for array in placement.arrays)
    return _INDEX_BYTES_A_CHUNK * chunks + large_chunks.MEMORY_BYTES * decoded
