import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reading import write
from xrfmap import InputError, ops
from xrfmap.engine.capacity import Capacity
from xrfmap.engine.plan import make_plan
from xrfmap.engine.tiling import MB, tile_passes
from xrfmap.engine.workflow import as_workflow
from xrfmap.fields import CUBE, IMAGE, Field
from xrfmap.grid import Grid, Window
from xrfmap.kernels.device import CPU, GPU
from xrfmap.store.writer import chunk_shape

COUNTS = {"counts": ops.Reduce("sum", over="channel")}
LAPTOP = Capacity(CPU, workers=1, threads=4, thread_bytes=2048 * MB)


def tiling(shape, chunks, capacity=LAPTOP, steps=COUNTS, block=None):
    array = da.empty(shape, chunks=(*chunks, *shape[2:]), dtype=np.uint32)
    return tile_passes(make_plan(array, as_workflow(steps)), capacity, block)[0]


@pytest.mark.parametrize("chunks", [(1, 64), (16, 32), (7, 100)])
@pytest.mark.parametrize("device", [CPU, GPU], ids=["host", "card"])
def test_blocks_and_pieces_hold_whole_chunks(chunks, device):
    tiled = tiling((500, 1000, 4096), chunks, Capacity(device, 1, 8, 4096 * MB))
    for sides in (tiled.piece, tiled.blocks.tile):
        for side, chunk, size in zip(sides, chunks, (500, 1000), strict=True):
            assert side % chunk == 0 or side == size


@given(
    st.tuples(st.integers(1025, 3000), st.integers(1, 3000)),
    st.sampled_from([(1, 64), (1, 3000), (6, 34), (16, 100)]),
    st.sampled_from([CPU, GPU]),
)
def test_blocks_that_are_halved_are_even_and_hold_whole_chunks_and_pieces(shape, chunks, device):
    tiled = tiling((*shape, 512), chunks, Capacity(device, 1, 8, 4096 * MB))
    for side, chunk, piece, size in zip(tiled.blocks.tile, chunks, tiled.piece, shape, strict=True):
        assert side == size or side % np.lcm.reduce([chunk, piece, 2]) == 0


@pytest.mark.parametrize(
    ("chunks", "steps"),
    [((75, 75), COUNTS), ((1, 1201), COUNTS | {"cube": ops.Bin(channel=2)})],
    ids=["odd chunks", "a cube"],
)
def test_a_pyramid_does_not_enlarge_large_blocks(chunks, steps):
    array = da.empty((2048, 1201, 4096), chunks=(*chunks, 4096), dtype=np.uint32)
    plans = (make_plan(array, as_workflow(steps), pyramids=wanted) for wanted in (True, False))
    with_pyramid, without = (tile_passes(plan, LAPTOP)[0] for plan in plans)
    assert (with_pyramid.blocks.tile, with_pyramid.piece) == (without.blocks.tile, without.piece)


@pytest.mark.parametrize(("rows", "route"), [(1, "inflated"), (8, "host")])
def test_too_few_chunks_for_the_card_are_left_to_the_hosts_threads(tmp_path, rows, route):
    data = {"data": np.ones((32, 9, 128), "u2"), "chunks": (rows, 9, 128), "compression": "gzip"}
    plan = make_plan(write(tmp_path / "f.h5", {"data": data}), as_workflow(COUNTS))
    assert tile_passes(plan, Capacity(GPU, 1, 8, 4096 * MB))[0].route == route


def test_a_long_job_on_the_card_takes_half_as_many_pieces_of_twice_the_size(tmp_path):
    def tiled(rows, block=None):
        data = {"shape": (rows, 1024, 4096), "dtype": "u4", "chunks": (1, 64, 4096)}
        path = write(tmp_path / f"{rows} {block}.h5", {"data": data | {"compression": "gzip"}})
        plan = make_plan(path, as_workflow(COUNTS))
        return tile_passes(plan, Capacity(GPU, 1, 16, 5000 * MB), block)[0]

    short, long = tiled(448), tiled(512)
    assert (short.piece, short.pieces_at_once) == ((64, 1024), 8)
    assert (long.piece, long.pieces_at_once) == ((128, 1024), 4)
    assert tiled(5120, block=(16, 1024)).pieces_at_once == 8


def test_more_workers_get_more_blocks():
    few, many = (tiling((512, 1024, 4096), (1, 64), Capacity(CPU, n, n, 2**32)) for n in (2, 64))
    assert len(few.blocks) < 64 * 4 <= len(many.blocks)


@pytest.mark.parametrize("memory", [16 * MB, 100 * MB, 4096 * MB])
def test_one_chunk_for_all_is_still_read_within_memory(memory):
    tiled = tiling((512, 1024, 4096), (512, 1024), Capacity(GPU, 1, 4, memory))
    assert np.prod(tiled.piece) * 4096 * 4 == tiled.input_bytes
    assert 2 * tiled.input_bytes + tiled.step_bytes + 2 * tiled.output_bytes <= memory


def test_a_block_larger_than_the_map_is_clipped():
    assert tiling((5, 7, 8), (1, 7), block=(100, 3)).blocks.tile == (5, 3)


def test_a_halo_is_small_beside_its_core():
    tiled = tiling((400, 400, 512), (1, 1), steps={"m": ops.Median(5)})
    assert min(tiled.piece) >= 16


def test_too_many_blocks_are_refused():
    with pytest.raises(InputError, match="the limit is 2,000,000"):
        tiling((3000, 3000, 8), (3000, 3000), block=(1, 1))


sides = st.tuples(st.integers(1, 9000), st.integers(1, 9000))


@given(sides, sides, st.sampled_from([IMAGE, CUBE]), st.sampled_from([3, 64]))
def test_no_chunk_of_the_store_has_two_writers(shape, block, dims, depth):
    field = Field(dims, (*shape, depth)[: len(dims)], np.dtype(np.float32))
    second = Grid(Window.covering(shape), block)[0]
    chunks = chunk_shape(field, second.shape)
    for edge, size, chunk in zip(second.shape, shape, chunks, strict=False):
        assert edge == size or edge % chunk == 0
