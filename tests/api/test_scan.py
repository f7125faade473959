"""xrfmap.open_scan, against the arrays that the files were written from."""

import pickle
import tracemalloc

import dask.array as da
import h5py
import numpy as np
import pytest
import tifffile
import xarray

import xrfmap
from tests.reading import corrupt_chunk, counts, snaked, write
from xrfmap.api import scan_arrays
from xrfmap.api.input_keys import InputKeys
from xrfmap.engine.workflow import InputSettings

A, B = counts(6, 7, 16, seed=1) * 600, counts(6, 7, 16, seed=2) * 600
CUBE = A.astype(np.int64) + B
I0 = counts(6, 7, seed=3)
LIVE = np.random.default_rng(4).uniform(0.5, 1, (2, 6, 7))
MASK = np.indices((6, 7)).sum(axis=0) % 3 > 0


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr(scan_arrays, "_BYTES_A_READ", 6 * 2 * A[0, 0].nbytes)


@pytest.fixture
def path(tmp_path):
    contents = {"us_ic": I0, "x_um": 2.5 * np.arange(7)}
    for name, spectra, live in zip(("detA", "detB"), (A, B), LIVE, strict=True):
        contents[f"{name}/counts"] = {"data": spectra, "chunks": (2, 3, 16), "compression": "gzip"}
        contents |= {f"{name}@offset_eV": 20, f"{name}@eV_per_channel": 10}
        contents |= {f"{name}/live_time": live, f"{name}/live_time@units": "s"}
    return write(tmp_path / "scan.h5", contents)


def test_the_repr_is_what_info_prints(path, cli):
    assert f"{xrfmap.open_scan(path, detectors=[1])!r}\n" == cli("info", path, "--detectors", 1)[1]


def test_the_cube_is_lazy_labelled_and_summed_without_overflow(path):
    cube = xrfmap.open_scan(path).to_xarray()
    assert (cube.dims, cube.dtype.kind) == (("y", "x", "channel"), "i")
    assert cube.data.npartitions > 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cube)), CUBE)
    np.testing.assert_allclose(cube.energy, 0.02 + 0.01 * np.arange(16))
    np.testing.assert_array_equal(cube.x, 2.5 * np.arange(7))
    assert (cube.x.units, cube.energy.units) == ("um", "keV")


def test_two_views_of_one_file_are_not_confused_when_computed_together(path):
    first, second = (xrfmap.open_scan(path, detectors=[d]).to_xarray() for d in (0, 1))
    np.testing.assert_array_equal(first.astype(int) - second, A.astype(int) - B)


def test_region_mask_and_detectors_apply_to_everything(path):
    scan = xrfmap.open_scan(
        path, region={"y": (1, 5), "x": slice(2, None)}, mask=MASK, detectors=[1]
    )
    kept, inside = MASK[1:5, 2:], np.s_[1:5, 2:]
    np.testing.assert_array_equal(scan.to_xarray(), np.where(kept[..., None], B[inside], np.nan))
    np.testing.assert_array_equal(scan.scalers["i0"], np.where(kept, I0[inside], np.nan))
    row = scan.spectrum(y=0)
    np.testing.assert_array_equal(row, B[1, 2:][kept[0]].sum(axis=0))
    assert row.attrs["live_time"] == pytest.approx(LIVE[1, 1, 2:][kept[0]].sum())
    assert "Region:      y [1, 5], x [2, 7]\nMask:        an array" in repr(scan)


def test_a_stopped_snake_scan_has_nan_where_it_did_not_get(tmp_path):
    points = write(tmp_path / "points.h5", {"a": snaked(A)[:-3], "i0": snaked(I0)[:-3]})
    with pytest.warns(xrfmap.XrfmapWarning, match="39 of the 42"):
        scan = xrfmap.open_scan(points, shape=(6, 7), snake=True)
    expected = A.astype(float)
    expected[5, :3] = np.nan
    np.testing.assert_array_equal(scan.to_xarray(), expected)
    np.testing.assert_array_equal(np.isnan(scan.scalers["i0"]), np.isnan(expected[..., 0]))
    np.testing.assert_array_equal(scan.spectrum(), np.nansum(expected, axis=(0, 1)))
    assert scan.spectrum().attrs == {"pixels": 39}


def test_a_corrupt_chunk_fails_only_the_reads_that_need_it(path):
    corrupt_chunk(path, "detA/counts", (4, 3, 0))
    scan = xrfmap.open_scan(path)
    np.testing.assert_array_equal(scan.to_xarray()[:2], CUBE[:2])
    np.testing.assert_array_equal(scan.spectrum(y=slice(4)), CUBE[:4].sum(axis=(0, 1)))
    with pytest.raises(xrfmap.RunError, match="corrupt"):
        scan.spectrum()
    assert xrfmap.open_scan(path, skip_bad_chunks=True).spectrum().attrs["pixels"] == 36


@pytest.mark.parametrize(
    ("y", "x"),
    [(3, slice(4, 9)), (0, 0), (-1, np.int64(-7)), (slice(None, None, -2), slice(-3, None))],
)
def test_a_spectrum_follows_numpys_indexing(path, y, x):
    found = xrfmap.open_scan(path).spectrum(y=y, x=x)
    np.testing.assert_array_equal(found, CUBE[y, x].reshape(-1, 16).sum(axis=0))
    times = LIVE[:, y, x].reshape(2, -1).sum(axis=1)
    assert found.attrs == {
        "pixels": I0[y, x].size,
        "live_time": pytest.approx(times.mean()),
        "live_time_by_detector": pytest.approx(times),
        "live_time_units": "s",
    }
    assert found.energy[1] == pytest.approx(0.03)


def test_a_detector_that_was_off_does_not_lower_the_live_time(path):
    with h5py.File(path, "a") as file:
        file["detB/counts"][...] = file["detB/live_time"][...] = 0
    assert xrfmap.open_scan(path).spectrum().attrs["live_time"] == pytest.approx(LIVE[0].sum())


def test_a_spectrum_under_a_mask(path, tmp_path):
    scan = xrfmap.open_scan(path)
    tifffile.imwrite(tmp_path / "mask.tif", MASK.astype("u1") * 255)
    for mask in (MASK, tmp_path / "mask.tif", xarray.DataArray(MASK.T, dims=("x", "y"))):
        np.testing.assert_array_equal(scan.spectrum(mask=mask), CUBE[MASK].sum(axis=0))
    lazy = scan.scalers["i0"] > 50
    np.testing.assert_array_equal(scan.spectrum(y=2, mask=lazy), CUBE[2][I0[2] > 50].sum(axis=0))
    nothing = scan.spectrum(mask=np.zeros((6, 7)))
    assert (nothing.any(), nothing.attrs["pixels"], nothing.attrs["live_time"]) == (False, 0, 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"y": 6}, "y=6 is out of range"),
        ({"x": -8}, "has 7 along x"),
        ({"x": slice(3, 3)}, "empty"),
        ({"x": 2.5}, "index or a slice"),
        ({"y": slice(0.5, 2)}, "index or a slice"),
        ({"mask": MASK.T}, r"\(7, 6\), but the scan has \(6, 7\)"),
        ({"mask": "missing.tif"}, "mask: no such file"),
    ],
)
def test_a_wrong_choice_of_pixels_is_refused(path, keys, message):
    with pytest.raises(xrfmap.InputError, match=message):
        xrfmap.open_scan(path).spectrum(**keys)


def test_summing_holds_only_a_small_part_of_the_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(scan_arrays, "_BYTES_A_READ", 2**17)
    np.save(tmp_path / "scan.npy", np.ones((128, 128, 512), "u4"))
    scan = xrfmap.open_scan(tmp_path / "scan.npy")
    tracemalloc.start()
    try:
        total, peak = scan.spectrum(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (total == 128 * 128).all()
    assert peak < (tmp_path / "scan.npy").stat().st_size / 4


def test_scalers_are_a_read_only_mapping(path):
    scalers = xrfmap.open_scan(path).scalers
    assert {"i0", "live_time", "us_ic"} <= dict(scalers).keys()
    assert isinstance(scalers["i0"].data, da.Array)
    np.testing.assert_array_equal(scalers["I0"], I0)
    np.testing.assert_array_equal(scalers["live_time"].sel(detector="detB"), LIVE[1])
    assert "ring_current" not in scalers
    with pytest.raises(KeyError, match=r"did you mean .*us_ic.* has i0, live_time"):
        scalers["ds_ic"]
    with pytest.raises(TypeError):
        scalers["i0"] = I0


@pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, (2, 3, 16))])
def test_arrays_in_memory(wrap):
    cube = CUBE.astype(float)
    cube[2, 3, 5] = np.nan
    scan = xrfmap.open_scan(wrap(cube), region={"y": (1, 4)}, pixel_size="2 um")
    np.testing.assert_array_equal(scan.to_xarray(), cube[1:4])
    np.testing.assert_array_equal(scan.to_xarray().y, [2, 4, 6])
    np.testing.assert_array_equal(scan.spectrum(), CUBE[1:4].sum(axis=(0, 1)) - CUBE[2, 3])
    assert not scan.scalers
    assert "(y 6, x 7, channel 16) float64" in repr(scan)


def test_images_and_stacks(tmp_path):
    np.save(tmp_path / "image.npy", I0)
    np.save(tmp_path / "stack.npy", LIVE)
    image = xrfmap.open_scan(tmp_path / "image.npy")
    xarray.testing.assert_equal(image.to_xarray(), xarray.DataArray(I0, dims=("y", "x")))
    stack = xrfmap.open_scan(tmp_path / "stack.npy", axes="component,y,x", mask=MASK).to_xarray()
    np.testing.assert_array_equal(stack.sel(component="1"), np.where(MASK, LIVE[1], np.nan))
    with pytest.raises(xrfmap.InputError, match="holds no spectra"):
        image.spectrum()


def test_every_key_of_input_is_typed_and_described(path):
    assert InputKeys.__annotations__.keys() == InputSettings.model_fields.keys()
    assert all(f"{key} : " in xrfmap.open_scan.__doc__ for key in InputSettings.model_fields)
    with pytest.raises(xrfmap.InputError, match="did you mean 'shape'"):
        xrfmap.open_scan(path, shap=(6, 7))
