"""Values that are stored scaled, shifted or with a mark for "missing", by CF or by NeXus."""

import h5py
import numpy as np
import pytest
import xarray
import zarr

import xrfmap
from tests.reading import counts, opened, summed, write
from xrfmap.errors import InputError

STORED = counts(4, 5, 16, dtype="int16")
NXDATA = {"e/d/counts": STORED, "e/d@NX_class": "NXdata", "e/d@signal": "counts"}


def test_a_job_leaves_out_the_marked_pixel(tmp_path):
    stored = STORED.copy()
    stored[1, 2] = -999
    terms = {"d@scale_factor": [0.5], "d@add_offset": 3, "d@_FillValue": np.int16(-999)}
    path = write(tmp_path / "a.h5", {"d": stored, **terms})
    result = xrfmap.run(
        path,
        {"t": {"op": "reduce", "over": "channel", "stat": "sum"}},
        tmp_path / "o",
        progress=False,
    )
    expected = (STORED * 0.5 + 3).sum(axis=2)
    expected[1, 2] = np.nan
    np.testing.assert_array_equal(np.squeeze(result["t"]), expected)
    assert result.attrs["pixels_left_out"]["unmeasured"] == 1


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -1000},
        {"dtype": "uint8", "missing_value": 255},
        {"dtype": "float32", "_FillValue": 1e20},
        {"dtype": "int8", "_Unsigned": "true", "_FillValue": -1},
    ],
)
@pytest.mark.filterwarnings("ignore:saving variable")
def test_what_xarray_packs_comes_back(tmp_path, zarr_format, encoding):
    cube, i0 = STORED * 2.0, counts(4, 5, dtype="float64") * 2
    cube[1, 2] = i0[3, 0] = np.nan
    scan = xarray.Dataset({"d": (("y", "x", "channel"), cube), "i0": (("y", "x"), i0)})
    keys = {"encoding": {"d": encoding, "i0": encoding}, "zarr_format": zarr_format}
    scan.to_zarr(tmp_path / "a.zarr", consolidated=False, **keys)
    source = opened(tmp_path / "a.zarr")
    np.testing.assert_array_equal(summed(source), cube)
    np.testing.assert_array_equal(summed(source.scaler("i0")), i0)
    np.testing.assert_array_equal(summed(opened(tmp_path / "a.zarr", dataset="i0")), i0)


def test_scalers_positions_and_energies_are_unpacked(tmp_path):
    i0 = counts(4, 5, dtype="int16")
    i0[0, 0], i0[0, 1] = -1, -2
    contents = {
        "i0": i0,
        "i0@scale_factor": np.bytes_("1e3"),
        "i0@missing_value": [-1, -2],
        "e/d@axes": ["y", "x", "energy"],
        "e/d/y": np.arange(4),
        "e/d/x": np.arange(5),
        "e/d/x_scaling_factor": 0.5,
        "e/d/x_offset": 2,
        "e/d/energy": np.arange(16),
        "e/d/energy@units": "keV",
        "e/d/energy@scale_factor": 0.02,
    }
    source = opened(write(tmp_path / "a.h5", NXDATA | contents))
    np.testing.assert_array_equal(summed(source.scaler("/i0")), np.where(i0 < 0, np.nan, i0 * 1e3))
    np.testing.assert_allclose(source.field.coords["x"].values, [1, 1.5, 2, 2.5, 3])
    assert source.field.calibration.gain == pytest.approx(0.02)


@pytest.mark.parametrize("prefix", ["e/d/counts_", "e/d/", "e/d/counts@"])
def test_nexus_adds_before_it_multiplies(tmp_path, prefix):
    terms = {f"{prefix}scaling_factor": 2.5, f"{prefix}offset": 4}
    source = opened(write(tmp_path / "a.h5", NXDATA | terms))
    np.testing.assert_array_equal(summed(source), (STORED + 4) * 2.5)


@pytest.mark.parametrize(
    "contents",
    [
        {"e/d/counts@offset": [0.0, 0.0, 5.0]},
        {"e/d/counts@offset": -0.02, "e/d/counts@gain": 0.01},
        {"e/d/offset": 3.0, "e/d/offset@units": "mm"},
        {"e/d/offset": np.arange(4.0)},
        {"e/d/offset": -0.02, "e/d/gain": 0.01},
        {"e/d/counts_offset": -0.02, "e/d/counts_slope": 0.01},
        {"e/offset": 3.0},
        {"e/d/counts@scale_factor": 1.0, "e/d/counts@add_offset": 0.0},
        {"e/d/counts@_FillValue": np.nan},
    ],
)
def test_other_offsets_and_neutral_terms_change_nothing(tmp_path, contents):
    source = opened(write(tmp_path / "a.h5", NXDATA | contents))
    np.testing.assert_array_equal(summed(source), STORED)
    assert (source.field.dtype, source.route) == (np.int16, "streamed")
    assert "packing" not in source.identity


def test_zero_is_missing_only_in_an_image_that_says_so(tmp_path):
    cube = np.where(STORED < 30, 0, STORED)
    image = cube[..., 0]
    marked = write(tmp_path / "a.h5", {"c": cube, "c@_FillValue": 0, "i": image, "i@_FillValue": 0})
    np.testing.assert_array_equal(summed(opened(marked, dataset="c")), cube)
    np.testing.assert_array_equal(np.isnan(summed(opened(marked, dataset="i"))), image == 0)
    keys = {"chunks": (1, 1), "zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}}
    zarr.create_array(tmp_path / "a.zarr", data=image, fill_value=0, **keys)
    np.testing.assert_array_equal(summed(opened(tmp_path / "a.zarr")), image)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"e/d/counts@scale_factor": "half"}, "scale_factor is not one finite number"),
        ({"e/d/counts@add_offset": np.nan}, "add_offset is not one finite number"),
        ({"e/d/counts_scaling_factor": np.arange(16.0)}, "scaling_factor is not one finite"),
        ({"e/d/counts_scaling_factor": 2, "e/d/counts@scale_factor": 3}, "disagree"),
    ],
)
def test_terms_that_cannot_be_used_are_refused(tmp_path, contents, cause):
    with pytest.raises(InputError, match=cause):
        opened(write(tmp_path / "a.h5", NXDATA | contents))


def test_each_row_file_has_its_own_terms(tmp_path):
    for y, row in enumerate(STORED):
        with h5py.File(tmp_path / f"r{y}.h5", "w") as file:
            file["d"] = row
            file["d"].attrs["scale_factor"] = y + 2.0
    expected = STORED * np.arange(2.0, 6)[:, None, None]
    np.testing.assert_array_equal(summed(opened(tmp_path / "r{row}.h5")), expected)
