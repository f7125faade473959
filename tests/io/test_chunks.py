import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.probes import contents
from xrfmap.fields import CUBE, IMAGE, STACK, Field
from xrfmap.grid import Grid, Window
from xrfmap.io.store_writer import StoreWriter


@given(
    st.sampled_from([IMAGE, STACK, CUBE]),
    st.sampled_from(["?", "u1", "i2", "u4", "i8", "f4", "f8"]),
    st.tuples(st.integers(1, 9), st.sampled_from([1, 7, 2500])),
    st.tuples(st.integers(3, 9), st.sampled_from([600, 2048, 3000])),
)
def test_the_bytes_are_those_that_zarr_writes(dims, dtype, pixels, block):
    sizes = {"y": pixels[0], "x": pixels[1], "component": 2, "channel": 3}
    field = Field(dims, tuple(sizes[dim] for dim in dims), np.dtype(dtype))
    values = np.random.default_rng(0).integers(0, 100, field.shape).astype(dtype)
    with tempfile.TemporaryDirectory() as folder:
        store = StoreWriter(Path(folder))
        for group in ("ours", "theirs"):
            store.create_group(group, {"data": field}, block)
        store.array("theirs", "data")[...] = values
        for window in Grid(Window.covering(pixels), block):
            index = field.index(window)
            store.chunk_writer("ours", "data").write(index, values[index])
        np.testing.assert_array_equal(store.array("ours", "data"), values)
        assert contents(store.path / "ours") == contents(store.path / "theirs")
