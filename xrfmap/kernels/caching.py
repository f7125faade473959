"""Cache compiled numba functions on disk, and renew the cache when files they use change.

numba watches only the file of the function itself, and its cache outlives an upgrade. Old code from
the other files would then run on arrays that new code has laid out.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

from xrfmap.errors import InputError


def cached_with(sources: Iterable[Path], **options: Any) -> Callable[[Any], Any]:
    """`njit`, without the GIL, and with a cache that holds while `sources` stay as they are."""
    return _watching(sources, numba.njit(cache=True, nogil=True, **options))


def callback_cached_with(sources: Iterable[Path], signature: Any) -> Callable[[Any], Any]:
    """As `cached_with`, but for numba's `cfunc`, which compiles at once."""
    return _watching(sources, numba.cfunc(signature, cache=True))


def _watching(sources: Iterable[Path], compile_: Callable[[Any], Any]) -> Callable[[Any], Any]:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()

    def decorate(function: Any) -> Any:
        # numba names the cache's files after `__qualname__`.
        function.__qualname__ += f"_{digest[:12]}"
        try:
            return compile_(function)
        except RuntimeError as error:
            raise InputError(
                "there is no folder in which to keep compiled code, as neither xrfmap's own nor "
                "the home folder can be written; set NUMBA_CACHE_DIR to one that can"
            ) from error

    return decorate
