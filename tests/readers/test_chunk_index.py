import tracemalloc

import h5py
import numpy as np
import pytest

from xrfmap.boxes import whole
from xrfmap.readers.hdf5.chunks import ChunkIndex
from xrfmap.readers.native import chunk_listing

SHAPE, CHUNKS = (41, 203, 5), (1, 2, 3)


@pytest.fixture(params=[None, (None, 203, 5), (None, None, 5)], ids=str)
def dataset(request, tmp_path):
    """With a fixed array, an extensible array and a B-tree as HDF5's own index."""
    with h5py.File(tmp_path / "scan.h5", "w", libver="latest") as file:
        keys = {"chunks": CHUNKS, "maxshape": request.param, "compression": "gzip"}
        dataset = file.create_dataset("counts", SHAPE, "u2", **keys)
        dataset[:30] = np.random.default_rng(0).poisson(3, (30, *SHAPE[1:]))
        dataset[35, 7:] = 1
        file.flush()
        yield dataset


@pytest.mark.parametrize("compiled", [True, False])
def test_the_index_equals_h5pys(dataset, compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(chunk_listing, "list_chunks", lambda *_: None)
    listed = []
    dataset.id.chunk_iter(listed.append)
    listed.sort(key=lambda chunk: chunk.byte_offset)
    stored = ChunkIndex(dataset).locate(whole(SHAPE))
    assert not stored.complete
    assert stored.origins.tolist() == [list(chunk.chunk_offset) for chunk in listed]
    assert stored.offsets.tolist() == [chunk.byte_offset for chunk in listed]
    assert stored.sizes.tolist() == [chunk.size for chunk in listed]


@pytest.mark.parametrize("dataset", [None], indirect=True)
def test_listing_takes_little_more_memory_than_the_index(dataset):
    ChunkIndex(dataset)
    tracemalloc.start()
    ChunkIndex(dataset)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * len(list(dataset.iter_chunks()))
