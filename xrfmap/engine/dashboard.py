"""Dask's dashboard for a local cluster, behind a token and loaded when somebody first opens it.

Importing Bokeh takes longer than fitting a small map, and most jobs are never watched.
"""

import functools
import secrets
from typing import Any

import distributed
from distributed.http.routing import RoutingApplication
from distributed.http.utils import get_handlers
from tornado import routing

from xrfmap.engine.token_check import require_token, tell_clients

# Dask answers requests before it starts its plugins, so the scheduler must be made without pages.
NO_PAGES: dict[str, Any] = {"distributed.scheduler.http.routes": []}
_PAGES = ("scheduler.prometheus", "scheduler.info", "scheduler.json", "statics")


class DashboardOnDemand(distributed.SchedulerPlugin):
    """Adds the dashboard to a scheduler that was made with `NO_PAGES` and `dashboard=False`."""

    name = "xrfmap-dashboard"

    async def start(self, scheduler: distributed.Scheduler) -> None:
        token = secrets.token_hex(24)
        require_token(scheduler, _LoadedAtFirstVisit(scheduler), token)
        tell_clients(scheduler, token)


class NoDashboard(distributed.SchedulerPlugin):
    """Closes the HTTP port, which a scheduler has no option to do without."""

    name = "xrfmap-no-dashboard"

    async def start(self, scheduler: distributed.Scheduler) -> None:
        scheduler.services.pop("dashboard").stop()


class WorkerWithoutPages(distributed.Worker):
    """A worker that opens no HTTP port, which Dask has no option for."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class _LoadedAtFirstVisit(routing.Router):
    def __init__(self, scheduler: distributed.Scheduler) -> None:
        self._scheduler = scheduler

    def find_handler(self, request: Any, **keys: Any) -> Any:
        return self._pages.find_handler(request, **keys)

    @functools.cached_property
    def _pages(self) -> RoutingApplication:
        from distributed.dashboard.scheduler import connect

        scheduler, modules = self._scheduler, [f"distributed.http.{name}" for name in _PAGES]
        # A new application, since a connection from before the token check still leads to the old.
        pages = scheduler.http_application = RoutingApplication(get_handlers(scheduler, modules))
        connect(pages, scheduler.http_server, scheduler, prefix="/")
        return pages
