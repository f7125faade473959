""".npy, TIFF, zarr and Lispix, and telling them apart."""

import json
import re

import h5py
import numpy as np
import pytest
import tifffile
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from tests.reading import by_detector, counts, opened, summed, write
from xrfmap import ops
from xrfmap.errors import InputError, RunError
from xrfmap.fields import CUBE, IMAGE, STACK, Calibration
from xrfmap.sources.opening import looks_like_input

SPECTRA, PLANES = counts(4, 5, 16), counts(3, 37, 41)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", ">f8", "g"])
def test_npy(tmp_path, dtype, order):
    np.save(tmp_path / "f.npy", np.array(SPECTRA, dtype, order=order))
    source = opened(tmp_path / "f.npy")
    assert source.field.dtype.isnative
    assert source.field.dtype.itemsize <= 8
    assert_array_equal(summed(source), SPECTRA.astype(dtype))


@pytest.mark.parametrize("order", "CF")
def test_windows_of_a_npy_larger_than_the_staging_buffer(tmp_path, order):
    values = np.array(counts(300, 30, 200, dtype="u4"), order=order)
    np.save(tmp_path / "f.npy", values)
    for axes, expected in (("y,x,channel", values), ("channel,y,x", values.transpose(1, 2, 0))):
        for block in ((290, 29), (170, 9 if axes[0] == "y" else 190)):
            assert_array_equal(
                by_detector(opened(tmp_path / "f.npy", axes=axes), block)[0], expected
            )


@pytest.mark.parametrize("dtype", [object, complex, "S3", "u2,f4"])
def test_only_real_numbers_are_read(tmp_path, dtype):
    np.save(tmp_path / "f.npy", np.zeros((2, 3, 4), dtype))
    with pytest.raises(InputError, match="not real numbers"):
        opened(tmp_path / "f.npy")
    if dtype is not object:
        write(tmp_path / "f.h5", {"data": np.zeros((2, 3, 4), dtype)})
        with pytest.raises(InputError, match="not real numbers"):
            opened(tmp_path / "f.h5", dataset="data")
        with pytest.raises(InputError, match="no dataset of numbers"):
            opened(tmp_path / "f.h5")


def test_what_is_not_there_or_no_map(tmp_path):
    path = write(tmp_path / "scan.h5", {"entry/counts": SPECTRA})
    (tmp_path / "notes.h5").write_text("not a map")
    (tmp_path / "void.h5").touch()
    for location, message in {
        tmp_path / "scna.h5": "no such file.*did you mean 'scan.h5'",
        tmp_path / "no" / "scan.h5": "no such file",
        tmp_path / "row{row}.h5": "nothing matches",
        tmp_path / "row*.h5": "write {row}",
        f"{path}::/entry/count": "unknown dataset '/entry/count'; did you mean '/entry/counts'",
        tmp_path / "notes.h5": "not an HDF5 file",
        tmp_path / "void.h5": "empty file",
        tmp_path: "is a folder",
        "": "names no file",
    }.items():
        with pytest.raises(InputError, match=message):
            opened(location)
    assert [file.name for file in tmp_path.iterdir() if looks_like_input(file)] == ["scan.h5"]


@pytest.mark.parametrize("name", ["a b.h5", "µ::x.h5", "scan[1]*.h5", "#?%.npy"])
def test_odd_names(tmp_path, name):
    with h5py.File(tmp_path / name, "w", userblock_size=2048) as file:
        file["a b/µ"] = SPECTRA
    for location in (tmp_path / name, f"{tmp_path / name}::/a b/µ"):
        assert_array_equal(summed(opened(location)), SPECTRA)


@pytest.mark.parametrize("kind", ["npy", "tif", "pages.tif", "h5"])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9])
def test_truncated_files_are_refused_by_name(tmp_path, kind, kept):
    path = tmp_path / f"cut.{kind}"
    {
        "npy": lambda: np.save(path, PLANES),
        "h5": lambda: write(path, {"data": PLANES}),
        "tif": lambda: tifffile.imwrite(path, PLANES, photometric="minisblack"),
        "pages.tif": lambda: tifffile.imwrite(
            path, PLANES, photometric="minisblack", compression="zlib", metadata=None
        ),
    }[kind]()
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"cut.{kind} .*truncated"):
        opened(path)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"bigtiff": True, "byteorder": ">"},
        {"tile": (16, 32)},
        {"tile": (16, 16), "compression": "zlib", "predictor": True, "byteorder": ">"},
        {"rowsperstrip": 5, "compression": "zlib", "bigtiff": True},
        {"rowsperstrip": 7, "compression": "lzw", "metadata": None},
        {"imagej": True, "truncate": True},
        {"ome": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("values", [PLANES[0], PLANES], ids=["image", "stack"])
def test_tiff(tmp_path, values, keys):
    if keys.get("compression") == "lzw":
        pytest.importorskip("imagecodecs")
    tifffile.imwrite(tmp_path / "f.tif", values, photometric="minisblack", **keys)
    source = opened(tmp_path / "f.tif")
    assert source.field.dims == (IMAGE if values.ndim == 2 else STACK)
    assert_array_equal(by_detector(source, (11, 13))[0], values)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_tiff_colours_are_components(tmp_path, planar, compression):
    stored = PLANES.transpose(1, 2, 0) if planar == "contig" else PLANES
    keys = {"planarconfig": planar, "compression": compression, "rowsperstrip": 8}
    tifffile.imwrite(tmp_path / "f.tif", stored, photometric="rgb", **keys)
    source = opened(tmp_path / "f.tif")
    assert source.field.coords["component"].values.tolist() == ["red", "green", "blue"]
    assert_array_equal(by_detector(source, (11, 13))[0], PLANES)


def test_tiff_labels_pixel_size_and_spectra(tmp_path):
    metadata = {"Labels": ["Fe", "Cu", "Zn"], "unit": "um", "axes": "CYX"}
    tifffile.imwrite(tmp_path / "f.tif", PLANES, imagej=True, metadata=metadata, resolution=(4, 2))
    coords = opened(tmp_path / "f.tif").field.coords
    assert coords["component"].values.tolist() == ["Fe", "Cu", "Zn"]
    assert (coords["x"].values[1], coords["y"].values[1], coords["x"].units) == (0.25, 0.5, "um")
    cube = opened(tmp_path / "f.tif", axes="channel,y,x")
    assert_array_equal(by_detector(cube, (20, 20))[0], PLANES.transpose(1, 2, 0))
    assert cube.field.coords["x"].values[1] == 0.25


def test_tiff_pages_written_one_by_one(tmp_path):
    for plane in PLANES:
        tifffile.imwrite(tmp_path / "f.tif", plane, append=True)
    assert_array_equal(by_detector(opened(tmp_path / "f.tif"), (20, 20))[0], PLANES)
    tifffile.imwrite(tmp_path / "f.tif", PLANES[0, :5], append=True)
    with pytest.raises(InputError, match=r"(?s)several images.*/3 +\(5, 41\)"):
        opened(tmp_path / "f.tif")
    assert_array_equal(summed(opened(f"{tmp_path}/f.tif::/3")), PLANES[0, :5])


def test_a_bilevel_tiff_is_a_mask(tmp_path):
    tifffile.imwrite(tmp_path / "f.tif", PLANES[0] > 50)
    assert_array_equal(by_detector(opened(tmp_path / "f.tif"), (20, 20))[0], PLANES[0] > 50)


def test_a_corrupt_tiff_tile(tmp_path):
    path = tmp_path / "f.tif"
    tifffile.imwrite(path, PLANES[0], tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[4] + 20)
        file.write(b"spoilt")
    with pytest.raises(RunError, match="y 16:32, x 16:32"):
        by_detector(opened(path), (37, 41))
    assert np.isnan(by_detector(opened(path, skip_bad_chunks=True), (37, 41))).sum() == 256


@pytest.mark.parametrize(
    "keys", [{"zarr_format": 2, "order": "F"}, {}, {"shards": (4, 4, 16)}], ids=str
)
def test_zarr_array(tmp_path, keys):
    array = zarr.create_array(
        tmp_path / "a#.zarr", shape=SPECTRA.shape, dtype=">u2", chunks=(2, 2, 8), **keys
    )
    array[...] = SPECTRA
    source = opened(tmp_path / "a#.zarr")
    assert (source.field.dims, source.chunks) == (CUBE, (2, 2))
    assert_array_equal(summed(source), SPECTRA)
    array[0, 0] = 0
    assert opened(tmp_path / "a#.zarr").identity != source.identity


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_from_xarray(tmp_path, version):
    variables = {
        "counts": (("energy", "y", "x"), SPECTRA.transpose(2, 0, 1)),
        "I0": (IMAGE, SPECTRA[..., 0]),
    }
    coords = {"x": ("x", np.arange(5) / 2, {"units": "mm"}), "energy": 0.5 + 0.01 * np.arange(16)}
    xarray.Dataset(variables, coords).to_zarr(tmp_path / "d.zarr", zarr_format=version)
    source = opened(tmp_path / "d.zarr")
    assert_array_equal(summed(source), SPECTRA)
    assert source.field.calibration == Calibration(0.5, 0.01)
    assert source.field.coords["x"].units == "mm"
    assert_array_equal(summed(source.scaler("i0")), SPECTRA[..., 0])
    assert_array_equal(summed(source.scaler("position_x")), np.tile(np.arange(5) / 2, (4, 1)))


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr(tmp_path, version):
    axes = [{"name": name} for name in "tcz"] + [
        {"name": name, "unit": "micrometer"} for name in "yx"
    ]
    transforms = [
        {"type": "scale", "scale": [1, 1, 1, 2, 3]},
        {"type": "translation", "translation": [0, 0, 0, 0, 7]},
    ]
    ome = {
        "multiscales": [
            {
                "axes": axes,
                "datasets": [{"path": "0", "coordinateTransformations": transforms}, {"path": "1"}],
            }
        ],
        "omero": {"channels": [{"label": label} for label in ("Fe", "Cu", "Zn")]},
    }
    group = zarr.create_group(
        tmp_path / "o.zarr", zarr_format=version, attributes={"ome": ome} if version == 3 else ome
    )
    group.create_array("0", data=PLANES[None, :, None])
    group.create_array("1", data=PLANES[None, :, None, ::2, ::2])
    source = opened(tmp_path / "o.zarr")
    assert_array_equal(by_detector(source, (20, 30))[0], PLANES)
    assert source.field.coords["component"].values.tolist() == ["Fe", "Cu", "Zn"]
    assert_allclose(source.field.coords["x"].values, 7 + 3 * np.arange(41))


def test_a_corrupt_zarr_chunk(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=SPECTRA, chunks=(2, 2, 16))
    (tmp_path / "a.zarr/c/1/1/0").write_bytes(b"spoilt")
    with pytest.raises(RunError, match="y 2:4, x 2:4"):
        by_detector(opened(tmp_path / "a.zarr"), (4, 5))


def test_a_pickle_codec_is_refused(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=SPECTRA, zarr_format=2)
    metadata = tmp_path / "a.zarr/.zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"filters": [{"id": "pickle"}]})
    )
    with pytest.raises(InputError, match=r"'pickle'|is pickled"):
        opened(tmp_path / "a.zarr")
    pickled = {"filters": None, "compressor": {"id": "pickle"}}
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | pickled))
    with pytest.raises(InputError, match=r"'pickle'|is pickled"):
        opened(tmp_path / "a.zarr")


def test_a_result_is_an_input(tmp_path, run_cpu):
    path = write(tmp_path / "f.h5", {"data": SPECTRA, "x_mm": np.arange(5) / 3})
    steps = {"total": ops.Reduce("sum", over="channel"), "lines": ops.Roi(channels={"Fe": [2, 5]})}
    store = tmp_path / "out.zarr"
    run_cpu(path, steps, store)
    with pytest.raises(InputError, match=r"(?s)/lines +\(1, 4, 5\).*/total +\(4, 5\)"):
        opened(store)
    names = (f"{store}::/lines", f"{store}::/lines/data", store / "lines")
    for source in map(opened, names):
        assert_array_equal(summed(source), [SPECTRA[..., 2:5].sum(axis=2)])
        assert source.field.coords["component"].values.tolist() == ["Fe"]
        assert_array_equal(source.field.coords["x"].values, np.arange(5) / 3)
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["xrfmap"]["complete"] = False
    (store / "zarr.json").write_text(json.dumps(root))
    for name in names:
        with pytest.raises(InputError, match="unfinished"):
            opened(name)


RPL = """key\tvalue
width\t5
height\t4
depth\t16
offset\t6
data-length\t2
data-type\tunsigned
byte-order\tbig-endian
record-by\tvector
ev-per-chan\t10
width-scale\t0.5
width-units\tµm
"""


def lispix(folder, header, values=SPECTRA):
    (folder / "map.raw").write_bytes(b"header" + values.astype(">u2").tobytes())
    (folder / "map.rpl").write_bytes(header if isinstance(header, bytes) else header.encode())
    return folder / "map.rpl"


@pytest.mark.parametrize(
    "header",
    [
        RPL,
        RPL.encode("latin-1"),
        RPL.replace("\n", "\r\n").encode("utf-8-sig"),
        RPL.partition("\n")[2].replace("\n", "\r").encode("utf-16"),
        RPL.upper().replace("µm".upper(), "µm"),
        RPL.replace("\t", "   ").replace("\n", "  \n\n  "),
        "; exported\n" + RPL.replace("\n", " ; note\n").replace("0.5", "0,5") + "title\tdepth 3\n",
        RPL.replace("data-", "Data_").replace("big-endian", "Big Endian"),
        "(:IMAGE\n" + re.sub(r"(.*)\t(.*)", r"  (MLX::\1 :\2)", RPL.partition("\n")[2]) + ")",
        re.sub(r"(.*)\t(.*)", r"(MLX::\1 : \2)", RPL),
        RPL.replace("ev-per-chan\t10", "depthscaleincrement\t0.01\ndepthscaleunits\tkeV"),
    ],
    ids=range(11),
)
def test_lispix_however_it_was_saved(tmp_path, header):
    for path in (lispix(tmp_path, header), tmp_path / "map.raw"):
        source = opened(path)
        assert_array_equal(summed(source), SPECTRA)
        assert source.field.calibration == Calibration(0, 0.01)
        assert (source.field.coords["x"].values[1], source.field.coords["x"].units) == (0.5, "µm")
    assert [file.name for file in tmp_path.iterdir() if looks_like_input(file)] == ["map.raw"]


def test_lispix_of_single_bytes_with_a_scanners_calibration(tmp_path):
    header = RPL.replace("length\t2", "length\t1").replace("big-endian", "dont-care")
    header += "depthscaleorigin\t-956\ndepthscaleincrement\t10.5\ndepthscaleunits\teV\n"
    path = lispix(tmp_path, header + "beam-energy\t50\n")
    path.with_suffix(".raw").write_bytes(b"header" + SPECTRA.astype("u1").tobytes())
    source = opened(path)
    assert_array_equal(summed(source), SPECTRA)
    assert source.field.calibration.energy([0, 100]) == pytest.approx([-0.956, 0.094])
    assert source.field.incident_energy == 50


def test_a_pair_of_symbolic_links_is_a_lispix_pair(tmp_path):
    lispix(tmp_path, RPL)
    for suffix, stored in (("raw", "1a2b"), ("rpl", "3c4d")):
        link = tmp_path / f"map.{suffix}"
        link.symlink_to(link.rename(tmp_path / stored))
    assert_array_equal(summed(opened(tmp_path / "map.raw")), SPECTRA)


def test_lispix_by_image_with_names_in_capitals(tmp_path):
    lispix(tmp_path, RPL.replace("vector", "image"), SPECTRA.transpose(2, 0, 1)).rename(
        tmp_path / "MAP.RPL"
    )
    assert_array_equal(summed(opened(tmp_path / "map.raw")), SPECTRA)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width\t5", "width\t6", "truncated"),
        ("length\t2", "length\t1", "has 646 bytes, but map.rpl describes 326"),
        ("length\t2", "length\t16", "counts bytes"),
        ("big-endian", "dont-care", "byte-order"),
        ("vector", "dont-care", "record-by"),
        ("height\t4\n", "", "does not give height"),
        ("height\t4", "height\t4\nheight\t2", "twice"),
        ("height\t4", "height\tfour", "whole number"),
    ],
)
def test_a_lispix_header_that_leaves_doubt(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        opened(lispix(tmp_path, RPL.replace(old, new)))
