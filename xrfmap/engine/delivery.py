"""Send a value to the workers after the tasks that need it, so that they can start without it.

Dask starts a task only once all its inputs exist. If the GPU waits for the fit to be prepared
before it reads, the standard job on a gzip file takes 23 % longer.
"""

import contextlib
import pickle
import threading
import uuid
from collections.abc import Callable
from typing import Generic, TypeVar

import cloudpickle
import distributed

from xrfmap.readers.base import PerProcess

T = TypeVar("T")
_PATIENCE_SECONDS = 1.0
_MOST_KEPT = 16
_arrival = threading.Condition()
_arrived: dict[str, bytes] = {}


class Delivery(Generic[T]):
    """The result of `make`. A worker that misses it, as one that joins later does, calls `make`."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._key, self._make = uuid.uuid4().hex, make
        self._value: PerProcess[T] = PerProcess()

    def send(self, client: distributed.Client) -> None:
        """Make the value here, and start it on its way to every worker."""
        packed = cloudpickle.dumps(self._value.get(self._make))

        async def broadcast() -> None:
            with contextlib.suppress(Exception):
                await client.run(_receive, self._key, packed)

        client.loop.add_callback(broadcast)

    def get(self) -> T:
        return self._value.get(self._awaited)

    def _awaited(self) -> T:
        with _arrival:
            packed = _arrival.wait_for(lambda: _arrived.get(self._key), _PATIENCE_SECONDS)
        return pickle.loads(packed) if packed else self._make()


def _receive(key: str, packed: bytes) -> None:
    with _arrival:
        _arrived[key] = packed
        if len(_arrived) > _MOST_KEPT:
            del _arrived[next(iter(_arrived))]
        _arrival.notify_all()
