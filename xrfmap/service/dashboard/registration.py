"""Adding to the dashboard of a Dask scheduler as it is built."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import dask

from xrfmap.service.dashboard import metrics, routes
from xrfmap.service.plugin import JobService

_ROUTES = "distributed.scheduler.http.routes"
# It forwards requests to the workers' own dashboards, which are not started.
_PROXY = "distributed.http.proxy"

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def dashboard_with_jobs(service: JobService) -> Iterator[None]:
    """A scheduler that is made in this context has the page, its link and the metrics."""
    modules = [module for module in dask.config.get(_ROUTES) if module != _PROXY]
    metrics.register(service)
    with dask.config.set({_ROUTES: [routes.__name__, *modules]}), _link_in_navigation_bar():
        yield


@contextlib.contextmanager
def _link_in_navigation_bar() -> Iterator[None]:
    """Dask has no setting for its bar, and the page works without the link."""
    try:
        from distributed.dashboard import scheduler as dashboard

        original = dashboard.template_variables
    except (ImportError, AttributeError):
        logger.warning("This Dask's navigation bar cannot be given a link to /jobs")
        yield
        return

    def with_jobs(*arguments: Any) -> dict[str, Any]:
        variables = original(*arguments)
        return variables | {"pages": ["jobs", *variables.get("pages", ())]}

    dashboard.template_variables = with_jobs
    try:
        yield
    finally:
        dashboard.template_variables = original
