"""Real service processes on loopback, and small jobs with known results."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import distributed
import numpy as np
import psutil

import xrfmap
from tests.ports import listening
from xrfmap import ops
from xrfmap.engine.tls import load_security, own_folder

REPOSITORY = Path(__file__).parents[2]
ROWS = 12
ROW_BLOCKS = (1, 1000)
SUMS = {"counts": ops.Reduce("sum", over="channel"), "spectrum": ops.Reduce("sum", over="pixels")}
SUMS_YAML = """steps:
  counts: {op: reduce, stat: sum, over: channel}
  spectrum: {op: reduce, stat: sum, over: pixels}
"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)
    return value


def make_cube(shape=(ROWS, 10, 16), seed=0):
    cube = np.random.default_rng(seed).poisson(9, shape).astype(np.uint16)
    cube[..., 0] = np.arange(shape[0])[:, None]
    return cube


def calling(function, **args):
    """SUMS, with the counts from one of functions.py."""
    reference = f"{Path(__file__).with_name('functions.py')}:{function}"
    args = {key: str(value) if isinstance(value, Path) else value for key, value in args.items()}
    return SUMS | {"counts": ops.Apply(reference, args=args, dtype="float64", components=0)}


def assert_sums(result, cube):
    np.testing.assert_array_equal(result["counts"], cube.sum(axis=2))
    np.testing.assert_array_equal(result["spectrum"], cube.sum(axis=(0, 1)))


def wait_for_blocks(job, count):
    def reached():
        status = job.status()
        assert status["state"] in ("queued", "running"), status
        return status["done_blocks"] >= count

    until(reached)


def step_until(condition, gate, held=1):
    """Let one `stepped` block go on whenever `held` of them wait, until the condition holds."""

    def step():
        waiting = sorted(gate.parent.glob(f"{gate.name}.*.waiting"))
        if len(waiting) >= held:
            waiting[0].unlink()

    until(lambda: condition() or step())


def wait_until_told_to_stop(job_output):
    """After this, a job's workers begin no further block, so its gate may be opened."""
    until(lambda: not (job_output / "_progress" / "run").exists())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """`xrfmap ...` in a process of its own."""

    def __init__(self, log, *arguments):
        self.log = log
        path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        with log.open("a") as output:
            self.process = psutil.Popen(
                [sys.executable, "-m", "xrfmap", *map(str, arguments)],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=log.parent,
                env=os.environ | {"PYTHONPATH": path},
            )

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def listening(self):
        """Every address that it or a child listens on."""
        return listening(*self.family())

    def stop(self):
        """Its exit status after SIGTERM."""
        if self.process.poll() is None:
            self.process.terminate()
        try:
            return self.process.wait(30)
        except psutil.TimeoutExpired:
            self.process.kill()
            raise


class Service:
    """`xrfmap serve` or `xrfmap scheduler`. Started again, it keeps its address."""

    def __init__(self, folder, command, *flags, tls_dir=None, port=0):
        self.state, self.tls_dir, self._port = folder / "state", tls_dir, port
        self._arguments = [command, "--state-dir", self.state, "--dashboard-port", 0, *flags]
        self._arguments += ["--tls-dir", tls_dir] if tls_dir else []
        self.start()

    def start(self):
        announced = self.state / "service.json"
        announced.unlink(missing_ok=True)
        log = self.state.with_name("service.log")
        self.command = Command(log, *self._arguments, "--port", self._port)
        until(lambda: announced.exists() or self.command.process.poll() is not None)
        assert announced.exists(), log.read_text()
        addresses = json.loads(announced.read_text())
        self.address, self.token = addresses["scheduler"], addresses["token"]
        self.link = addresses.get("dashboard", "")
        self.page = self.link.partition("?")[0]
        self._port = self.address.rpartition(":")[2]
        self.client = xrfmap.Client(self.address, tls_dir=self.tls_dir)

    def fetch(self, path):
        """A page beside /jobs."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {self.token}")]
        with opener.open(self.page.removesuffix("jobs") + path) as response:
            return response.read().decode()

    def dask_client(self):
        security = load_security(self.tls_dir or own_folder())
        return distributed.Client(self.address, security=security, set_as_default=False)

    def wait_for_workers(self):
        until(lambda: json.loads(self.fetch("jobs.json"))["workers"])

    def recorded(self, job):
        return json.loads((self.state / "jobs" / f"{job.id}.json").read_text())

    def uploads(self):
        return sorted(path.name for path in (self.state / "uploads").iterdir())


@contextlib.contextmanager
def running(folder, command, *flags, **keywords):
    service = Service(folder, command, *flags, **keywords)
    try:
        yield service
    finally:
        service.command.stop()
        print(service.command.log.read_text())
