"""Share a cluster's workers fairly between the jobs that one process drives."""

import threading
import time
import weakref
from collections import Counter

import distributed

_BLOCKS_IN_FLIGHT_A_THREAD = 2
_SECONDS_BETWEEN_WORKER_COUNTS = 0.5

_of_client: "weakref.WeakKeyDictionary[distributed.Client, Slots]" = weakref.WeakKeyDictionary()


class Slots:
    """Counts the blocks in flight. A job takes any free slot, and can always have an even share.

    So the workers' queues stay short, and a new job waits for blocks, never for whole jobs.
    """

    def __init__(self) -> None:
        self._threads: dict[str, int] = {}
        self._room = 0
        # Blocks for each thread, kept up so that no Python runs for each worker in `take`.
        self._load: dict[str, float] = {}
        self._counted = 0.0
        self._lock = threading.Lock()
        self._by_job: Counter[object] = Counter()
        self._by_worker: Counter[str] = Counter()
        self._to_run_alone: list[object] = []

    @staticmethod
    def of(client: distributed.Client) -> "Slots":
        return _of_client.setdefault(client, Slots())

    @property
    def threads(self) -> dict[str, int]:
        """The number of threads of each worker."""
        return self._threads

    @threads.setter
    def threads(self, threads: dict[str, int]) -> None:
        with self._lock:
            self._threads, self._room = threads, _BLOCKS_IN_FLIGHT_A_THREAD * sum(threads.values())
            self._load = {name: self._by_worker[name] / count for name, count in threads.items()}

    def count_workers(self, client: distributed.Client, at_once: bool = False) -> None:
        overdue = time.monotonic() - self._counted > _SECONDS_BETWEEN_WORKER_COUNTS
        if at_once or overdue:
            self._counted = time.monotonic()
            self.threads = client.nthreads()

    def take(self, job: object, alone: bool = False) -> str | None:
        """Take a slot on the least busy worker, and return that worker; None if `job` must wait.

        With `alone`, everything else ends first, and nothing starts until `leave`.
        """
        with self._lock:
            taken = self._by_job.total()
            if alone and job not in self._to_run_alone:
                self._to_run_alone.append(job)
            if self._to_run_alone:
                allowed = alone and self._to_run_alone[0] is job and not taken
            else:
                jobs = len(self._by_job.keys() | {job})
                allowed = taken < self._room or self._by_job[job] < self._room / jobs
            if not allowed or not self._load:
                return None
            worker = min(self._load, key=self._load.__getitem__)
            self._count(job, worker, 1)
            return worker

    def give_back(self, job: object, worker: str) -> None:
        with self._lock:
            self._count(job, worker, -1)

    def _count(self, job: object, worker: str, blocks: int) -> None:
        self._by_job[job] += blocks
        self._by_worker[worker] += blocks
        if worker in self._threads:
            self._load[worker] = self._by_worker[worker] / self._threads[worker]
        if self._by_job[job] <= 0:
            del self._by_job[job]
        if self._by_worker[worker] <= 0:
            del self._by_worker[worker]

    def leave(self, job: object) -> None:
        """Withdraw `job`'s request to have the cluster to itself."""
        with self._lock:
            if job in self._to_run_alone:
                self._to_run_alone.remove(job)
