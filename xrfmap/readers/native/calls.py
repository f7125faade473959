"""Let numba code work on addresses and call C functions, as loops without the GIL must."""

import ctypes
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from xrfmap.kernels.caching import cached_with

_BYTE_POINTER = ir.IntType(8).as_pointer()

compiled = cached_with([Path(__file__)])


def address_of(function: object) -> int:
    """Return a ctypes function's address. Passed as an argument, it lets numba cache the caller."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def c_function(name: str, library: str | None = None) -> int:
    """Return the address of a function of a shared library; by default, of the C library."""
    return address_of(ctypes.CDLL(library)[name])


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], _BYTE_POINTER)

    return types.CPointer(types.uint8)(types.int64), emit


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source = (builder.inttoptr(value, _BYTE_POINTER) for value in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call a C function that takes pointers and sizes, and whose result fits an int."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.IntType(32), [word.type for word in words])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int32(types.int64, arguments), emit


@numba.njit(nogil=True)
def read_whole(pread: int, descriptor: int, offset: int, size: int, address: int) -> bool:
    while size > 0:
        count = call(pread, (descriptor, address, min(size, 2**30), offset))
        if count <= 0:
            return False
        offset, size, address = offset + count, size - count, address + count
    return True
