import ctypes
import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import Zstd

from xrfmap.fields import STACK, Field
from xrfmap.readers.native.calls import address_of
from xrfmap.store import frame_threads
from xrfmap.store.block_writer import write_all
from xrfmap.store.checkpoint import write_atomically
from xrfmap.store.chunks import ChunkFiles
from xrfmap.store.frame_threads import FrameThreads
from xrfmap.store.writer import StoreWriter

NOISE = np.frombuffer(np.random.default_rng(0).bytes(2**24), np.uint8)
EVERYTHING = (slice(None),) * 3
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere zstd makes every frame")


def assert_framed_as_zstd_frames_it(values):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "µ chunk")
        threads = FrameThreads()
        threads.start(str(path), values)
        assert not threads.finish()
        assert path.read_bytes() == Zstd(-1, checksum=True).encode(values.tobytes())
        assert list(path.parent.iterdir()) == [path]


@on_linux
@given(st.integers(2**20, 3 * 2**20) | st.sampled_from([2**20, 2**21 - 1, 2**21, 2**21 + 1]))
def test_noise_of_any_size(size):
    assert_framed_as_zstd_frames_it(NOISE[:size])


@on_linux
@given(st.integers(12, 16), st.integers(200, 256), st.integers(500, 1024), st.data())
def test_any_part_of_a_stack(planes, rows, columns, data):
    stack = NOISE.view(np.float32).reshape(16, 256, 1024)
    sizes = (
        planes,
        data.draw(st.sampled_from([rows, 256])),
        data.draw(st.sampled_from([columns, 1024])),
    )
    assert_framed_as_zstd_frames_it(stack[*(slice(-size, None) for size in sizes)])


def noisy_stack(folder, shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    field, store = Field(STACK, shape, values.dtype), StoreWriter(folder)
    store.create_group("maps", {"data": field}, shape[1:])
    store.write_layout()
    return store.chunk_files("maps", "data", field), values


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((26, 128, 1024), 2), ((25, 128, 1024), 2), ((13, 128, 1100), 2), ((20, 300, 1000), 20)],
)
@pytest.mark.parametrize("masked", [0, 400], ids=["noise", "masked"])
def test_large_maps_are_read_by_zarr_and_shrink_if_they_can(tmp_path, shape, chunks, masked):
    files, values = noisy_stack(tmp_path, shape)
    values[..., :masked] = np.nan
    write_all([(files, EVERYTHING, values)])
    np.testing.assert_array_equal(zarr.open_array(files.folder)[...], values)
    sizes = [path.stat().st_size for path in files.folder.glob("c.*")]
    assert len(sizes) == chunks
    assert (sum(sizes) < 0.7 * values.nbytes) == bool(masked)


@on_linux
@pytest.mark.parametrize("shape", [(25, 128, 1024), (20, 300, 1000)])
def test_noise_passes_zstd_by_on_a_few_threads(tmp_path, monkeypatch, shape):
    def counted(threads):
        at_once.append(len(threads._jobs))
        return finish(threads)

    at_once, finish = [], FrameThreads.finish
    monkeypatch.setattr(FrameThreads, "finish", counted)
    monkeypatch.delattr(ChunkFiles, "write_chunk")
    files, values = noisy_stack(tmp_path, shape)
    write_all([(files, EVERYTHING, values)])
    chunks = list(files.folder.glob("c.*"))
    assert sum(at_once) == len(chunks)
    assert max(at_once) <= 16
    assert {path.stat().st_mode for path in chunks} == {(files.folder / "zarr.json").stat().st_mode}


@on_linux
def test_noise_is_not_copied_and_its_threads_end(tmp_path, monkeypatch):
    files, values = noisy_stack(tmp_path, (26, 128, 1024))
    monkeypatch.delattr(ChunkFiles, "as_stored")
    write_all([(files, EVERYTHING, values)])
    process = psutil.Process()
    open_files, mapped = process.num_fds(), process.memory_info().vms
    for _ in range(50):
        write_all([(files, EVERYTHING, values)])
    assert process.num_fds() <= open_files
    # A thread that nobody waits for keeps its stack of megabytes.
    assert process.memory_info().vms < mapped + 2**28
    np.testing.assert_array_equal(zarr.open_array(files.folder)[...], values)


@pytest.mark.parametrize("lacking", ["_functions", "_started"])
@pytest.mark.parametrize("kind", ["<f4", ">f4", "strided"])
def test_the_values_are_the_same_however_they_are_written(tmp_path, monkeypatch, lacking, kind):
    files, values = noisy_stack(tmp_path, (26, 128, 1024))
    given = np.asfortranarray(values) if kind == "strided" else values.astype(kind)
    write_all([(files, EVERYTHING, given)])
    np.testing.assert_array_equal(zarr.open_array(files.folder)[...], values)
    monkeypatch.setattr(frame_threads, lacking, lambda *_: None)
    write_all([(files, EVERYTHING, -given)])
    np.testing.assert_array_equal(zarr.open_array(files.folder)[...], -values)


def test_damage_to_such_a_frame_is_noticed(tmp_path):
    files, values = noisy_stack(tmp_path, (4, 128, 1024))
    write_all([(files, EVERYTHING, values)])
    packed = bytearray((files.folder / "c.0.0.0").read_bytes())
    packed[1_000_000] ^= 1
    with pytest.raises(RuntimeError, match="checksum"):
        Zstd().decode(packed)


@on_linux
def test_a_chunk_that_does_not_fit_is_an_error_and_not_a_file(tmp_path):
    program = """
import pathlib, resource, sys
import numpy as np
from xrfmap.io import block_writer, chunks, frame_threads
values = np.random.default_rng(0).normal(size=2**20).astype(np.float32)
files = chunks.ChunkFiles(pathlib.Path(sys.argv[1]), values.shape, values.dtype)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
block_writer.write_all([(files, (slice(None),), values)])
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert f"OSError: [Errno {errno.EFBIG}]" in done.stderr
    assert not (tmp_path / "c.0").exists()


def test_a_chunk_that_cannot_take_its_name_is_an_error(tmp_path):
    files, values = noisy_stack(tmp_path, (4, 128, 1024))
    (files.folder / "c.0.0.0").mkdir()
    with pytest.raises(OSError, match=r"c\.0\.0\.0"):
        write_all([(files, EVERYTHING, values)])


@on_linux
def test_a_chunk_that_fails_as_it_is_closed_is_not_written(tmp_path, monkeypatch):
    """As on a network file system that is full."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    def close(file):
        os.close(file)
        return -1

    functions = frame_threads._functions() | {"close": address_of(close)}
    monkeypatch.setattr(frame_threads, "_functions", lambda: functions)
    threads = FrameThreads()
    threads.start(path := str(tmp_path / "chunk"), NOISE)
    assert threads.finish() == {path}
    assert not Path(path).exists()


def test_a_failure_of_another_array_waits_for_the_noise(tmp_path):
    files, values = noisy_stack(tmp_path, (26, 128, 1024))
    lost = ChunkFiles(tmp_path / "lost", (1, 1, 1), values.dtype)
    with pytest.raises(FileNotFoundError):
        write_all([(files, EVERYTHING, values), (lost, EVERYTHING, values[:1, :1, :1])])
    assert sorted(path.name for path in files.folder.glob("c.*")) == ["c.0.0.0", "c.1.0.0"]


def test_short_writes_are_continued(tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda file, content: write(file, content[:7]))
    write_atomically(tmp_path / "file", content := NOISE[:100].tobytes())
    assert (tmp_path / "file").read_bytes() == content
