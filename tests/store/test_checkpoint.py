import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from xrfmap.errors import RunError
from xrfmap.store.checkpoint import Checkpoint
from xrfmap.store.storage import Folder

ARRAYS = arrays(
    st.sampled_from(["?", "u1", "i8", "u8", "f4", "f8"]), array_shapes(min_dims=0, min_side=0)
)


def checkpoint_in(folder):
    return Checkpoint(Folder(Path(folder)), "run")


@given(st.dictionaries(st.text(), st.dictionaries(st.text(), ARRAYS.map(np.transpose))))
def test_a_marker_gives_its_partial_results_back(partials):
    with tempfile.TemporaryDirectory() as folder:
        (checkpoint := checkpoint_in(folder)).mark(0, 7, partials)
        found = checkpoint.partials(0, 7)
        assert checkpoint.done(0) == {7}
    assert found.keys() == partials.keys()
    for step, expected in partials.items():
        assert found[step].keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_array_equal(found[step][name], values, strict=True)


def test_a_marker_that_is_cut_anywhere_is_refused(tmp_path):
    checkpoint, marker = checkpoint_in(tmp_path), tmp_path / "_progress/0/0"
    checkpoint.mark(0, 0, {"sum": {"total": np.arange(3.0), "count": np.int64(3)}})
    whole = marker.read_bytes()
    for length in range(len(whole)):
        marker.write_bytes(whole[:length])
        with pytest.raises(RunError, match="is damaged"):
            checkpoint.partials(0, 0)
