import shutil
import socket
import ssl
import stat

import pytest

import xrfmap
from tests.service.harness import SUMS, Command, assert_sums, running
from xrfmap import InputError
from xrfmap.engine.tls import secured
from xrfmap.service.addresses import check_exposure
from xrfmap.service.certificates import make_certificates
from xrfmap.service.workers import WorkerPool, WorkerSettings

# Reserved for documentation. It is refused before anything is bound or contacted.
ELSEWHERE = "192.0.2.1"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    make_certificates(folder := tmp_path_factory.mktemp("tls"), days=1)
    return folder


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory, certificates):
    with running(tmp_path_factory.mktemp("secure"), "scheduler", tls_dir=certificates) as service:
        yield service


def test_every_port_is_on_loopback(service):
    addresses = service.command.listening()
    assert len(addresses) == 4  # scheduler, dashboard, nanny and worker
    assert {address.ip for address in addresses} == {"127.0.0.1"}


@pytest.mark.parametrize("flag", ["--host", "--dashboard-host"])
@pytest.mark.parametrize("command", ["serve", "scheduler"])
def test_another_address_needs_tls_or_insecure(cli, command, flag, tmp_path):
    code, _, err = cli(command, "--state-dir", tmp_path / "state", flag, ELSEWHERE)
    assert (code, "--tls-dir" in err, "--insecure" in err) == (2, True, True)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "0", ELSEWHERE])
def test_what_counts_as_open(host, caplog):
    with pytest.raises(InputError, match="open to other machines"):
        check_exposure("--host", host, tls=False, insecure=False)
    check_exposure("--host", host, tls=True, insecure=False)
    assert not caplog.text
    check_exposure("--host", host, tls=False, insecure=True)
    assert "without TLS" in caplog.text


@pytest.mark.parametrize(
    "where", [("tcp://127.0.0.1:1", ELSEWHERE), (f"tcp://{ELSEWHERE}:1", None)]
)
def test_a_worker_keeps_the_same_rule(where):
    scheduler, host = where
    with pytest.raises(InputError, match="open to other machines"):
        WorkerSettings(
            scheduler, WorkerPool(False, 1, 1), host, None, security=None, insecure=False
        )


def test_certs_keeps_the_key_private_and_replaces_nothing(cli, tmp_path):
    assert cli("certs", tmp_path / "tls")[0] == 0
    key = tmp_path / "tls" / "tls.key"
    before = key.read_bytes()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert (cli("certs", tmp_path / "tls")[0], key.read_bytes()) == (2, before)


def test_addresses(certificates, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert secured(" localhost ") == ("tcp://localhost:8786", None)
    assert secured("[::1]:99/", certificates)[0] == "tls://[::1]:99"
    for address, folder, cause in (
        ("tcp://localhost:1", certificates, "not a tls:// address"),
        ("tls://localhost:1", None, "needs certificates"),
        ("tls://localhost:1", tmp_path, "cannot read"),
        ("http://localhost:8787", None, "a web address"),
        ("localhost:port", None, "not a scheduler's address"),
    ):
        with pytest.raises(InputError, match=cause):
            secured(address, folder)


def test_a_tls_cluster_refuses_a_client_without_its_certificate(
    scheduler, certificates, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    host, port = scheduler.address.removeprefix("tls://").split(":")
    with pytest.raises(InputError, match="If it uses TLS, give --tls-dir"):
        xrfmap.Client(f"tcp://{host}:{port}")

    # This client trusts the cluster, so it is the cluster that says no.
    make_certificates(tmp_path, days=1)
    shutil.copy(certificates / "ca.crt", tmp_path)
    with pytest.raises(InputError, match="with these certificates"):
        xrfmap.Client(scheduler.address, tls_dir=tmp_path)

    def greeting(with_certificate):
        context = ssl.create_default_context(cafile=certificates / "ca.crt")
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        if with_certificate:
            context.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
        with context.wrap_socket(socket.create_connection((host, int(port)), 10)) as connection:
            try:
                return connection.recv(1)
            except (ssl.SSLError, ConnectionError):
                return b""

    assert greeting(with_certificate=True)
    assert not greeting(with_certificate=False)


def test_one_scheduler_a_state_directory_and_port(scheduler, tmp_path):
    port = scheduler.address.rpartition(":")[2]
    flags = ["--port", port, "--dashboard-port", 0]
    for state, cause in (
        (scheduler.state, "another xrfmap scheduler"),
        (tmp_path, "cannot listen"),
    ):
        second = Command(tmp_path / "log", "scheduler", "--state-dir", state, *flags)
        assert second.process.wait(60) == 2
        assert cause in second.log.read_text()


def test_a_job_waits_for_a_worker_which_outlasts_the_scheduler(
    scheduler, certificates, scan, cube, tmp_path, monkeypatch
):
    job = scheduler.client.submit(scan, SUMS, tmp_path / "first.zarr")
    assert (job.status()["state"], job.status()["note"]) == ("queued", "waiting for workers")
    flags = ["--scheduler", scheduler.address, "--tls-dir", certificates, "--device", "cpu"]
    worker = Command(tmp_path / "log", "worker", *flags, "--workers", 1)
    try:
        assert_sums(job.result(timeout=120), cube)
        assert {address.ip for address in worker.listening()} == {"127.0.0.1"}
        scheduler.command.process.kill()
        scheduler.command.process.wait()
        scheduler.start()
        scheduler.wait_for_workers()
        monkeypatch.setenv("XRFMAP_TLS_DIR", str(certificates))
        keywords = {"scheduler": scheduler.address, "progress": False}
        assert_sums(xrfmap.run(cube, SUMS, tmp_path / "second.zarr", **keywords), cube)
    finally:
        assert worker.stop() == 0, worker.log.read_text()
