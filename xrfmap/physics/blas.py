"""Limit BLAS to one thread, in the whole process, for as long as any thread asks for that.

The matrices of a fit are too small to gain from more. On a busy machine the threads wait for one
another, and a product of microseconds takes milliseconds.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import threadpoolctl

_lock = threading.Lock()
_limit = contextlib.ExitStack()
_holders = 0


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread within a `with` block or a decorated function.

    Unlike threadpoolctl's own limits, uses may overlap in any order.
    """
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries(len(sys.modules)).limit(limits=1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@functools.lru_cache(maxsize=1)
def _libraries(modules: int) -> threadpoolctl.ThreadpoolController:
    """The loaded BLAS libraries. The search is slow, so it is repeated only after an import."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
