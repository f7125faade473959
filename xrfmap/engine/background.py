"""A value that each process works out for itself, on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from xrfmap.io.readers.base import PerProcess

T = TypeVar("T")


class Background(Generic[T]):
    """Pickling keeps `make`, and leaves its result behind."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._started: PerProcess[Future[T]] = PerProcess()

    def start(self) -> Future[T]:
        """Only the first call in a process starts anything."""
        return self._started.get(self._launch)

    def _launch(self) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(self._make())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="xrfmap-background", daemon=True).start()
        return future
