import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.report.conftest import AWKWARD_NAMES
from xrfmap.report import result_reader

nxdata = pytest.importorskip("silx.io.nxdata")


def plots(file):
    groups = {n: g for n, g in file["entry"].items() if g.attrs["NX_class"] == "NXdata"}
    parsed = {name: nxdata.NXdata(group) for name, group in groups.items()}
    assert {name: plot.issues for name, plot in parsed.items() if not plot.is_valid} == {}
    return parsed


@pytest.fixture(scope="module", params=[1, result_reader.PIECE_BYTES])
def file(everything, tmp_path_factory, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result_reader, "PIECE_BYTES", request.param)
        (path,) = everything.export(tmp_path_factory.mktemp("nexus") / "maps.nxs")
    with h5py.File(path) as opened:
        yield opened


def test_silx_opens_on_the_element_maps_with_errors_and_axes(everything, file):
    plot, fit = nxdata.get_default(file), everything.dataset("elements")
    assert (plot.signal_ndim, plot.interpretation) == (2, "image")
    assert [plot.signal_name, *plot.auxiliary_signals_names] == fit.component.values.tolist()
    assert_array_equal(np.array([plot.signal, *plot.auxiliary_signals]), fit["data"], strict=True)
    assert_array_equal(plot.errors, fit["sigma"][0])
    assert_array_equal([plot.group[f"{n}_errors"] for n in fit.component.values], fit["sigma"])
    for axis, dim in zip(plot.axes, "yx", strict=True):
        assert_array_equal(axis, fit[dim])
        assert axis.attrs["units"] == "um"


def test_every_step_is_valid_nxdata_with_its_values(everything, file):
    found = plots(file)
    assert set(found) == {
        *everything,
        "cube_pixels",
        "elements_chi2",
        "elements_flags",
        "elements_sum_spectrum",
    }
    for name in set(everything) - {"elements"}:
        assert_array_equal(found[name].signal[()], everything[name])
    assert_array_equal(found["elements_chi2"].signal, everything["elements/chi2"])
    assert_array_equal(file["entry/hottest/y_index"], everything["hottest/y_index"])
    assert_array_equal(found["means"].errors, everything["means/sigma"])
    edges = everything["histogram/edges"].values
    assert_allclose(found["histogram"].axes[0], (edges[1:] + edges[:-1]) / 2)


def test_the_fit_is_three_curves_over_energy(everything, file):
    plot = plots(file)["elements_sum_spectrum"]
    assert plot.signal_is_1d
    assert set(plot.auxiliary_signals_names) == {"fitted_spectrum", "fitted_background"}
    assert_array_equal(plot.axes[0], everything["elements/sum_spectrum"].energy)


def test_provenance_travels_along(everything, file):
    assert json.loads(file["entry/xrfmap/configuration/data"][()]) == everything.attrs
    assert json.loads(file["entry/xrfmap/findings/data"][()])["elements"]["method"] == "weighted"


def test_any_name_gives_a_dataset_of_its_own(awkward, tmp_path):
    with h5py.File(*awkward.export(tmp_path / "out", "nexus")) as file:
        assert len(plots(file)) == len(awkward)
        plot = nxdata.get_default(file)
        names = [plot.signal_name, *plot.auxiliary_signals_names]
        assert names == [name.replace("\n", " ") for name in AWKWARD_NAMES]
        assert_array_equal([plot.signal, *plot.auxiliary_signals], awkward["my windows"])
        assert not any(name.endswith("_errors") for name in plot.group)
        assert all(name.isidentifier() for name in plot.group)
