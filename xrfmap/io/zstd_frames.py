"""A chunk as a zstd frame (RFC 8878), with no copy where it would hardly shrink.

Fitted maps are floats with noise in every byte. Zstd ends up storing them as they are, but takes
longer to find that out than a GPU takes to fit them.
"""

import struct
from typing import Any

import numpy as np
import xxhash
from numcodecs import Zstd

_LEAST_PROBED_BYTES, _MOST_PROBED_BYTES = 2**20, 2**32 - 1
# A prime step, so that the stripes do not line up with the columns of a map.
_STRIPE_BYTES, _STRIPE_STEP = 512, 97
_LEAST_GAIN = 0.1
# The magic number; a size of four bytes and a checksum; a window of 512 KiB.
_FRAME_START = b"\x28\xb5\x2f\xfd\x84\x48"
_BLOCK_BYTES = 2**17


def frame(values: Any, level: int) -> list[Any]:
    """Buffers that make up the frame of `values`, a contiguous buffer, with its checksum."""
    plain = np.frombuffer(values, np.uint8)
    if _worth_compressing(plain, level):
        return [Zstd(level, checksum=True).encode(plain)]
    return _uncompressed(plain.data)


def _worth_compressing(plain: np.ndarray, level: int) -> bool:
    """Judged from a hundredth of a large buffer."""
    if not _LEAST_PROBED_BYTES <= plain.size <= _MOST_PROBED_BYTES:
        return True
    stripes = plain[: plain.size - plain.size % _STRIPE_BYTES].reshape(-1, _STRIPE_BYTES)
    probe = stripes[::_STRIPE_STEP].tobytes()
    return len(Zstd(level).encode(probe)) < (1 - _LEAST_GAIN) * len(probe)


def _uncompressed(plain: memoryview) -> list[Any]:
    parts: list[Any] = [_FRAME_START + struct.pack("<I", len(plain))]
    for start in range(0, len(plain), _BLOCK_BYTES):
        block, is_last = plain[start : start + _BLOCK_BYTES], start + _BLOCK_BYTES >= len(plain)
        parts += [(len(block) << 3 | is_last).to_bytes(3, "little"), block]
    return [*parts, struct.pack("<I", xxhash.xxh64_intdigest(plain) % 2**32)]
