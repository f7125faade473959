"""Writing the chunks of a block side by side, since a job ends with its last block's writing."""

import math
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from xrfmap.store.chunks import ChunkFiles

_BYTES_WORTH_A_THREAD = 2**21
_MOST_UNCOMPRESSED_AT_ONCE = 16
_PROBED_CHUNK_BYTES = range(2**20, 2**32)
# A prime step, so that the stripes do not line up with the columns of a map.
_STRIPE_BYTES, _STRIPE_STEP = 512, 97
_LEAST_GAIN = 0.1
_helpers = ThreadPoolExecutor(32, "xrfmap-writer")


class _Chunk(NamedTuple):
    files: ChunkFiles
    path: str
    values: np.ndarray


def write_all(writes: list[tuple[ChunkFiles, tuple[slice, ...], np.ndarray]]) -> None:
    """Each has the arguments of `ChunkFiles.write`."""
    uncompressed: list[_Chunk] = []
    large: list[list[_Chunk]] = []
    small: list[_Chunk] = []
    for files, index, values in writes:
        is_noise, parts = _is_noise(files, values), files.cut(index, values)
        others: list[_Chunk] = []
        for path, part in parts.items():
            has_room = len(uncompressed) < _MOST_UNCOMPRESSED_AT_ONCE
            in_place = is_noise and has_room and part.shape == files.chunks
            (uncompressed if in_place else others).append(_Chunk(files, path, part))
        if values.nbytes < _BYTES_WORTH_A_THREAD:
            small += others
        elif len(parts) == 2:
            # With more, the threads' copies would take too much memory.
            large += [[chunk] for chunk in others]
        elif others:
            large.append(others)
    with _written_meanwhile(uncompressed):
        own, *batches = [*large, small]
        helping = [_helpers.submit(_write_copies, batch) for batch in batches if batch]
        try:
            _write_copies(own)
        finally:
            # The values are the caller's buffers.
            wait(helping)
    for written in helping:
        written.result()


def _write_copies(batch: list[_Chunk]) -> None:
    for files, path, values in batch:
        whole = files.as_stored(values)
        if _is_noise(files, whole):
            with _written_meanwhile([_Chunk(files, path, whole)]):
                pass
        else:
            files.write_chunk(path, whole)


@contextmanager
def _written_meanwhile(uncompressed: list[_Chunk]) -> Iterator[None]:
    if not uncompressed:
        yield
        return
    from xrfmap.store.frame_threads import FrameThreads

    threads = FrameThreads()
    try:
        for _, path, values in uncompressed:
            threads.start(path, values)
        yield
    finally:
        unwritten = threads.finish()
    for files, path, values in uncompressed:
        if path in unwritten:
            files.write_chunk(path, values)


def _is_noise(files: ChunkFiles, values: np.ndarray) -> bool:
    """Whether they are better left uncompressed, judged from a hundredth of them.

    Fitted maps are floats with noise in every byte. Zstd ends up storing them as they are, but
    takes longer to find that out than a GPU takes to fit them.
    """
    if (
        math.prod(files.chunks) * files.dtype.itemsize not in _PROBED_CHUNK_BYTES
        or values.dtype != files.dtype.newbyteorder("<")
        or not values.flags.c_contiguous
        # Loading it for this alone would take longer than zstd does.
        or "numba" not in sys.modules
    ):
        return False
    plain = values.reshape(-1).view(np.uint8)
    stripes = plain[: plain.size - plain.size % _STRIPE_BYTES].reshape(-1, _STRIPE_BYTES)
    probe = stripes[::_STRIPE_STEP].tobytes()
    return len(files.codec.encode(probe)) >= (1 - _LEAST_GAIN) * len(probe)
