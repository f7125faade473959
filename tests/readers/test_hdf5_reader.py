"""The reader that goes around h5py, against h5py."""

import itertools
import pickle
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.reading import by_detector, corrupt_chunk, counts, opened, summed, write
from xrfmap.boxes import chunks_in, extent, whole
from xrfmap.errors import InputError, RunError
from xrfmap.grid import Grid, Window
from xrfmap.readers import large_chunks
from xrfmap.readers.base import DamagedChunks
from xrfmap.readers.hdf5 import chunks as chunks_module
from xrfmap.readers.hdf5 import dataset as dataset_module
from xrfmap.readers.hdf5 import streaming
from xrfmap.readers.hdf5.dataset import Hdf5Array
from xrfmap.readers.native import libdeflate

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
FILTERS = ("deflate", "shuffle", "fletcher32")
PIPELINES = [p for n in range(4) for p in itertools.permutations(FILTERS, n)]


def create(file, shape, dtype, chunks, pipeline, fill=0, maxshape=None):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunks)
    for name in pipeline:
        getattr(properties, f"set_{name}")()
    properties.set_fill_value(np.array(fill, dtype))
    limit = maxshape and tuple(h5py.h5s.UNLIMITED if n is None else n for n in maxshape)
    space = h5py.h5s.create_simple(shape, limit)
    kind = h5py.h5t.py_create(np.dtype(dtype))
    return h5py.Dataset(h5py.h5d.create(file.id, b"data", kind, space, properties))


def array_of(path):
    with h5py.File(path) as file:
        return pickle.loads(pickle.dumps(Hdf5Array(path, "/data", file["data"]))), file["data"][()]


def random_box(rng, shape):
    return tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape)


def random_file(path, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 9, rng.integers(1, 5)).tolist())
    chunks = tuple(int(rng.choice([1, size, rng.integers(1, size + 1)])) for size in shape)
    dtype = np.dtype(rng.choice(["<", ">"]) + rng.choice(DTYPES))
    pipeline = PIPELINES[seed % len(PIPELINES)]
    maxshape = [None, (None,) * len(shape), (None, *shape[1:])][rng.integers(3)]
    settings = {
        "userblock_size": rng.choice([0, 512, 4096]),
        "libver": ["earliest", "latest"][rng.integers(2)],
    }
    values = rng.integers(0, 120, shape).astype(dtype)
    with h5py.File(path, "w", **settings) as file:
        if rng.random() < 0.15:
            file["data"] = values
            return rng
        dataset = create(file, shape, dtype, chunks, pipeline, rng.integers(0, 9), maxshape)
        written = whole(shape) if rng.random() < 0.6 else random_box(rng, shape)
        skips = pipeline and rng.random() < 0.5
        for piece in chunks_in(written, chunks):
            if not skips or any(
                part.start >= size for part, size in zip(piece, chunks, strict=True)
            ):
                dataset[piece] = values[piece]
        if skips:
            # The first chunk skips every filter, or all but gzip.
            plain, skipped = counts(*chunks, dtype=dtype).tobytes(), 2 ** len(pipeline) - 1
            if "deflate" in pipeline and rng.random() < 0.5:
                plain, skipped = zlib.compress(plain), skipped ^ 1 << pipeline.index("deflate")
            dataset.id.write_direct_chunk((0,) * len(shape), plain, skipped)
    return rng


def test_equals_h5py_without_asking_it(tmp_path, monkeypatch):
    monkeypatch.delattr(Hdf5Array, "_read_with_h5py")
    for seed in range(300):
        monkeypatch.setattr(chunks_module, "_MANY_CHUNKS", 1000 * (seed % 2))
        rng = random_file(tmp_path / "f.h5", seed)
        array, expected = array_of(tmp_path / "f.h5")
        assert array.dtype.isnative
        for box in (whole(array.shape), random_box(rng, array.shape), random_box(rng, array.shape)):
            order = rng.permutation(len(box))
            out = np.empty(expected[box].transpose(order).shape, array.dtype)
            array.read(box, out.transpose(np.argsort(order)))
            assert_array_equal(out, expected[box].transpose(order), f"seed {seed}")


@pytest.mark.parametrize("joined_bytes", [0, 2000], ids=["streamed", "joined"])
def test_unpacked_chunks_equal_h5py(tmp_path, monkeypatch, joined_bytes):
    monkeypatch.setattr(large_chunks, "_JOINED_BYTES", joined_bytes)
    monkeypatch.setattr(dataset_module, "_STREAMED_CHUNK_BYTES", 0)
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", 41)
    monkeypatch.setattr(large_chunks, "MEMORY_BYTES", 0)
    for seed in range(60):
        rng = random_file(tmp_path / "f.h5", seed)
        array, expected = array_of(tmp_path / "f.h5")
        if array.chunks:
            box = random_box(rng, array.shape)
            assert_array_equal(
                large_chunks.LargeChunks(array, (0,)).take(box), expected[box], f"seed {seed}"
            )


def test_virtual_datasets_equal_h5py(tmp_path):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        layout = h5py.VirtualLayout((5, 4, 6), "u2")
        for number in range(3):
            place = random_box(rng, layout.shape)
            sizes = [1, *(size for size in extent(place) if size > 1)]
            values = counts(*np.add(sizes, number), seed=seed)
            name = f"{seed}-{number}.h5"
            write(tmp_path / name, {"data": {"data": values, "compression": "gzip"}})
            source = h5py.VirtualSource(name, "data", values.shape)
            layout[place] = source[(slice(number, None),) * len(sizes)] if number else source
        with h5py.File(tmp_path / "f.h5", "w") as file:
            file.create_virtual_dataset("data", layout, fillvalue=5)
        array, expected = array_of(tmp_path / "f.h5")
        assert array.storage() is not None
        box = random_box(rng, array.shape)
        out = np.empty(extent(box), "u2", order="F")
        array.read(box, out)
        assert_array_equal(out, expected[box], f"seed {seed}")


def test_a_virtual_dataset_that_grows_with_its_source(tmp_path):
    cube = counts(4, 5, 6)
    write(tmp_path / "part.h5", {"data": {"data": cube, "maxshape": (None, 5, 6)}})
    layout = h5py.VirtualLayout((1, 5, 6), "u2", maxshape=(None, 5, 6))
    source = h5py.VirtualSource("part.h5", "data", (1, 5, 6), maxshape=(None, 5, 6))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    assert opened(tmp_path / "f.h5").warnings == ()
    assert_array_equal(summed(opened(tmp_path / "f.h5")), cube)


def test_without_libdeflates_own_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(libdeflate, "_library", lambda: None)
    cube = counts(4, 5, 16)
    path = write(
        tmp_path / "f.h5", {"data": {"data": cube, "chunks": (1, 2, 16), "compression": "gzip"}}
    )
    assert_array_equal(summed(opened(path)), cube)
    corrupt_chunk(path, "data", (1, 2, 0))
    with pytest.raises(RunError, match="y 1:2, x 2:"):
        summed(opened(path))


@pytest.mark.parametrize("order", "<>")
def test_large_unfiltered_chunks(tmp_path, order):
    cube = counts(5, 40, 2048, dtype=f"{order}u4")
    path = write(tmp_path / "f.h5", {"data": {"data": cube, "chunks": (2, 32, 2048)}})
    assert_array_equal(by_detector(opened(path), (3, 35))[0], cube)


def twelve_bits(file):
    kind = h5py.h5t.STD_U16LE.copy()
    kind.set_precision(12)
    kind.set_offset(2)
    h5py.h5d.create(file.id, b"data", kind, h5py.h5s.create_simple((4, 5, 6)))
    return file["data"]


def compact(file):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    return file.create_dataset("data", (4, 5, 6), "u2", dcpl=properties)


def with_keys(dtype="u2", **keys):
    return lambda file: file.create_dataset("data", (4, 5, 6), dtype, **keys)


@pytest.mark.parametrize(
    "make",
    [
        twelve_bits,
        compact,
        with_keys(scaleoffset=0),
        with_keys(np.longdouble),
        with_keys(bool),
        with_keys(chunks=(2, 2, 3), maxshape=(4, None, 6), compression="gzip"),
        lambda file: with_keys(external=[(f"{file.filename}.bin", 8, 240)])(file),
    ],
)
def test_what_is_not_fully_understood_goes_to_h5py(tmp_path, make):
    with h5py.File(tmp_path / "f.h5", "w", libver="latest") as file:
        make(file)[...] = counts(4, 5, 6)
    array, expected = array_of(tmp_path / "f.h5")
    assert array.storage() is None
    assert_array_equal(summed(opened(tmp_path / "f.h5")), expected)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("pipeline", [p for p in PIPELINES if set(p) - {"shuffle"}], ids="+".join)
def test_checksums_are_verified(tmp_path, monkeypatch, pipeline, streamed):
    path, cube = tmp_path / "f.h5", counts(4, 6, 33)
    with h5py.File(path, "w") as file:
        create(file, cube.shape, "u2", (2, 3, 33), pipeline)[...] = cube
    array, _ = array_of(path)
    corrupt_chunk(path, "data", (2, 3, 0))
    if streamed:
        monkeypatch.setattr(dataset_module, "_STREAMED_CHUNK_BYTES", 0)
        monkeypatch.setattr(large_chunks, "MEMORY_BYTES", 0)
        array = large_chunks.LargeChunks(array, (0, 1))
    out = np.empty_like(cube)
    with pytest.raises(DamagedChunks) as caught:
        array.read(whole(cube.shape), out)
    assert caught.value.boxes == [np.s_[2:4, 3:6, 0:33]]
    assert_array_equal(out[:2], cube[:2])
    assert_array_equal(out[:, :3], cube[:, :3])


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_chunk_that_inflates_to_another_size_is_damaged(tmp_path, size):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        dataset = create(file, (2, 3, 16), "u2", (1, 3, 16), ["deflate"])
        dataset[...] = 1
        file.flush()
        dataset.id.write_direct_chunk((1, 0, 0), zlib.compress(bytes(size)))
    with pytest.raises(RunError, match="y 1:2, x 0:3"):
        summed(opened(tmp_path / "f.h5"))


@pytest.mark.parametrize("keys", [{}, {"compression": "gzip"}, {"scaleoffset": 0}])
def test_many_threads_share_a_source(tmp_path, keys):
    cube = counts(32, 16, 64)
    source = opened(write(tmp_path / "f.h5", {"data": {"data": cube, **keys}}))

    def agrees(window):
        out = np.empty(source.buffer_shape(window), cube.dtype)
        source.read(window, out)
        return np.array_equal(out[0], cube[window.slices])

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(agrees, Grid(Window.covering((32, 16)), (3, 5))))


@pytest.mark.parametrize("memory", [0, 2**28], ids=["on disk", "in memory"])
@pytest.mark.parametrize("chunks", [(12, 10, 64), (12, 10, 1), (6, 5, 32)])
@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_large_chunks_are_decoded_once(tmp_path, monkeypatch, compression, chunks, memory):
    cube = counts(12, 10, 64)
    keys = {"data": cube, "chunks": chunks, "compression": compression}
    monkeypatch.setattr(large_chunks, "LARGE_TILE_BYTES", 1000)
    monkeypatch.setattr(large_chunks, "MEMORY_BYTES", memory)
    source = opened(write(tmp_path / "f.h5", {"data": keys}))
    decoded, read = [], Hdf5Array.read
    monkeypatch.setattr(
        Hdf5Array, "read", lambda s, box, out: (decoded.append(out.size), read(s, box, out))
    )
    assert_array_equal(by_detector(source)[0], cube)
    assert sum(decoded) == cube.size
    assert source.chunks[0] == 1


def test_a_damaged_chunk_among_joined_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(large_chunks, "LARGE_TILE_BYTES", 0)
    monkeypatch.setattr(large_chunks, "MEMORY_BYTES", 0)
    cube = counts(4, 6, 64)
    keys = {"data": cube, "chunks": (2, 6, 8), "compression": "gzip"}
    corrupt_chunk(path := write(tmp_path / "f.h5", {"data": keys}), "data", (2, 0, 16))
    values = summed(opened(path, skip_bad_chunks=True))
    assert_array_equal(values[:2], cube[:2])
    assert np.isnan(values[2:]).all()


def test_very_many_chunks_through_h5py(tmp_path):
    cube = counts(9, 11, 70)
    keys = {"data": cube, "chunks": (1, 1, 2), "compression": "gzip", "scaleoffset": 0}
    path = write(tmp_path / "f.h5", {"data": keys})
    corrupt_chunk(path, "data", (8, 3, 10))
    expected = cube.astype(float)
    expected[8, 3] = np.nan
    assert_array_equal(by_detector(opened(path, skip_bad_chunks=True), (9, 11))[0], expected)


def test_one_huge_chunk_takes_little_memory(tmp_path):
    shape, packer = (260, 128, 2048), zlib.compressobj(1)
    row = np.zeros(shape[1:], "u4")
    parts = []
    for y in range(shape[0]):
        row[0, 0] = y
        parts.append(packer.compress(row))
    with h5py.File(tmp_path / "f.h5", "w") as file:
        dataset = create(file, shape, "u4", shape, ["deflate"])
        dataset.id.write_direct_chunk((0, 0, 0), b"".join([*parts, packer.flush()]))
    source = opened(tmp_path / "f.h5")
    out = np.empty((1, 260, 1, 2048), "u4")
    tracemalloc.start()
    source.read(Window(0, 260, 0, 1), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(out[0, :, 0, 0], np.arange(260))
    assert peak < 40e6


@pytest.mark.parametrize("chunks", [(1, 1, 4096), (1024, 1024, 1), (256, 256, 4096), None])
def test_a_small_file_that_declares_a_huge_map(tmp_path, chunks):
    keys = {"shape": (20_000, 20_000, 4096), "dtype": "u4", "fillvalue": 7, "chunks": chunks}
    path = write(tmp_path / "f.h5", {"data": keys | {"compression": chunks and "gzip"}})
    tracemalloc.start()
    source = opened(path)
    out = np.empty((1, 2, 2, 4096), "u4")
    source.read(Window(19_000, 19_002, 5, 7), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 7).all()
    assert peak < 20e6
    assert "never written and read as 7" in source.warnings[0]


@pytest.mark.parametrize(
    ("keys", "what"),
    [
        ({"shape": (2, 2, 10**7)}, "channels"),
        ({"shape": (10**6, 10**6, 2)}, "pixels"),
        ({"shape": (1, 10**9, 2)}, "pixels along one side"),
        ({"shape": (2**20, 2**20, 64)}, "values"),
        ({"shape": (512, 512, 2048), "chunks": (512, 512, 2048), "compression": "lzf"}, "bytes in"),
    ],
)
def test_limits(tmp_path, keys, what):
    path = write(tmp_path / "f.h5", {"data": {"dtype": "u4", "chunks": (1, 1, 2), **keys}})
    with pytest.raises(InputError, match=f"declares [0-9,]+ {what}.*the limit is"):
        opened(path)


def test_a_file_that_changes_under_a_job(tmp_path):
    path = write(tmp_path / "f.h5", {"data": counts(4, 5, 6)})
    source = opened(path)
    path.unlink()
    write(path, {"data": counts(4, 5, 6, dtype="f4")})
    assert opened(path).identity != source.identity
    with pytest.raises(RunError, match="has changed"):
        summed(source)
