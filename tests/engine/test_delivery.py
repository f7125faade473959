import os
import threading

import distributed
import pytest

from tests.engine.probes import contents
from xrfmap import InputError, ops
from xrfmap.api.simulation import model_path, simulate
from xrfmap.engine import delivery
from xrfmap.engine.delivery import Delivery
from xrfmap.engine.work import Work


@pytest.fixture(scope="module")
def process_client():
    keys = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(set_as_default=False, **keys) as client:
        yield client


def test_a_running_task_gets_what_is_sent_after_it(process_client):
    process_client.run(lambda: setattr(delivery, "_PATIENCE_SECONDS", 60))
    maker = Delivery(os.getpid)
    waiting = process_client.submit(Delivery.get, maker, pure=False)
    threading.Timer(0.3, maker.send, [process_client]).start()
    assert waiting.result() == os.getpid()


def test_a_worker_that_missed_it_makes_its_own(process_client):
    process_client.run(lambda: setattr(delivery, "_PATIENCE_SECONDS", 0.01))
    made = process_client.submit(Delivery.get, Delivery(os.getpid), pure=False).result()
    assert [made] == list(process_client.run(os.getpid).values())


@pytest.mark.parametrize("arrives", [True, False])
def test_a_fit_that_is_prepared_late_gives_the_same_store(run_cpu, tmp_path, monkeypatch, arrives):
    simulate(scan := tmp_path / "scan.h5", (40, 64), 2048, 500)
    steps = {
        "elements": ops.Fit(model=model_path(scan)),
        "pyxrf": ops.Fit(model=model_path(scan), method="nnls"),
        "counts": ops.Reduce("sum", over="channel"),
    }
    expected = contents(run_cpu(scan, steps, block=(8, 64)).path)
    monkeypatch.setattr(Work, "_would_idle", lambda _: True)
    if not arrives:
        monkeypatch.setattr(Delivery, "send", lambda *_: None)
        monkeypatch.setattr(delivery, "_PATIENCE_SECONDS", 0.01)
    assert contents(run_cpu(scan, steps, block=(8, 64)).path) == expected


def test_a_late_sample_that_fails_leaves_no_store(run_cpu, tmp_path, monkeypatch):
    def unreadable(*_):
        raise InputError("the sample is unreadable")

    simulate(scan := tmp_path / "scan.h5", (8, 16), 2048, 500)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(Work, "_would_idle", lambda _: True)
    monkeypatch.setattr(Work, "_sampled_steps", unreadable)
    with pytest.raises(InputError, match="the sample is unreadable"):
        run_cpu(scan, {"elements": ops.Fit(model=model_path(scan))})
    assert set(tmp_path.iterdir()) == before
