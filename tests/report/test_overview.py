import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

from xrfmap import ops
from xrfmap.report import overview as module
from xrfmap.report import result_reader
from xrfmap.report.composite import most_structured, scaled
from xrfmap.report.overview import overview
from xrfmap.report.result_reader import StoredResult


def view_of(result, step, pixels=10**6):
    return overview(StoredResult.open(result.path).steps[step], "data", pixels)


@pytest.fixture
def stack_view(make_result):
    def view(planes):
        coords = {"component": list(planes)}
        stack = xarray.DataArray(np.array(list(planes.values())), coords, ("component", "y", "x"))
        return view_of(make_result(stack, {"map": ops.Median(1)}), "map")

    return view


@pytest.mark.parametrize("pixels", [10**6, 70, 30, 9])
def test_pieces_give_the_whole_array_means_and_statistics(everything, monkeypatch, pixels):
    monkeypatch.setattr(result_reader, "PIECE_BYTES", 1)
    view, whole = (
        view_of(everything, "elements", pixels),
        everything["elements"].load().astype(float),
    )
    assert view.planes[0].size <= 1.5 * pixels
    assert_allclose(
        view.planes, whole.coarsen(y=view.binned[0], x=view.binned[1], boundary="pad").mean()
    )
    for found, stat in ((view.low, "min"), (view.mean, "mean"), (view.high, "max")):
        assert_allclose(found, getattr(whole, stat)(("y", "x")))
    assert_allclose(view.known, 1 - 2 / (13 * 18))


def test_a_cube_gives_its_two_sums(everything, monkeypatch):
    monkeypatch.setattr(result_reader, "PIECE_BYTES", 1)
    view, cube = view_of(everything, "cube"), everything["cube"].values
    assert_allclose(view.planes[0], cube.sum(axis=2))
    assert_allclose(view.spectrum, np.nansum(cube, axis=(0, 1)))


def test_a_large_map_is_read_from_its_pyramid_alone(make_result, monkeypatch):
    image = np.random.default_rng(0).random((8, 2400))
    result = make_result(image, {"map": ops.Median(1)})
    for chunk in (result.path / "map/data/c").glob("*/*"):
        chunk.write_bytes(b"not to be read")
    monkeypatch.setattr(module, "MOST_VALUES_READ", image.size - 1)
    view = view_of(result, "map")
    assert (view.coarse, view.binned) == (2, (2, 2))
    assert_allclose(view.planes[0], image.reshape(4, 2, 1200, 2).mean(axis=(1, 3)))


@pytest.mark.parametrize(("counts", "coarse"), [(0.2, 1), (5000, 2)])
def test_a_pyramid_of_integers_is_read_only_where_its_rounding_cannot_show(
    make_result, monkeypatch, counts, coarse
):
    image = np.random.default_rng(0).poisson(counts, (8, 2400)).astype(np.uint16)
    monkeypatch.setattr(module, "MOST_VALUES_READ", image.size - 1)
    view = view_of(make_result(image, {"map": ops.Median(1)}), "map")
    assert view.coarse == coarse
    means = image.reshape(-1, view.binned[0], 1200, 2).mean(axis=(1, 3))
    assert_allclose(view.planes[0], means, rtol=2e-4)


def test_colour_limits_ignore_hot_pixels_but_show_a_lone_speck(stack_view):
    hot, speck = np.random.default_rng(0).random((40, 40)), np.zeros((40, 40))
    hot[0, :3], speck[5, 5] = (1e9, np.inf, -1e9), 7
    view = stack_view({"hot": hot, "speck": speck, "flat": speck * 0 + 3, "nan": speck * np.nan})
    assert_allclose(view.limits(0), (0, 1), atol=0.03)
    assert [view.limits(index) for index in (1, 2, 3)] == [(0, 7), (0, 3), (0, 1)]


def test_the_composite_takes_different_structures_over_noise_twins_and_scatter(stack_view):
    y, x = np.indices((40, 40))
    noise = np.random.default_rng(0).normal(size=(2, 40, 40))
    planes = {"noise": noise[0], "left": x < 20, "twin": (x < 20) + 0.1 * noise[1], "top": y < 15}
    planes["Fe_K+Fe_K"] = x > y
    view = stack_view(planes | {"compton": x + y < 40, "disc": np.hypot(y - 25, x - 20) < 9})
    assert {view.names[index] for index in most_structured(view)} == {"left", "top", "disc"}


def test_colour_limits_span_a_finite_range(stack_view):
    largest = np.finfo(float).max
    view = stack_view({"a": np.array([[-largest, -largest, 0, largest, largest]])})
    assert_allclose(scaled(view, 0), [[0, 0, 0.5, 1, 1]])
