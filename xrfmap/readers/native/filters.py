"""The filters that xrfmap undoes by itself, and the C functions that it needs for them.

The functions are those inside hdf5plugin and deflate. Their Python wrappers take the GIL for
each chunk, and HDF5's filters trust the sizes that a damaged chunk declares.
"""

import ctypes
import functools
from pathlib import Path

# HDF5's codes.
GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015
# HDF5 has no codes for these: bitshuffle's compressions, and zarr's own headers.
BITSHUFFLE_LZ4, BITSHUFFLE_ZSTD, ZARR_LZ4, ZARR_GZIP = -1, -2, -3, -4

_FUNCTIONS = {
    BLOSC: ("blosc", "blosc_decompress_ctx"),
    LZ4: ("bshuf", "LZ4_decompress_safe"),
    ZARR_LZ4: ("bshuf", "LZ4_decompress_safe"),
    ZSTD: ("bshuf", "ZSTD_decompressDCtx"),
    BITSHUFFLE: ("bshuf", "bshuf_bitunshuffle"),
    BITSHUFFLE_LZ4: ("bshuf", "LZ4_decompress_safe", "bshuf_untrans_bit_elem"),
    BITSHUFFLE_ZSTD: ("bshuf", "ZSTD_decompressDCtx", "bshuf_untrans_bit_elem"),
    ZARR_GZIP: ("deflate", "libdeflate_gzip_decompress"),
}
_STATES = {
    "ZSTD_decompressDCtx": ("ZSTD_createDCtx", "ZSTD_freeDCtx"),
    "libdeflate_gzip_decompress": ("libdeflate_alloc_decompressor", "libdeflate_free_decompressor"),
}


def compressors(filters: tuple[int, ...]) -> list[int]:
    """Return the filters that compress. Bitshuffle alone counts as one."""
    return [code for code in filters if code not in (SHUFFLE, FLETCHER32)]


def can_undo(filters: tuple[int, ...]) -> bool:
    """Whether `hdf5.decode` can undo these filters with the libraries that are installed."""
    codes = compressors(filters)
    return (
        len(set(filters)) == len(filters)
        and len(codes) <= 1
        and all(code in (GZIP, LZF) or (code in _FUNCTIONS and functions(code)) for code in codes)
    )


@functools.cache
def functions(code: int) -> tuple[list, list] | None:
    """Return a filter's C functions, and any two that make and free their state.

    None if this build of their library does not export them.
    """
    package, *names = _FUNCTIONS[code]
    try:
        library = ctypes.PyDLL(_library_file(package))
        state = [library[name] for name in _STATES.get(names[0], ())]
        if state:
            state[0].restype, state[1].argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        return [library[name] for name in names], state
    except (ImportError, AttributeError, OSError, StopIteration):
        return None


def _library_file(package: str) -> str:
    if package == "deflate":
        import deflate

        return deflate._deflate.__file__
    import hdf5plugin

    return str(next(Path(hdf5plugin.PLUGIN_PATH).glob(f"libh5{package}.*")))
