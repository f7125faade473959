"""Start a Dask scheduler with the job service in it."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import dask
import distributed
import threadpoolctl
from distributed.comm import unparse_host_port
from distributed.security import Security

from xrfmap.atomic import write_atomically
from xrfmap.engine.cluster import WORKER_CONFIG
from xrfmap.errors import InputError
from xrfmap.service.addresses import check_exposure, host_and_port, is_loopback, numeric, reachable
from xrfmap.service.dashboard.registration import dashboard_with_jobs
from xrfmap.service.plugin import JobService
from xrfmap.service.roots import Roots
from xrfmap.service.state import StateDirectory

_PREFIX = re.compile(r"([\w~-][\w.~-]*(/[\w~-][\w.~-]*)*)?", re.ASCII)
_SCHEDULER_CONFIG = {
    # A block whose worker died is run again alone, so Dask need not let it kill four workers.
    "distributed.scheduler.allowed-failures": 1,
    # Dask's histories are bounded, but their entries hold whole tasks, a fit's matrices included.
    "distributed.admin.low-level-log-length": 10,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.scheduler.dashboard.tasks.task-stream-length": 2000,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SchedulerSettings:
    state_dir: Path
    host: str
    port: int
    dashboard_host: str
    dashboard_port: int
    dashboard_prefix: str
    security: Security | None
    insecure: bool
    roots: Roots

    def __post_init__(self) -> None:
        tls = self.security is not None
        check_exposure("--host", self.host, tls, self.insecure)
        check_exposure("--dashboard-host", self.dashboard_host, tls, self.insecure)
        if not is_loopback(self.dashboard_host):
            logger.warning("The dashboard has no login: others can see every job and its preview")
        if not _PREFIX.fullmatch(self.dashboard_prefix.strip("/")):
            raise InputError(
                f"--dashboard-prefix is a path like /xrf, not {self.dashboard_prefix!r}"
            )

    @property
    def prefix(self) -> str:
        """The dashboard's URL prefix: empty, or with a slash in front and none behind."""
        return f"/{self.dashboard_prefix.strip('/')}".rstrip("/")


@contextlib.asynccontextmanager
async def running_scheduler(settings: SchedulerSettings) -> AsyncIterator[distributed.Scheduler]:
    """A context in which the scheduler runs and holds the lock on its state directory."""
    # The jobs' threads plan and compile; the event loop must get its turns between them.
    sys.setswitchinterval(0.001)
    async with contextlib.AsyncExitStack() as stack:
        state = StateDirectory(settings.state_dir)
        stack.callback(state.close)
        state.tidy(at_start=True)
        stack.enter_context(dask.config.set(WORKER_CONFIG | _SCHEDULER_CONFIG))
        stack.enter_context(threadpoolctl.threadpool_limits(1))
        service = JobService(state, settings.roots)
        scheduler = await _started(settings, service)
        stack.push_async_callback(scheduler.close)
        stack.callback((state.path / "service.json").unlink, missing_ok=True)
        yield scheduler


class _NoSpans:
    """Takes the place of Dask's spans extension, which keeps statistics of every job for ever.

    Dask and its dashboard run without spans if the extension is false. It cannot just be removed,
    since the heartbeat of a plain Dask worker is addressed to it.
    """

    def __bool__(self) -> bool:
        return False

    def heartbeat(self, worker: object, metrics: object) -> None:
        pass


async def _started(settings: SchedulerSettings, service: JobService) -> distributed.Scheduler:
    host, port = numeric(settings.dashboard_host), settings.dashboard_port
    try:
        with dashboard_with_jobs(service):
            scheduler = distributed.Scheduler(
                host=unparse_host_port(numeric(settings.host)),
                port=settings.port,
                protocol="tls" if settings.security else "tcp",
                security=settings.security,
                dashboard_address=[(host, port)],
                http_prefix=settings.prefix,
                plugins=[service],
            )
    except OSError as error:
        place = unparse_host_port(host, port)
        raise InputError(f"the dashboard cannot listen at {place}: {error.strerror}") from None
    scheduler.extensions["spans"] = _NoSpans()
    try:
        return await scheduler
    except RuntimeError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        place = unparse_host_port(settings.host, settings.port)
        raise InputError(f"cannot listen at {place}: {error.__cause__.strerror}") from None


def announce(scheduler: distributed.Scheduler, settings: SchedulerSettings) -> None:
    """Print the scheduler's and the dashboard's addresses, and write them to service.json."""
    place = host_and_port(numeric(settings.dashboard_host), scheduler.http_server.port)
    addresses = {
        "scheduler": scheduler.address,
        "dashboard": f"http://{place}{settings.prefix}/jobs",
    }
    if is_loopback(settings.host):
        addresses["scheduler"] = reachable(scheduler.listen_address)
    with contextlib.suppress(OSError):  # on a full disk, jobs can still be watched and finished
        write_atomically(settings.state_dir / "service.json", json.dumps(addresses).encode())
    for name, address in addresses.items():
        print(f"{name.capitalize()}: {address}", flush=True)
