"""How a map is cut into blocks and pieces."""

import math

import dask.array as da
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import xrfmap
from tests.engine.planning import COUNTS, GB, MB, empty_scan, plan_for, printed_plan
from xrfmap import InputError, ops

MAPS = st.tuples(st.integers(100, 3000), st.integers(100, 3000))
CHUNKS = st.tuples(st.integers(1, 20), st.integers(8, 100))
CHANNELS = st.sampled_from([256, 4096])
DEVICES = st.sampled_from(["cpu", "gpu"])


def gzipped(shape, chunks, channels=4096):
    return empty_scan((*shape, channels), chunks=(*chunks, channels), compression="gzip")


def assert_made_of(unit, sides, shape):
    for step, side, size in zip(unit, sides, shape, strict=True):
        assert side == size or (side < size and side % step == 0), (unit, sides, shape)


@settings(max_examples=15, phases=[Phase.generate])  # shrinking would take minutes
@given(MAPS, CHUNKS, CHANNELS, st.integers(1, 4))
def test_no_stored_chunk_is_decoded_for_two_blocks_or_pieces(shape, chunks, channels, threads):
    with gzipped(shape, chunks, channels) as scan:
        plan = printed_plan(scan, "--workers", threads)
    assert_made_of(chunks, plan.block, shape)
    assert_made_of(chunks, plan.piece, shape)
    assert_made_of(plan.piece, plan.block, shape)


@given(MAPS, CHUNKS, CHANNELS, st.integers(1, 16))
def test_a_gpus_blocks_and_pieces_are_whole_stored_chunks(shape, chunks, channels, threads):
    with gzipped(shape, chunks, channels) as scan:
        plan = plan_for(scan, "gpu", threads)
    assert_made_of(chunks, plan.block, shape)
    assert_made_of(chunks, plan.piece, shape)
    assert_made_of(plan.piece, plan.block, shape)


@given(MAPS, st.data(), DEVICES, st.integers(1, 16), st.integers(16, 4096))
def test_a_piece_leaves_half_of_a_threads_memory_free(shape, data, device, threads, megabytes):
    chunks = data.draw(CHUNKS | st.just(shape))
    array = da.empty((*shape, 4096), chunks=(*chunks, 4096), dtype="u4")
    plan = plan_for(array, device, threads, megabytes * MB)
    assert math.prod(plan.piece) * 4096 * 4 <= megabytes * MB / 2


@given(st.integers(64, 8192), st.sampled_from([1, 4, 8, 16]), st.integers(1024, 5000))
def test_the_pieces_of_a_long_job_fit_the_gpu(rows, threads, megabytes):
    with gzipped((rows, 1024), (1, 64)) as scan:
        plan = plan_for(scan, "gpu", threads, megabytes * MB)
    assert plan.route == "inflated"
    assert plan.gpu_memory <= GB + threads * megabytes * MB


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_every_thread_gets_several_blocks_of_a_large_map(threads):
    with gzipped((512, 1024), (1, 64)) as scan:
        plan = printed_plan(scan, "--workers", threads)
    assert 2 * threads <= plan.blocks <= 512


@pytest.mark.parametrize(
    ("chunks", "steps"),
    [((75, 75), COUNTS), ((1, 1201), COUNTS | {"cube": ops.Bin(channel=2)})],
    ids=["odd chunks", "a cube"],
)
def test_a_map_that_needs_a_pyramid_is_read_in_no_larger_pieces(chunks, steps):
    array = da.empty((2048, 1201, 4096), chunks=(*chunks, 4096), dtype="u4")
    # A sum over pixels gives no map, and so no pyramid.
    without = steps | {"counts": ops.Reduce("sum", over="pixels")}
    ours, theirs = (plan_for(array, "cpu", 4, 2 * GB, steps=each) for each in (steps, without))
    assert math.prod(ours.piece) <= math.prod(theirs.piece)
    assert math.prod(ours.block) <= math.prod(theirs.block)


def test_the_block_that_is_asked_for_is_used_as_far_as_the_map_reaches():
    with gzipped((5, 7), (1, 7), 128) as scan:
        plan = printed_plan(scan, "--block", "100x3")
    assert (plan.blocks, plan.block, plan.piece) == (3, (5, 3), (5, 3))


@pytest.mark.parametrize("size", [3, 5, 9])
def test_a_halo_adds_little_to_what_is_read(size):
    with gzipped((400, 400), (1, 1), 512) as scan:
        plan = printed_plan(scan, "--workers", 1, steps={"m": {"op": "median", "size": size}})
    assert math.prod(side + size - 1 for side in plan.piece) < 2 * math.prod(plan.piece)


def test_too_many_blocks_are_refused():
    with pytest.raises(InputError, match=r"into 9,000,000; the limit is .*larger --block"):
        xrfmap.lazy(da.empty((3000, 3000, 8)), COUNTS, block=(1, 1), device="cpu")


def test_a_block_whose_results_exceed_a_workers_memory_is_refused():
    huge = da.empty((100_000, 100_000, 4096), chunks=(10_000, 10_000, 4096), dtype=np.float32)
    with pytest.raises(InputError, match="more than a worker has; choose a smaller --block"):
        xrfmap.lazy(huge, {"b": ops.Bin(channel=2)}, block=(100_000, 100_000), device="cpu")
