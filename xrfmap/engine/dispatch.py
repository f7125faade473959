"""Submit the blocks of one pass to Dask, a bounded number at a time, and retry lost ones."""

import asyncio
import contextlib
import itertools
import pickle
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import dask
import distributed
import numpy as np

from xrfmap.engine.sharing import Slots
from xrfmap.engine.task import Assignment, BlockReport, run_block
from xrfmap.engine.work import Role
from xrfmap.errors import RunError

_POLL_SECONDS = 0.1
# Half of the blocks in flight are queued, so no thread idles while a quarter is waited for.
_REFILLS_A_ROUND, _MOST_WAITED_FOR = 4, 32
_LONGEST_DRAIN_SECONDS = 10
_DROPS_THAT_RAISE_SUSPICION = 2
_MOST_DROPS_OF_A_BLOCK = 5


class Stopped(Exception):
    """The job was asked to stop, and its running blocks have ended."""


def run_blocks(
    client: distributed.Client,
    assignment: Assignment,
    blocks: Iterable[int],
    stop: threading.Event,
    meanwhile: Callable[[], None],
) -> Generator[BlockReport, None, None]:
    """Run `blocks`, and yield each one's report as it finishes.

    `meanwhile` is called once the first are on their way. Unless all are done, the run is fenced
    off from the store and its tasks are waited for.
    """
    dispatcher = _Dispatcher(client, assignment, blocks)
    try:
        if not stop.is_set():
            dispatcher.submit_more()
        meanwhile()
        while dispatcher.has_work():
            if stop.is_set():
                raise Stopped
            dispatcher.submit_more()
            yield from dispatcher.finished()
    finally:
        dispatcher.close()


def _unpacked(packed: bytes) -> Assignment:
    """Unpickle a pass on a worker, once for all its blocks."""
    assignment: Assignment = pickle.loads(packed)
    assignment.work.open_ahead()
    return assignment


def _run_or_give_up(assignment: Assignment, block: int, parts: Any) -> BlockReport | RunError:
    """Run a block. Once the run has ended, return its error, or Dask would log each one."""
    try:
        return run_block(assignment, block, parts)
    except RunError as error:
        try:
            assignment.checkpoint.check_current()
        except RunError:
            return error
        raise


@dataclass(frozen=True)
class _Flight:
    """A block that has been submitted. If `alone`, nothing else runs meanwhile."""

    block: int
    worker: str
    alone: bool
    future: distributed.Future


class _Dispatcher:
    def __init__(
        self, client: distributed.Client, assignment: Assignment, blocks: Iterable[int]
    ) -> None:
        self._client, self._slots = client, Slots.of(client)
        self._work, self._checkpoint = assignment.work, assignment.checkpoint
        self._packed = cloudpickle.dumps(replace(assignment, work=self._work.without_arrays()))
        self._unpacked: distributed.Future | None = None
        self._untried = iter(blocks)
        self._ready: deque[int] = deque()
        self._suspects: deque[int] = deque()
        self._drops: Counter[int] = Counter()
        self._in_flight: dict[int, _Flight] = {}
        self._ended: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        # Dask's panels show the first part of a key, up to any hyphen.
        self._name = self._work.pass_.label.replace("-", "_")
        self._run = f"{self._checkpoint.run_id}-{self._work.pass_.number}"
        self._attempts = itertools.count()
        self._recount = not self._slots.threads

    def has_work(self) -> bool:
        return bool(self._has_ready() or self._suspects or self._in_flight)

    def _has_ready(self) -> bool:
        if not self._ready:
            self._ready.extend(itertools.islice(self._untried, 1))
        return bool(self._ready)

    def submit_more(self) -> None:
        self._count_workers()
        if self._suspects:
            if worker := self._slots.take(self, alone=True):
                self._submit({self._suspects.popleft(): worker}, alone=True)
            return
        batch: dict[int, str] = {}
        while not self._recount and self._has_ready() and (worker := self._slots.take(self)):
            if self._work.in_memory():
                # Sending pixels takes long, so each block starts as soon as its own are there.
                self._submit({self._ready.popleft(): worker}, alone=False)
            else:
                batch[self._ready.popleft()] = worker
        if batch:
            self._submit(batch, alone=False)

    def _count_workers(self) -> None:
        with contextlib.suppress(OSError):
            if self._client.status == "running":
                self._slots.count_workers(self._client, at_once=self._recount)
                self._recount = False
                return
        raise RunError("the connection to the Dask scheduler was lost; run again to go on")

    def _submit(self, batch: dict[int, str], alone: bool) -> None:
        """Submit blocks. `batch` gives the worker that each should go to."""
        try:
            parts = [
                {r: self._sent(part, worker) for r, part in self._work.parts_in_memory(b).items()}
                for b, worker in batch.items()
            ]
            futures = self._client.sync(self._submit_together, batch, parts)
        except BaseException as error:
            for worker in batch.values():
                self._slots.give_back(self, worker)
            # Scattering to a worker that has just gone raises any of these.
            if not isinstance(error, OSError | KeyError | distributed.CancelledError):
                raise
            if self._client.nthreads().keys() >= set(batch.values()):
                for block in batch:
                    self._try_again(block, alone, error)
            else:
                self._recount = True
                (self._suspects if alone else self._ready).extendleft(reversed(batch))
            return
        for (block, worker), future in zip(batch.items(), futures, strict=True):
            self._in_flight[block] = _Flight(block, worker, alone, future)
            self._client.loop.add_callback(self._collect, block, future)

    async def _submit_together(
        self, batch: dict[int, str], parts: list[dict[Role, distributed.Future]]
    ) -> list[distributed.Future]:
        """Submit blocks as one graph, since the scheduler spends more on a graph than on a task.

        This runs on the client's event loop, so that they leave in one message with the pass.
        """
        assignments, name = [self._assignment()] * len(batch), f"{self._name}-{self._run}"
        workers = {(name, block, next(self._attempts)): batch[block] for block in batch}
        # Left alone, Dask sends the first blocks all to the worker with the assignment.
        with dask.annotate(workers=workers.get, allow_other_workers=True):
            return self._client.map(
                _run_or_give_up, assignments, list(batch), parts, key=list(workers), pure=False
            )

    def _assignment(self) -> distributed.Future:
        # As a task, unlike scattered data, it is made again when its worker dies. It names no
        # worker, or Dask would not hand it to the one that joins in that worker's place.
        if self._unpacked is None or self._unpacked.status in ("cancelled", "error"):
            key = (f"prepare-{self._run}", next(self._attempts))
            self._unpacked = self._client.submit(_unpacked, self._packed, key=key, priority=1)
        return self._unpacked

    def _sent(self, part: Any, worker: str) -> distributed.Future:
        if isinstance(part, np.ndarray):
            return self._client.scatter([np.asarray(part)], workers=[worker], hash=False)[0]
        return self._client.compute(part)

    async def _collect(self, block: int, future: distributed.Future) -> None:
        """Wait for a block on the client's event loop, where a lost result holds nothing up."""
        try:
            self._ended.put((block, await self._client.gather(future, asynchronous=True)))
        except (Exception, asyncio.CancelledError) as error:
            self._ended.put((block, error))

    def _ended_blocks(self) -> list[tuple[_Flight, Any]]:
        """Return the blocks that have ended. Wait briefly for several, to refill in one batch."""
        enough = min(max(len(self._in_flight) // _REFILLS_A_ROUND, 1), _MOST_WAITED_FOR)
        ended: list[tuple[int, Any]] = []
        deadline = time.monotonic() + _POLL_SECONDS
        with contextlib.suppress(queue.Empty):
            while len(ended) < enough:
                ended.append(self._ended.get(timeout=max(deadline - time.monotonic(), 0)))
            while True:
                ended.append(self._ended.get_nowait())
        results = [(self._in_flight.pop(block), outcome) for block, outcome in ended]
        for flight, _ in results:
            self._slots.give_back(self, flight.worker)
            flight.future.release()
        return results

    def finished(self) -> Generator[BlockReport, None, None]:
        results = self._ended_blocks()
        yield from (outcome for _, outcome in results if isinstance(outcome, BlockReport))
        for flight, outcome in results:
            if flight.alone:
                self._slots.leave(self)
            if not isinstance(outcome, BlockReport):
                self._handle_failure(flight, outcome)

    def _handle_failure(self, flight: _Flight, error: BaseException) -> None:
        where = self._named(flight.block)
        if isinstance(error, RunError):
            raise error
        if isinstance(error, distributed.KilledWorker):
            if flight.alone:
                raise RunError(f"{where} killed every worker that ran it, perhaps for memory")
            # Dask blames all that a dying worker held, of any job. Only a run alone tells.
            self._suspects.append(flight.block)
            self._recount = True
        elif isinstance(error, distributed.CancelledError) or flight.future.status != "error":
            # A restart of the cluster, or scattered pixels that died with their worker.
            self._try_again(flight.block, flight.alone, error)
        else:
            raise RunError(f"{where} failed: {type(error).__name__}: {error}") from error

    def _try_again(self, block: int, alone: bool, error: BaseException) -> None:
        self._recount = True
        self._drops[block] += 1
        if self._drops[block] >= _MOST_DROPS_OF_A_BLOCK:
            raise RunError(
                f"{self._named(block)} was lost {self._drops[block]} times: it kills its worker, "
                "perhaps for memory, or the cluster keeps restarting"
            ) from error
        # Scattered pixels die with the worker that they kill, so Dask never blames their block.
        suspect = alone or self._drops[block] >= _DROPS_THAT_RAISE_SUSPICION
        (self._suspects if suspect else self._ready).append(block)

    def _named(self, block: int) -> str:
        return f"the block at {self._work.tiling.blocks[block]}"

    def close(self) -> None:
        self._slots.leave(self)
        try:
            if self._in_flight:
                self._drain()
        finally:
            for flight in self._in_flight.values():
                self._slots.give_back(self, flight.worker)
                flight.future.release()
            if self._unpacked is not None:
                self._unpacked.release()

    def _drain(self) -> None:
        """End the run and wait for its tasks. Dask cannot stop them, but they check and give up."""
        deadline = time.monotonic() + _LONGEST_DRAIN_SECONDS
        with contextlib.suppress(OSError, RunError):
            self._checkpoint.end()
            while self._in_flight and self._slots.threads and time.monotonic() < deadline:
                self._ended_blocks()
                self._count_workers()
