import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.io.reading import opened, write
from xrfmap import RunError
from xrfmap.engine import sampling
from xrfmap.engine.sampling import sample_spectra
from xrfmap.grid import Window
from xrfmap.io.arrays import open_array
from xrfmap.io.region import cropped

CUBE = np.random.default_rng(0).integers(0, 900, (70, 75, 12), dtype=np.uint16)


def stored(folder, cube=CUBE, chunks=(1, 64, 12), **filters):
    data = {"data": cube, "chunks": chunks, "compression": "gzip"} | filters
    return write(folder / "scan.h5", {"data": data})


@given(
    st.tuples(st.integers(1, 70), st.integers(1, 75), st.integers(3, 12)),
    st.sampled_from([Window(0, 70, 0, 75), Window(3, 69, 5, 72), Window(0, 70, 9, 20)]),
    st.sampled_from(["u2", "f4"]),
    st.booleans(),
)
def test_compressed_runs_are_read_together_and_sum_as_an_arrays_do(
    tmp_path_factory, chunks, region, dtype, shuffle
):
    cube = CUBE.astype(dtype)
    if dtype == "f4":
        cube[::5, :, 0] = np.nan
    path = stored(tmp_path_factory.mktemp("scan"), cube, chunks, shuffle=shuffle)
    masks = [open_array(CUBE[region.slices][..., 1] > 200)]
    expected = sample_spectra(open_array(cube[region.slices]), masks)
    expected[:, :2] = expected[:, 9:] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sampling, "read_window")
        found = sample_spectra(cropped(opened(path), region), masks, (2, 9))
    np.testing.assert_array_equal(found, expected)


def test_chunks_that_were_never_written_count_as_the_fill_value(tmp_path):
    path = stored(tmp_path, None, shape=CUBE.shape, dtype="u2", fillvalue=7)
    with h5py.File(path, "r+") as file:
        file["data"][:40] = CUBE[:40]
        expected = sample_spectra(open_array(file["data"][...]), [])
    np.testing.assert_array_equal(sample_spectra(opened(path), []), expected)


def test_a_corrupt_chunk_is_reported_or_left_out(tmp_path):
    path = stored(tmp_path, CUBE[:9], (1, 75, 12))
    with h5py.File(path, "r+") as file:
        file["data"].id.write_direct_chunk((4, 0, 0), b"not gzip")
    with pytest.raises(RunError, match="corrupt"):
        sample_spectra(opened(path), [])
    (found,) = sample_spectra(opened(path, skip_bad_chunks=True), [])
    np.testing.assert_array_equal(found, np.delete(CUBE[:9], 4, axis=0).sum(axis=(0, 1)))


def test_runs_that_cross_many_large_chunks_are_not_held_at_once(tmp_path):
    cube = np.random.default_rng(0).random((64, 64, 1024), np.float32)
    source = opened(stored(tmp_path, cube, (64, 1, 1024)))
    sample_spectra(source, [])
    tracemalloc.start()
    found = sample_spectra(source, [])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(found, sample_spectra(open_array(cube), []))
    assert peak < 2 * cube.nbytes
