"""Whatever names a map's axes, it is not read crosswise."""

import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal

from tests.reading import counts, opened, summed, write
from xrfmap.errors import InputError
from xrfmap.sources.arrays import open_array

CUBE = counts(4, 5, 6)


def in_hdf5(folder, values, labels):
    return opened(write(folder / "a.h5", {"d": values, "d@DIMENSION_LABELS": labels}))


def in_nexus(folder, values, labels):
    group = {"e/g/d": values, "e/g@NX_class": "NXdata", "e/g@signal": "d", "e/g@axes": labels}
    return opened(write(folder / "a.nxs", group))


def in_zarr(folder, values, labels):
    xarray.Dataset({"d": (labels, values)}).to_zarr(folder / "a.zarr", consolidated=False)
    return opened(folder / "a.zarr")


def in_memory(folder, values, labels):
    return open_array(xarray.DataArray(values, dims=labels))


@pytest.mark.parametrize("holder", [in_hdf5, in_nexus, in_zarr, in_memory])
@pytest.mark.parametrize(
    ("order", "labels"),
    [
        ((2, 1, 0), ["energy", "x", "y"]),
        ((2, 0, 1), ["Energy (keV)", "slow", "fast"]),
        ((2, 0, 1), ["dim_0", "sample_y", "sample_x"]),
        ((0, 2, 1), ["y", "frame", "x"]),
        ((0, 1, 2), ["a", "b", "c"]),
    ],
)
def test_some_names_settle_the_rest(tmp_path, holder, order, labels):
    source = holder(tmp_path, CUBE.transpose(order), labels)
    assert source.field.dims == ("y", "x", "channel")
    assert_array_equal(summed(source), CUBE)


@pytest.mark.parametrize("holder", [in_hdf5, in_nexus, in_zarr, in_memory])
def test_a_fourth_axis_is_summed_only_if_it_is_named_as_detectors(tmp_path, holder):
    both = np.stack([CUBE, 2 * CUBE])
    assert_array_equal(summed(holder(tmp_path, both, ["detector", "y", "x", "energy"])), 3 * CUBE)
    (other := tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="dimensions"):
        holder(other, both, ["angle", "y", "x", "energy"])


def test_channels_that_could_come_first_are_warned_of(tmp_path):
    np.save(path := tmp_path / "a.npy", counts(2048, 2, 64))
    (warning,) = opened(path).warnings
    assert "--axes channel,y,x" in warning
    settled = opened(path, axes="channel,y,x")
    assert (settled.field.shape, settled.warnings) == ((2, 64, 2048), ())


def test_a_list_with_an_outer_axis_of_one(tmp_path):
    path = write(tmp_path / "a.h5", {"d": CUBE.reshape(1, 20, 6)})
    assert_array_equal(summed(opened(path, shape=(4, 5))), CUBE)


def test_a_photograph_is_not_taken_for_the_map(tmp_path):
    path = write(tmp_path / "a.h5", {"mca": counts(20, 256), "view": counts(30, 40, 3)})
    with pytest.raises(InputError, match=r"(?s)several.*/mca.*/view"):
        opened(path)
    assert opened(path, shape=(4, 5)).field.shape == (4, 5, 256)
