"""libdeflate's zlib decoder as a C function, so that a loop without the GIL can call it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_void_p

import deflate

from xrfmap.readers.native.calls import address_of

# decompressor, input, its size, output, its room, where to put the size written; 0 is success.
_SIGNATURE = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)


@_SIGNATURE
def _through_python(_: int, source: int, size: int, target: int, room: int, written: int) -> int:
    try:
        inflated = deflate.zlib_decompress(ctypes.string_at(source, size), room)
    except (deflate.DeflateError, MemoryError):
        return 1
    ctypes.memmove(target, (ctypes.c_char * len(inflated)).from_buffer(inflated), len(inflated))
    c_size_t.from_address(written).value = len(inflated)
    return 0


@functools.cache
def _library() -> ctypes.PyDLL | None:
    """The `deflate` package's extension, if this build of it exports libdeflate's functions."""
    try:
        library = ctypes.PyDLL(deflate._deflate.__file__)
        library.libdeflate_zlib_decompress.restype = c_int
        library.libdeflate_alloc_decompressor.restype = c_void_p
        library.libdeflate_free_decompressor.argtypes = [c_void_p]
    except (AttributeError, OSError):
        return None
    return library


@contextlib.contextmanager
def inflater() -> Iterator[tuple[int, int]]:
    """Yield the addresses of `libdeflate_zlib_decompress` and of a decompressor for one thread."""
    if (library := _library()) is None:
        yield address_of(_through_python), 0
        return
    if not (decompressor := library.libdeflate_alloc_decompressor()):
        raise MemoryError
    try:
        yield address_of(library.libdeflate_zlib_decompress), decompressor
    finally:
        library.libdeflate_free_decompressor(decompressor)
