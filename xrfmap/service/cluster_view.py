"""Give the service's threads the cluster's workers, its capacity and a Dask client."""

import threading
from functools import cached_property

import distributed

from xrfmap.engine.capacity import Capacity, cluster_capacity
from xrfmap.errors import InputError


class ClusterView:
    """Access to the cluster from threads inside the scheduler's process."""

    def __init__(self, scheduler: distributed.Scheduler, address: str) -> None:
        self._scheduler, self._address = scheduler, address
        self._lock = threading.RLock()
        self._capacities: dict[str, tuple[set[str], Capacity]] = {}

    @property
    def workers(self) -> set[str]:
        return set(self._scheduler.workers)

    @property
    def threads(self) -> int:
        return self._scheduler.total_nthreads

    def client(self) -> distributed.Client:
        """The one Dask client of all jobs. Sharing it makes them share the workers evenly."""
        with self._lock:
            if self._client.status == "closed":
                del self._client
            return self._client

    @cached_property
    def _client(self) -> distributed.Client:
        return distributed.Client(
            self._address,
            security=self._scheduler.security,
            name="xrfmap-jobs",
            set_as_default=False,
            # Or else uploaded pixels would pass through the scheduler's event loop.
            direct_to_workers=True,
        )

    def capacity(self, device: str) -> Capacity | None:
        """The cluster's devices, threads and memory; None without workers or if one is silent."""
        with self._lock:
            if not (workers := self.workers):
                return None
            if self._capacities.get(device, (None,))[0] != workers:
                try:
                    self._capacities[device] = (workers, cluster_capacity(self.client(), device))
                except OSError:
                    return None
                except InputError:
                    if self.workers != workers:
                        return None
                    raise
            return self._capacities[device][1]

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close(timeout=2)
