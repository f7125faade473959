import os

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import Zstd

from xrfmap.fields import STACK, Field
from xrfmap.io.chunks import write_all
from xrfmap.io.progress import write_atomically
from xrfmap.io.store_writer import StoreWriter
from xrfmap.io.zstd_frames import frame

NOISE = np.random.default_rng(0).bytes(3 * 2**20)


@given(st.integers(2**20, len(NOISE)) | st.sampled_from([2**20, 2**21 - 1, 2**21, 2**21 + 1]))
def test_noise_is_framed_as_zstd_frames_it_but_not_copied(size):
    plain = NOISE[:size]
    parts = frame(plain, -1)
    assert b"".join(parts) == Zstd(-1, checksum=True).encode(plain)
    assert np.shares_memory(np.frombuffer(parts[2], np.uint8), np.frombuffer(plain, np.uint8))


def test_damage_to_such_a_frame_is_noticed():
    packed = bytearray(b"".join(frame(NOISE, -1)))
    packed[1_000_000] ^= 1
    with pytest.raises(RuntimeError, match="checksum"):
        Zstd().decode(packed)


@pytest.mark.parametrize("shape", [(26, 128, 1024), (25, 128, 1024), (13, 128, 1100)])
@pytest.mark.parametrize("masked", [0, 400], ids=["noise", "masked"])
def test_maps_of_two_chunks_are_read_by_zarr_and_shrink_if_they_can(tmp_path, shape, masked):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    values[..., :masked] = np.nan
    field, store = Field(STACK, shape, values.dtype), StoreWriter(tmp_path)
    store.create_group("maps", {"data": field}, shape[1:])
    store.write_layout()
    write_all([(store.chunk_files("maps", "data", field), (slice(None),) * 3, values)])
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "maps/data")[...], values)
    sizes = [path.stat().st_size for path in tmp_path.glob("maps/data/c.*")]
    assert len(sizes) == 2
    assert (sum(sizes) < 0.7 * values.nbytes) == bool(masked)


@pytest.mark.parametrize("system", ["usual", "short writes", "no writev"])
def test_many_parts_are_written_whole(tmp_path, monkeypatch, system):
    if system == "short writes":
        monkeypatch.setattr(os, "writev", lambda file, parts: os.write(file, b"".join(parts)[:7]))
    elif system == "no writev":
        monkeypatch.delattr(os, "writev")
    parts = [NOISE[at : at + at % 11] for at in range(2500)]
    write_atomically(tmp_path / "file", *parts)
    assert (tmp_path / "file").read_bytes() == b"".join(parts)
