"""Publish the jobs' states and progress on Dask's Prometheus page, /metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from xrfmap.service.plugin import JobService
from xrfmap.service.records import STATES

_RUNNING_JOB_GAUGES = {
    "progress": ("progress_ratio", "Share of the job's pixels that are done"),
    "pixels_per_second": ("pixels_per_second", "Rate since the job last started"),
    "seconds_left": ("remaining_seconds", "Time left at that rate"),
}


def register(service: JobService) -> None:
    REGISTRY.register(_JobMetrics(service))


class _JobMetrics(Collector):
    """A collector that gives series only to running jobs, so that their number stays small."""

    def __init__(self, service: JobService) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        records = list(self._service.state.jobs.values())
        counts = Counter(record.state for record in records)
        jobs = GaugeMetricFamily("xrfmap_jobs", "Jobs on record, by state", labels=["state"])
        for state in STATES:
            jobs.add_metric([state], counts[state])
        yield jobs
        running = [record.status(True) for record in records if record.state == "running"]
        for key, (name, meaning) in _RUNNING_JOB_GAUGES.items():
            family = GaugeMetricFamily(f"xrfmap_job_{name}", meaning, labels=["job"])
            for status in running:
                if status[key] is not None:
                    family.add_metric([status["id"]], status[key])
            yield family
        busy = GaugeMetricFamily(
            "xrfmap_job_thread_seconds", "Time of all threads", labels=["job", "activity"]
        )
        for status in running:
            for activity, seconds in status["seconds"].items():
                busy.add_metric([status["id"], activity], seconds)
        yield busy
