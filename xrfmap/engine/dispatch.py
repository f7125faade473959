"""Keeping a bounded number of one pass's blocks in flight on a Dask cluster."""

import contextlib
import pickle
import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import cloudpickle
import distributed
import numpy as np

from xrfmap.engine.task import Assignment, BlockReport, run_block
from xrfmap.errors import RunError

_BLOCKS_IN_FLIGHT_A_THREAD = 2
_POLL_SECONDS = 0.5


class Stopped(Exception):
    """The job was asked to stop, and its running blocks have ended."""


class Interrupted(Exception):
    """The cluster dropped the job's tasks, as on a restart. The markers still hold."""


def run_blocks(
    client: distributed.Client,
    assignment: Assignment,
    blocks: Iterable[int],
    stop: threading.Event,
) -> Iterator[BlockReport]:
    """Run `blocks`, and yield each one's report as it finishes."""
    dispatcher = _Dispatcher(client, assignment)
    waiting = iter(blocks)
    try:
        while True:
            room = 0 if stop.is_set() else dispatcher.room()
            submitted = [dispatcher.submit(block) for _, block in zip(range(room), waiting)]  # noqa: B905
            if not dispatcher.in_flight and not submitted:
                break
            yield from dispatcher.finished()
    finally:
        dispatcher.release()
    if stop.is_set():
        raise Stopped


class _Dispatcher:
    def __init__(self, client: distributed.Client, assignment: Assignment) -> None:
        self.client = client
        self.work = assignment.work
        self.in_flight: dict[distributed.Future, int] = {}
        self._ended: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        self._name = self.work.pass_.label.replace("-", "_")
        self._run = f"{assignment.ledger.run_id}-{self.work.pass_.number}"
        self._threads = sum(client.nthreads().values())
        # As a task, unlike scattered data, it is made again when its worker dies.
        packed = cloudpickle.dumps(replace(assignment, work=self.work.without_arrays()))
        self._assignment = client.submit(pickle.loads, packed, key=f"prepare-{self._run}")

    def room(self) -> int:
        return _BLOCKS_IN_FLIGHT_A_THREAD * max(self._threads, 1) - len(self.in_flight)

    def submit(self, block: int) -> None:
        parts = {role: self._sent(part) for role, part in self.work.parts_in_memory(block).items()}
        key = (f"{self._name}-{self._run}", block)
        future = self.client.submit(run_block, self._assignment, block, parts, key=key)
        self.in_flight[future] = block
        future.add_done_callback(self._ended.put)

    def _sent(self, part: Any) -> distributed.Future:
        if isinstance(part, np.ndarray):
            return self.client.scatter([np.asarray(part)], hash=False)[0]
        return self.client.compute(part)

    def finished(self) -> list[BlockReport]:
        ended = []
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(timeout=_POLL_SECONDS))
            while True:
                ended.append(self._ended.get_nowait())
        if not ended:
            self._threads = sum(self.client.nthreads().values())
        for future in ended:
            if future.status == "error":
                raise self._failure(future)
        try:
            reports = self.client.gather(ended)
        except distributed.CancelledError as error:
            raise Interrupted(str(error)) from error
        for future in ended:
            del self.in_flight[future]
        return reports

    def _failure(self, future: distributed.Future) -> BaseException:
        error = future.exception()
        if isinstance(error, RunError):
            return error
        where = f"the block at {self.work.tiling.blocks[self.in_flight[future]]}"
        if isinstance(error, distributed.KilledWorker):
            failure = RunError(f"{where} killed every worker that ran it, perhaps for memory")
        else:
            failure = RunError(f"{where} failed: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure

    def release(self) -> None:
        for future in (*self.in_flight, self._assignment):
            future.release()
