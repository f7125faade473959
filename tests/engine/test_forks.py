"""Jobs in processes that `multiprocessing` forks. Each parent is a process of its own."""

import os
import subprocess
import sys

import pytest

JOBS = """
import multiprocessing, os, threading, warnings
from concurrent.futures import ProcessPoolExecutor
import dask.array, distributed, h5py, numpy as np, pytest, xrfmap, zarr

FORK = multiprocessing.get_context("fork")
CUBE = np.random.default_rng(0).integers(0, 9, (6, 8, 16), np.uint16)
STEPS = {"counts": {"op": "reduce", "stat": "sum", "over": "channel"}}

def check(values):
    np.testing.assert_array_equal(values, CUBE.sum(axis=2))

def job(source, **keywords):
    store = f"{os.getpid()} {len(os.listdir())}.zarr"
    check((result := xrfmap.run(source, STEPS, store, progress=False, **keywords))["counts"])
    return result

def in_child(work):
    child = FORK.Process(target=work, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0, child.exitcode
"""


@pytest.fixture
def parent(tmp_path):
    def run(script):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        done = subprocess.run(
            [sys.executable, "-c", JOBS + script],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr

    return run


def test_children_run_jobs_and_read_what_their_parent_has_opened(parent):
    parent("""
zarr.create_array("scan.zarr", data=CUBE, chunks=(2, 8, 16))
with h5py.File("scan.h5", "w") as file:
    file.create_dataset("counts", data=CUBE, chunks=(2, 8, 16), compression="gzip")
scan, lazy = xrfmap.open_scan("scan.h5"), xrfmap.lazy("scan.zarr", STEPS, device="cpu")

def everything(_=None):
    check(result["counts"])
    check(lazy["counts"])
    for source in (scan, "scan.zarr", dask.array.from_array(CUBE, (2, 8, 16))):
        job(source, device="cpu")

result = job(CUBE, device="cpu")
everything()
in_child(everything)
with FORK.Pool(2) as pool:
    pool.map_async(everything, range(2)).get(120)
with ProcessPoolExecutor(1, FORK) as pool:
    pool.submit(everything).result(120)
everything()
""")


def test_a_child_runs_a_job_while_its_parent_is_in_the_middle_of_one(parent):
    parent("""
inside, may_go_on = threading.Event(), threading.Event()

def held(values):
    import __main__
    if values.shape[:2] == CUBE.shape[:2]:
        __main__.inside.set()
        __main__.may_go_on.wait(120)
    return values.sum(axis=2)

steps = {"held": xrfmap.ops.Apply(held, dtype="uint64", components=0)}
keywords = {"device": "cpu", "progress": False}
running = threading.Thread(target=xrfmap.run, args=(CUBE, steps, "held.zarr"), kwargs=keywords)
running.start()
assert inside.wait(120)
in_child(lambda: job(CUBE, device="cpu"))
may_go_on.set()
running.join()
check(xrfmap.open("held.zarr")["held"])
""")


def test_a_child_refuses_its_parents_client_and_can_use_its_address(parent):
    parent("""
def work():
    with pytest.raises(xrfmap.InputError, match="made before the process was forked"):
        job(CUBE, client=client, device="cpu")
    job(CUBE, client=address, device="cpu")

with distributed.Client(
    processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0",
    worker_dashboard_address="127.0.0.1:0",
) as client:
    address = client.scheduler.address
    job(CUBE, client=client, device="cpu")
    in_child(work)
""")


@pytest.mark.parametrize("by_whom", ["xrfmap", "the user"])
def test_a_child_of_a_process_that_used_cuda_names_spawn_or_takes_the_cpu(
    parent, tmp_path, by_whom
):
    # A stand-in for CuPy, so that this runs without a GPU.
    (tmp_path / "cupy.py").write_text("""
import os, types
__version__, ndarray, users = "14.0", type("ndarray", (), {}), set()
def getDeviceCount():
    if users - {os.getpid()}:
        raise RuntimeError("cudaErrorInitializationError: initialization error")
    users.add(os.getpid())
    return 1
cuda = types.SimpleNamespace(runtime=types.SimpleNamespace(getDeviceCount=getDeviceCount))
""")
    parent(f"""
from xrfmap.engine.capacity import local_gpus
import cupy
local_gpus() if {by_whom == "xrfmap"} else cupy.cuda.runtime.getDeviceCount()

def work():
    with pytest.raises(xrfmap.InputError, match='forked after CUDA.*"spawn"'):
        job(CUBE, device="gpu")
    job(CUBE, device="auto")

in_child(work)
""")
