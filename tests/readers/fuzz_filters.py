"""Decode damaged chunks between pages that cannot be touched, so that any overrun is a crash.

python -m tests.readers.fuzz_filters TRIALS
"""

import ctypes
import io
import mmap
import resource
import sys

import h5py
import numcodecs
import numpy as np

from tests.readers.test_filters import HDF5
from xrfmap.boxes import whole
from xrfmap.readers.hdf5.chunks import StoredChunks
from xrfmap.readers.hdf5.decode import decode
from xrfmap.readers.hdf5.filters import direct_filters
from xrfmap.readers.native import filters

ROOM = 2**16
VALUES = np.random.default_rng(0).poisson(0.5, 4503).astype("u4")
ODD_WORDS = np.array([0, 1, 8, 15, VALUES.nbytes, VALUES.nbytes + 1, 2**31 - 1, 2**31, 2**32 - 1])


def fenced():
    memory = np.frombuffer(mmap.mmap(-1, 3 * ROOM), np.uint8)
    for start in (0, 2 * ROOM):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ROOM, 0) == 0
    return memory[ROOM:-ROOM]


def chunks():
    for keys in (keys for variants in HDF5.values() for keys in variants):
        with h5py.File(io.BytesIO(), "w") as file:
            dataset = file.create_dataset("data", data=VALUES, chunks=VALUES.shape, **keys)
            file.flush()
            yield direct_filters(dataset), dataset.id.read_direct_chunk((0,))[1]
    yield (filters.ZARR_LZ4,), numcodecs.LZ4().encode(VALUES)
    yield (filters.ZARR_GZIP,), numcodecs.GZip().encode(VALUES)


def damaged(chunk, rng):
    data = bytearray(chunk)
    for _ in range(rng.integers(1, 4)):
        # Most of the sizes are in the first bytes.
        at = int(rng.integers(min(len(data), 40 if rng.random() < 0.5 else ROOM)))
        if (kind := rng.integers(4)) == 0:
            data[at] ^= 1 << int(rng.integers(8))
        elif kind == 1:
            at -= at % 4
            data[at : at + 4] = int(rng.choice(ODD_WORDS)).to_bytes(
                4, rng.choice(["big", "little"])
            )
        elif kind == 2:
            data[at : at + 8] = rng.bytes(int(rng.integers(1, 16)))
        else:
            del data[at + 1 :]
    return data


def main(trials):
    rng, source, target = np.random.default_rng(0), fenced(), fenced()
    zero = np.zeros(1, np.int64)

    def outcome(codes, data, at_end):
        packed = source[-len(data) :] if at_end else source[: len(data)]
        out = (target[-VALUES.nbytes :] if at_end else target[: VALUES.nbytes]).view("u4")
        packed[:] = np.frombuffer(data, np.uint8)
        stored = StoredChunks(zero[None], zero, zero + len(data), zero, True)
        return decode(stored, packed, zero, out.shape, codes, whole(out.shape), out)[0], out

    for codes, chunk in chunks():
        failed, out = outcome(codes, chunk, True)
        assert not failed
        assert (out == VALUES).all()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        refused = sum(outcome(codes, damaged(chunk, rng), n % 4)[0] > 0 for n in range(trials))
        print(codes, "refused", refused, flush=True)
        assert refused > trials // 4
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 20_000


if __name__ == "__main__":
    main(int(sys.argv[1]))
