import csv
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.report.conftest import AWKWARD_NAMES
from xrfmap import XrfmapWarning
from xrfmap.report import result_reader
from xrfmap.report.exports import csv as csv_export


def columns(file):
    with file.open(encoding="utf-8", newline="") as opened:
        header, *rows = csv.reader(opened)
    assert len(set(header)) == len(header)
    return dict(zip(header, np.array(rows).T, strict=True))


def assert_column(text, stored_array):
    assert_array_equal(text.astype(stored_array.dtype), np.ravel(stored_array))


@pytest.fixture(scope="module")
def tables(everything, tmp_path_factory):
    return {f.stem: columns(f) for f in everything.export(tmp_path_factory.mktemp("csv"), "csv")}


def test_a_map_has_a_row_for_each_pixel_with_exact_values(everything, tables):
    table, fit = tables["elements"], everything.dataset("elements").load()
    y, x = np.indices((13, 18))
    assert list(table)[:4] == ["y", "x", "y_um", "x_um"]
    for name, values in {"y": y, "x": x, "y_um": 10 + 3.0 * y, "x_um": 2.0 * x}.items():
        assert_column(table[name], values)
    for name in fit.component.values:
        assert_column(table[name], fit["data"].sel(component=name))
        assert_column(table[f"{name}_sigma"], fit["sigma"].sel(component=name))
    assert_column(table["chi2"], fit["chi2"])
    assert_column(tables["cube"]["channel_3"], everything["cube"][..., 3])


def test_every_summary_has_a_table(everything, tables):
    assert set(tables) == {*everything, "elements_sum_spectrum", "elements_verdicts"}
    for name in ("spectrum", "total", "means", "histogram", "histograms", "brightest", "hottest"):
        assert_column(tables[name][name], everything[name])
    assert_column(
        tables["elements_sum_spectrum"]["energy_keV"], everything["elements/sum_spectrum"].energy
    )
    assert_column(
        tables["elements_sum_spectrum"]["fitted_spectrum"], everything["elements/fitted_spectrum"]
    )
    assert_column(tables["histograms"]["low"], everything["histograms/edges"][:, :-1])
    assert_column(tables["histograms"]["high"], everything["histograms/edges"][:, 1:])
    assert_column(tables["hottest"]["x_index"], everything["hottest/x_index"])
    assert tables["hottest"]["component"][::3].tolist() == list(
        everything["means"].component.values
    )


@pytest.mark.parametrize("piece_bytes", [1000, 10_000])
def test_small_pieces_give_the_same_file(everything, tables, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(result_reader, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(csv_export, "_CELLS_AT_ONCE", 200)
    for file in everything.export(tmp_path, "csv", steps=["elements", "histograms"]):
        np.testing.assert_equal(columns(file), tables[file.stem])


def test_one_file_holds_the_maps_side_by_side_and_says_what_it_lacks(everything, tmp_path):
    with pytest.warns(XrfmapWarning, match="lacks spectrum, elements_sum_spectrum"):
        everything.export(tmp_path / "maps.csv", steps=["spectrum", "counts", "elements"])
    table = columns(tmp_path / "maps.csv")
    assert_column(table["counts"], everything["counts"])
    assert_column(table["elements/Fe_K"], everything["elements"].sel(component="Fe_K"))


def test_no_name_becomes_a_formula_whatever_the_delimiter(awkward, tmp_path):
    files = awkward.export(tmp_path, "csv")
    for file in files:
        for delimiter in ",;\t":
            rows = csv.reader(file.read_text("utf-8").splitlines(), delimiter=delimiter)
            assert not [cell for row in rows for cell in row if re.match(r"\s*[-=+@]", cell)]
    table = columns(files[0])
    assert list(table)[2:4] == ["'" + AWKWARD_NAMES[0], AWKWARD_NAMES[1]]
    for text, values in zip(list(table.values())[2:], awkward["my windows"].values, strict=True):
        assert_column(text, values)
