import json

import numpy as np
import pytest
import tifffile
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.report.conftest import AWKWARD_NAMES
from xrfmap import InputError, XrfmapWarning, ops
from xrfmap.report import result_reader
from xrfmap.report.exports import tiff


@pytest.mark.parametrize("piece_bytes", [1, result_reader.PIECE_BYTES])
def test_every_plane_is_a_float32_file_named_after_it(
    everything, tmp_path, monkeypatch, piece_bytes
):
    monkeypatch.setattr(result_reader, "PIECE_BYTES", piece_bytes)
    written = everything.export(tmp_path / "out", "tiff", steps=["counts", "elements", "total"])
    fit = everything.dataset("elements").load()
    expected = {"counts/counts.tif": everything["counts"], "elements/chi2.tif": fit["chi2"]}
    expected["elements/flags.tif"] = fit["flags"]
    for name in fit.component.values:
        expected[f"elements/{name}.tif"] = fit["data"].sel(component=name)
        expected[f"elements/{name}_sigma.tif"] = fit["sigma"].sel(component=name)
    files = {tmp_path / "out" / name: values for name, values in expected.items()}
    assert set(written) == set(files) == {p for p in tmp_path.rglob("*") if p.is_file()}
    for file, values in files.items():
        assert_array_equal(tifffile.imread(file), values.values.astype(np.float32), strict=True)


def test_another_library_reads_the_values_and_the_pixel_size(everything, tmp_path):
    (file,) = everything.export(tmp_path / "counts.tif", steps="counts")
    assert file == tmp_path / "counts.tif"
    with Image.open(file) as image:
        assert_array_equal(image, everything["counts"])
        assert_allclose(25_400 / np.array(image.info["dpi"], float), [2, 3])


def test_one_image_is_one_file_whatever_stands_beside_it(make_result, tmp_path):
    counts = np.arange(0, 8, 2).reshape(2, 2, 1) * np.array([0, 1, 0])
    result = make_result(counts, {"iron": ops.Roi(channels={"Fe": (0, 3)}, net=True)})
    assert "sigma" in result.dataset("iron")
    assert result.export(tmp_path / "iron.tif") == [tmp_path / "iron.tif"]
    assert_array_equal(tifffile.imread(tmp_path / "iron.tif"), [[0, 2], [4, 6]])


def test_steps_of_no_known_unit_give_the_shape_of_a_pixel(make_result, tmp_path):
    image = xarray.DataArray(np.ones((2, 2)), {"y": [0.0, 0.5], "x": [0.0, 0.125]})
    (file,) = make_result(image, {"map": ops.Median(1)}).export(tmp_path / "map.tif")
    with tifffile.TiffFile(file) as opened:
        across, down = opened.pages[0].resolution
        assert (across / down, opened.pages[0].resolutionunit) == (4, tifffile.RESUNIT.NONE)


@pytest.mark.parametrize("piece_bytes", [1, result_reader.PIECE_BYTES])
def test_a_cube_has_a_page_for_each_channel(everything, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(result_reader, "PIECE_BYTES", piece_bytes)
    everything.export(tmp_path, "tiff", steps="cube")
    with tifffile.TiffFile(tmp_path / "cube/cube.tif") as file:
        pages = np.stack([page.asarray() for page in file.pages], axis=-1)
    assert_array_equal(pages, everything["cube"])


def test_bigtiff_only_when_needed(everything, tmp_path, monkeypatch):
    for limit, big in ((13 * 18 * 4, False), (13 * 18 * 4 - 1, True)):
        monkeypatch.setattr(tiff, "LARGEST_CLASSIC_BYTES", limit)
        with tifffile.TiffFile(*everything.export(tmp_path / f"{big}.tif", steps="counts")) as file:
            assert file.is_bigtiff == big
            assert_array_equal(file.asarray(), everything["counts"])


def test_any_name_gives_a_file_of_its_own_inside_the_folder(awkward, tmp_path):
    written = awkward.export(tmp_path / "out", "tiff")
    assert {file.parent for file in written} == {tmp_path / "out/my windows"}
    assert len({file.name.casefold() for file in written}) == len(AWKWARD_NAMES)
    planes = awkward["my windows"].values
    for file, name, values in zip(written, AWKWARD_NAMES, planes, strict=True):
        with tifffile.TiffFile(file) as opened:
            assert json.loads(opened.pages[0].description)["component"] == name
            assert opened.pages[0].resolutionunit == tifffile.RESUNIT.NONE
            assert_array_equal(opened.asarray(), values)


def test_integers_that_float32_rounds_are_warned_of(make_result, tmp_path):
    result = make_result(np.array([[1, 2**24 + 1]], np.uint32), {"map": ops.Median(1)})
    with pytest.warns(XrfmapWarning, match="map/data has values that float32 cannot hold"):
        result.export(tmp_path, "tiff")


def test_summaries_alone_are_refused(everything, tmp_path):
    with pytest.raises(InputError, match="TIFF holds only maps"):
        everything.export(tmp_path, "tiff", steps="spectrum")


def test_an_exported_image_that_became_the_input_is_not_replaced(everything, make_result, tmp_path):
    (file,) = everything.export(tmp_path, "tiff", steps="counts")
    again = make_result(file, {"counts": ops.Median(1)})
    assert_array_equal(again["counts"], everything["counts"])
    with pytest.raises(InputError, match="would overwrite"):
        again.export(tmp_path, "tiff", overwrite=True)
