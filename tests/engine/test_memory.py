"""The estimate beside what numpy really allocates. benchmarks/scale.py measures whole processes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from xrfmap import ops
from xrfmap.engine import memory
from xrfmap.engine.capacity import Capacity
from xrfmap.engine.plan import make_plan
from xrfmap.engine.task import compute_block
from xrfmap.engine.tiling import MB, tile_passes
from xrfmap.engine.work import gather_work
from xrfmap.engine.workflow import as_workflow
from xrfmap.engine.workspaces import GPU_PIECES_AT_ONCE
from xrfmap.kernels.device import CPU, GPU
from xrfmap.readers.native import mapped

SHAPE = (16, 256, 1024)
SUM = {"counts": ops.Reduce("sum", over="channel")}
ONE_CORE = Capacity(CPU, 1, 1, 2**33)
GZIP = {"chunks": (1, 64, 1024), "compression": 1}


def planned(folder, shape=SHAPE, written=True, axes="y,x,channel", **storage):
    with h5py.File(folder / "scan.h5", "w") as file:
        dataset = file.create_dataset("counts", shape, "u2", **storage)
        if written:
            dataset[...] = np.random.default_rng(0).integers(0, 2, shape, np.uint16)
    return make_plan(folder / "scan.h5", as_workflow(SUM).with_input(axes=axes))


def estimated(plan, capacity, block=None):
    return memory.worker_memory(plan, tile_passes(plan, capacity, block), capacity)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        GZIP,
        {"chunks": (4, 32, 128), "compression": 1, "shuffle": True},
        {"chunks": (1, 8, 1024)},
        {"shape": (8, 256, 2, 1024), "axes": "y,x,detector,channel"},
    ],
    ids=["contiguous", "gzip", "split channels", "plain chunks", "detectors"],
)
def test_a_threads_share_bounds_its_allocations_within_a_factor_of_two(tmp_path, monkeypatch, keys):
    monkeypatch.setitem(memory._PROCESS_BYTES, "cpu", 0)
    monkeypatch.setattr(memory, "_THREAD_BYTES", MB)
    # tracemalloc cannot see mapped pages, which take the buffer's place.
    monkeypatch.setattr(mapped, "POSSIBLE", False)
    plan = planned(tmp_path, **keys)
    (tiling,) = tile_passes(plan, ONE_CORE)
    work = gather_work(plan, plan.passes[0], tiling, CPU, None)
    compute_block(work, 0, {})
    # A new thread, since this one has its buffer by now.
    tracemalloc.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute_block, work, 0, {}).result()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= estimated(plan, ONE_CORE).host <= 2 * peak


def test_only_threads_that_get_a_block_count(tmp_path):
    plan = planned(tmp_path)
    two, four, forty = (estimated(plan, Capacity(CPU, 1, n, 2**33), (4, 256)) for n in (2, 4, 40))
    assert two.host < four.host == forty.host
    assert estimated(plan, Capacity(CPU, 2, 80, 2**33), (4, 256)) == two
    assert two.card == 0


@pytest.mark.parametrize(
    ("storage", "copies"),
    [({}, 1), (GZIP, 1), (GZIP | {"shuffle": True}, 2), (GZIP | {"chunks": (2, 64, 256)}, 2)],
    ids=["streamed", "inflated", "shuffled", "split channels"],
)
def test_pieces_that_go_straight_to_the_card_count_only_there(tmp_path, storage, copies):
    plan, block = planned(tmp_path, (256, 256, 1024), written=False, **storage), (8, 256)
    one, many = (estimated(plan, Capacity(GPU, 1, n, 2**33), block) for n in (1, 16))
    piece = 8 * 256 * 1024 * 2
    more = (GPU_PIECES_AT_ONCE - 1) * copies * piece
    assert more <= many.card - one.card <= 1.2 * more
    assert many.host - one.host < 15 * (memory._THREAD_BYTES + piece / 10)


def test_one_piece_of_scratch_memory_on_the_card_may_be_lost(tmp_path):
    gpu, block, piece = Capacity(GPU, 1, 1, 2**33), (8, 256), 8 * 256 * 1024 * 2
    in_place, shuffled = (
        estimated(planned(tmp_path, (256, 256, 1024), False, **GZIP, shuffle=shuffle), gpu, block)
        for shuffle in (False, True)
    )
    assert shuffled.card - in_place.card == pytest.approx(2 * piece, rel=0.01)
