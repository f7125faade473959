"""Dask's dashboard for a local cluster, loaded when somebody first opens it.

Importing Bokeh takes longer than fitting a small map, and most jobs are never watched.
"""

from typing import Any

import distributed
from tornado import web


class DashboardOnDemand(distributed.SchedulerPlugin):
    """Adds the dashboard to a scheduler that has an HTTP address and `dashboard=False`."""

    name = "xrfmap-dashboard"

    async def start(self, scheduler: distributed.Scheduler) -> None:
        scheduler.http_application.add_application(_FirstVisit(scheduler))


class _FirstVisit(web.Application):
    """Loads the dashboard at the first request, which Dask then passes on to it."""

    def __init__(self, scheduler: distributed.Scheduler) -> None:
        super().__init__()
        self._waiting: distributed.Scheduler | None = scheduler

    def find_handler(self, request: Any, **keys: Any) -> Any:
        scheduler, self._waiting = self._waiting, None
        if scheduler is not None:
            from distributed.dashboard.scheduler import connect

            connect(scheduler.http_application, scheduler.http_server, scheduler, prefix="/")
        return super().find_handler(request, **keys)
