"""Maps that compress well or not at all, written by a job and read with zarr alone."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.engine.clusters import run_on
from xrfmap import RunError, ops

AXES = "component,y,x"
SAME = {"maps": ops.Apply(lambda values: values, dtype="float32", components="same")}


def stack(shape, kind="noise"):
    if kind == "smooth":
        return np.broadcast_to(np.arange(shape[2], dtype=np.float32), shape).copy()
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    if kind == "masked":
        values[..., : shape[2] * 2 // 5] = np.nan
    return values


def stored(store):
    return zarr.open_array(store / "maps" / "data", mode="r")[...]


def chunks_of(store):
    return sorted((store / "maps" / "data").glob("c.*"))


# Shrinking would run jobs for minutes.
@settings(max_examples=5, phases=[Phase.explicit, Phase.generate])
@given(
    st.tuples(st.integers(1, 6), st.integers(1, 300), st.integers(1, 1100)),
    st.tuples(st.integers(100, 300), st.integers(300, 1100)),
    st.sampled_from(["noise", "masked", "smooth"]),
)
# Blocks of megabytes are split into chunks: by component, evenly or not, and along x.
@example((26, 128, 1024), (128, 1024), "noise")
@example((25, 128, 1024), (128, 1024), "masked")
@example((13, 128, 1101), (128, 1101), "noise")
@example((20, 300, 1000), (300, 1000), "noise")
@example((1, 5, 4100), (3, 2050), "noise")
@example((2, 2051, 3), (1025, 2), "noise")
def test_any_map_in_any_blocks_reads_back_exactly(cpu_client, shape, block, kind):
    values = stack(shape, kind)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "µ map.zarr")
        run_on(cpu_client, values, SAME, store, axes=AXES, block=block)
        np.testing.assert_array_equal(stored(store), values, strict=True)


@pytest.mark.parametrize(("kind", "share"), [("noise", 1.001), ("masked", 0.7), ("smooth", 0.05)])
def test_maps_shrink_if_they_can_and_never_grow(run_cpu, kind, share):
    values = stack((4, 128, 1024), kind)
    store = run_cpu(values, SAME, axes=AXES, block=(128, 1024)).path
    assert 0 < sum(chunk.stat().st_size for chunk in chunks_of(store)) < share * values.nbytes


@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda v: v.astype(">f4"), lambda v: v.repeat(2, axis=2)[..., ::2]],
    ids=["fortran", "big-endian", "strided"],
)
def test_a_result_is_stored_alike_however_it_lies_in_memory(run_cpu, layout):
    values = stack((4, 128, 1024))
    steps = {"maps": ops.Apply(layout, dtype="float32", components="same")}
    store = run_cpu(values, steps, axes=AXES, block=(128, 1024)).path
    np.testing.assert_array_equal(stored(store), values)


def test_a_flipped_bit_in_noise_is_noticed(run_cpu):
    store = run_cpu(stack((4, 128, 1024)), SAME, axes=AXES, block=(128, 1024)).path
    content = bytearray(chunks_of(store)[0].read_bytes())
    content[len(content) // 2] ^= 1
    chunks_of(store)[0].write_bytes(content)
    with pytest.raises(RuntimeError, match="checksum"):
        stored(store)


def test_chunks_get_the_usual_permissions_and_none_stays_open(run_cpu, tmp_path):
    store = run_cpu(stack((4, 256, 1024)), SAME, axes=AXES, block=(128, 1024)).path
    (usual := tmp_path / "usual").touch()
    assert {chunk.stat().st_mode for chunk in chunks_of(store)} == {usual.stat().st_mode}
    assert not [file for file in psutil.Process().open_files() if str(store) in file.path]


def test_a_chunk_that_does_not_fit_is_an_error_and_is_written_by_the_next_run(run_cpu, tmp_path):
    resource = pytest.importorskip("resource")
    values, store = stack((8, 128, 1024)), tmp_path / "out.zarr"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (values.nbytes * 3 // 4, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot write the block at y 0:128.*File too large"):
            run_cpu(values, SAME, store, axes=AXES, block=(128, 1024))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (store / "maps" / "data" / "c.0.0.0").exists()
    run_cpu(values, SAME, store, axes=AXES)
    np.testing.assert_array_equal(stored(store), values)
    assert [chunk.name for chunk in chunks_of(store)] == ["c.0.0.0"]


def test_a_chunk_that_cannot_take_its_name_is_an_error(run_cpu, tmp_path):
    store = tmp_path / "out.zarr"

    def in_the_way(values):
        (store / "maps" / "data" / "c.0.0.0").mkdir(parents=True)
        return values

    steps = {"maps": ops.Apply(in_the_way, dtype="float32", components="same")}
    with pytest.raises(RunError, match="cannot write the block at y 0:128"):
        run_cpu(stack((4, 128, 1024)), steps, store, axes=AXES, block=(128, 1024))
