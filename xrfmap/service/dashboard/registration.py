"""Add the jobs page, its link and the job metrics to the Dask dashboard."""

import contextlib
from collections.abc import Iterator
from typing import Any

import dask
from distributed.dashboard import scheduler as dashboard

from xrfmap.service.dashboard import metrics, routes
from xrfmap.service.plugin import JobService

_ROUTES = "distributed.scheduler.http.routes"
# The proxy forwards requests to the workers' own dashboards, which are not started.
_PROXY = "distributed.http.proxy"


@contextlib.contextmanager
def dashboard_with_jobs(service: JobService) -> Iterator[None]:
    """A context in which a new scheduler gets the jobs page, its link and the metrics."""
    modules = [module for module in dask.config.get(_ROUTES) if module != _PROXY]
    metrics.register(service)
    with dask.config.set({_ROUTES: [routes.__name__, *modules]}), _link_in_navigation_bar():
        yield


@contextlib.contextmanager
def _link_in_navigation_bar() -> Iterator[None]:
    """Add the link by wrapping a function of Dask's, which has no setting for its bar."""
    original = dashboard.template_variables

    def with_jobs(*arguments: Any) -> dict[str, Any]:
        variables = original(*arguments)
        return variables | {"pages": ["jobs", *variables.get("pages", ())]}

    dashboard.template_variables = with_jobs
    try:
        yield
    finally:
        dashboard.template_variables = original
