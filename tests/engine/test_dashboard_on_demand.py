import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

from xrfmap.api.simulation import model_path, simulate
from xrfmap.engine.cluster import dashboard_link


def test_the_link_of_a_local_cluster_leads_to_dasks_dashboard(client):
    link, opener = dashboard_link(client), build_opener(ProxyHandler({}))
    for address in (link, link, link.removesuffix("status")):
        with opener.open(address) as page:
            assert (page.url, b"Bokeh.embed" in page.read()) == (link, True)


def test_a_fit_that_nobody_watches_loads_only_what_it_needs(tmp_path):
    simulate(scan := tmp_path / "scan.h5", (4, 4), 1024, 500)
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules));"
        "from xrfmap.cli import main; main()"
    )
    job = ["fit", scan, "--model", model_path(scan), "-o", tmp_path / "out.zarr", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", code, *job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    loaded = set(done.stdout.split())
    assert "distributed" in loaded
    assert not loaded & {"bokeh", "zarr", "xarray", "pandas", "matplotlib", "dask.array"}
