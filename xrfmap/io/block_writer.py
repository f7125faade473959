"""Writing the chunks of a block side by side, since a job ends with its last block's writing."""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from xrfmap.io.chunks import ChunkFiles

_BYTES_WORTH_A_THREAD = 2**21
_MOST_UNCOMPRESSED_AT_ONCE = 16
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
        is_noise = files.would_hardly_shrink(values)
        others: list[_Chunk] = []
        for path, part in files.cut(index, values).items():
            has_room = len(uncompressed) < _MOST_UNCOMPRESSED_AT_ONCE
            in_place = is_noise and has_room and part.shape == files.chunks
            (uncompressed if in_place else others).append(_Chunk(files, path, part))
        if values.nbytes < _BYTES_WORTH_A_THREAD:
            small += others
        elif len(others) == 2:
            # With more, the threads' copies would take too much memory.
            large += [others[:1], others[1:]]
        elif others:
            large.append(others)
    if not uncompressed:
        return _write_in_threads([*large, small])
    # It loads numba.
    from xrfmap.io.frame_threads import being_written

    with being_written({chunk.path: chunk.values for chunk in uncompressed}) as unwritten:
        _write_in_threads([*large, small])
    return _write([chunk for chunk in uncompressed if chunk.path in unwritten])


def _write(batch: list[_Chunk]) -> None:
    for files, path, values in batch:
        files.write_chunk(path, values)


def _write_in_threads(batches: list[list[_Chunk]]) -> None:
    own, *others = batches
    helping = [_helpers.submit(_write, batch) for batch in others if batch]
    try:
        _write(own)
    finally:
        # The values are the caller's buffers.
        wait(helping)
    for written in helping:
        written.result()
