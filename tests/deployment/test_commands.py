"""The containers' commands, run as local processes: folders for volumes, loopback for networks."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xrfmap
from tests.deployment.programs import (
    LOOPBACK,
    ROOT,
    call,
    free_ports,
    pod,
    render,
    started,
    wait_until,
)
from tests.ports import get

pytestmark = pytest.mark.deployment

WORKFLOW = "steps: {counts: {op: reduce, stat: sum, over: channel}}"


class Container:
    """`places` maps the paths and addresses that a container sees to local ones."""

    def __init__(self, variables, places):
        self.places = places | {"0.0.0.0": LOOPBACK}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("XRFMAP_")}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = inherited | {"PATH": path} | {k: self.local(v) for k, v in variables.items()}

    def local(self, text):
        text = re.sub(r"\$\((\w+)\)", lambda match: self.env[match[1]], text)
        known = "|".join(map(re.escape, sorted(self.places, key=len, reverse=True)))
        return re.sub(known, lambda match: str(self.places[match[0]]), text)

    def start(self, command, log):
        return started(list(map(self.local, command)), log, env=self.env)

    def run(self, *command):
        command = list(map(self.local, command))
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=120)

    def succeeds(self, *command):
        return self.run(*command).returncode == 0


def assert_a_job_runs(client, scans, results):
    """`scans` and `results` are folders as the container names them."""
    cube = np.random.default_rng(0).poisson(3, (6, 5, 64)).astype(np.uint16)
    np.save(client.local(f"{scans}/scan.npy"), cube)
    Path(client.local(f"{scans}/workflow.yaml")).write_text(WORKFLOW)
    job = [f"{scans}/workflow.yaml", f"{scans}/scan.npy", "--block=3x3", "--wait"]
    done = client.run("xrfmap", "submit", *job, "-o", f"{results}/scan.zarr")
    assert done.returncode == 0, done.stderr
    result = xrfmap.open(client.local(f"{results}/scan.zarr"))
    np.testing.assert_array_equal(result["counts"], cube.sum(axis=2))
    return done.stdout.strip()


def assert_the_jobs_page_needs_its_token(scheduler):
    announced = Path(scheduler.local("/var/lib/xrfmap/service.json"))
    link = json.loads(announced.read_text())["dashboard"]
    assert (get(link)[0], get(link.partition("?")[0])[0]) == (200, 403)


def pod_container(objects, component, folder):
    """What the kubelet would do: fill the volumes and the environment."""
    (container,) = pod(objects, component)["containers"]
    volumes = {volume["name"]: volume for volume in pod(objects, component)["volumes"]}
    places = {"xrfmap-scheduler.xrf.svc": LOOPBACK}
    for mount in container["volumeMounts"]:
        place = places[mount["mountPath"]] = folder / mount["name"]
        place.mkdir(exist_ok=True)
        if secret := volumes[mount["name"]].get("secret"):
            assert secret["secretName"] == objects["Secret", "tls"]["metadata"]["name"]
            for name, content in objects["Secret", "tls"]["data"].items():
                (place / name).write_bytes(base64.b64decode(content))
    fields = {"status.podIP": LOOPBACK}
    variables = {
        item["name"]: item.get("value") or fields[item["valueFrom"]["fieldRef"]["fieldPath"]]
        for item in container["env"]
    }
    return Container(variables, places), container


def test_the_charts_pods_run_a_job_over_tls(tmp_path):
    port, dashboard, worker_port = free_ports(3)
    claim = {"persistentVolumeClaim": {"claimName": "shared"}}
    objects = render(
        {
            "scheduler": {"port": port},
            "dashboard": {"port": dashboard, "prefix": "/xrf"},
            "worker": {"device": "cpu", "port": worker_port},
            "data": [
                {
                    "name": "scans",
                    "mountPath": "/data/raw scans",
                    "readOnly": True,
                    "volume": claim,
                },
                {"name": "results", "mountPath": "/data/results", "volume": claim},
            ],
        }
    )
    pods = {
        name: pod_container(objects, name, tmp_path) for name in ("scheduler", "worker", "test")
    }

    def start(name):
        container, spec = pods[name]
        return container.start(spec["command"] + spec["args"], tmp_path / f"{name}.log")

    def ready(name):
        container, spec = pods[name]
        return container.succeeds(*spec["readinessProbe"]["exec"]["command"])

    assert not ready("scheduler")
    # Pods start in any order.
    with start("worker") as worker, contextlib.ExitStack() as stack:
        assert not ready("worker")
        scheduler = stack.enter_context(start("scheduler"))
        wait_until(lambda: ready("scheduler"), scheduler)
        wait_until(lambda: ready("worker"), worker)
        client = pods["scheduler"][0]
        job = assert_a_job_runs(client, "/data/raw scans", "/data/results")
        assert_the_jobs_page_needs_its_token(client)

        workflow, scan = "/data/raw scans/workflow.yaml", "/data/raw scans/scan.npy"
        astray = client.run("xrfmap", "submit", workflow, scan, "-o", "/data/raw scans/scan.zarr")
        assert astray.returncode == 2
        stranger = Container({}, {}).run("xrfmap", "jobs", f"--scheduler=tcp://{LOOPBACK}:{port}")
        assert stranger.returncode == 2

        scheduler.terminate()
        assert scheduler.wait(30) == 0
        wait_until(lambda: not ready("worker"), worker)
        scheduler = stack.enter_context(start("scheduler"))
        wait_until(lambda: ready("worker"), scheduler)
        container, spec = pods["test"]
        assert job in container.run(*spec["command"], *spec["args"]).stdout
        worker.terminate()
        assert worker.wait(30) == 0


def test_the_compose_services_run_a_job_over_tls(tmp_path):
    file = f"--file={ROOT}/docker/compose.yaml"
    config = call("docker-compose", file, "config", "--format=json", XRFMAP_DATA="/shared").stdout
    certs, scheduler, worker = map(
        json.loads(config)["services"].get, ("certs", "scheduler", "worker")
    )
    port, dashboard = free_ports(2)
    places = {"8786": port, "8787": dashboard, "//scheduler:": f"//{LOOPBACK}:"}
    for number, volume in enumerate(scheduler["volumes"]):
        places[volume["target"]] = tmp_path / str(number)
        places[volume["target"]].mkdir()
    assert certs["environment"] == scheduler["environment"] == worker["environment"]
    container = Container(scheduler["environment"], places)

    assert container.succeeds(*certs["entrypoint"])
    key = Path(container.env["XRFMAP_TLS_DIR"], "tls.key")
    first = key.read_bytes()
    assert container.succeeds(*certs["entrypoint"])
    assert key.read_bytes() == first
    with (
        container.start(["xrfmap", *scheduler["command"]], tmp_path / "scheduler.log") as process,
        container.start(["xrfmap", *worker["command"]], tmp_path / "worker.log") as supervisor,
    ):
        wait_until(lambda: container.succeeds(*scheduler["healthcheck"]["test"][1:]), process)
        assert_a_job_runs(container, "/shared", "/shared")
        assert_the_jobs_page_needs_its_token(container)
        supervisor.terminate()
        assert supervisor.wait(30) == 0
