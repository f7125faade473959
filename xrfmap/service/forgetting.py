"""Keeping a scheduler's memory flat over months of jobs."""

import functools
import logging

import dask.utils
import distributed
from tornado.ioloop import PeriodicCallback

# Dask's histories are bounded, but their entries hold whole tasks, a fit's matrices included.
SHORT_HISTORIES = {
    "distributed.admin.low-level-log-length": 10,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.scheduler.dashboard.tasks.task-stream-length": 2000,
}
_MILLISECONDS_BETWEEN_SWEEPS = 5000

logger = logging.getLogger(__name__)


def forget_finished_tasks(scheduler: distributed.Scheduler) -> None:
    """Dask opens a span whenever work begins after a pause, and keeps it and its tasks' statistics.

    There is no setting for that, so this makes one span serve throughout, and sweeps it.
    """
    try:
        spans = scheduler.extensions["spans"]
        spans._ensure_default_span = functools.cache(spans._ensure_default_span)
    except (KeyError, AttributeError):
        logger.warning("With this Dask, the scheduler keeps a few kilobytes for each job")
        return

    def sweep() -> None:
        for span in spans.spans_search_by_name.get(("default",), ()):
            span.groups = {group for group in span.groups if not group.done}
            # It notes the collection of every task that is submitted, so of every block.
            span._metadata = None
            span._metadata_seen.clear()
        # This would hold the last 100,000 keys.
        getattr(dask.utils.key_split, "cache_clear", lambda: None)()

    scheduler.periodic_callbacks["xrfmap"] = PeriodicCallback(sweep, _MILLISECONDS_BETWEEN_SWEEPS)
