import json
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import xrfmap
from xrfmap import ops
from xrfmap.fields import IMAGE, Coordinate, Field
from xrfmap.store.ome import ome_attributes, pixel_metres

READERS_PYTHON = Path(__file__).parents[2] / ".venv/ome/bin/python"
RANDOM = np.random.default_rng(0)
WITH_NAN = np.where(RANDOM.random((3, 7, 2051)) < 0.1, np.nan, RANDOM.random((3, 7, 2051)))
WITH_NAN[1] = np.nan
MAPS = {
    "image": RANDOM.integers(0, 60_000, (5, 9), np.uint16),
    "tall": RANDOM.integers(-99, 99, (1025, 3), np.int32),
    "one pixel": np.ones((1, 1), np.float32),
    "line": xarray.DataArray(
        RANDOM.random((1, 6)),
        {"y": ("y", [4.0], {"units": "mm"}), "x": ("x", np.arange(6) * 0.5, {"units": "mm"})},
    ),
    "stack": xarray.DataArray(
        WITH_NAN.astype(np.float32),
        {
            "component": ["Fe_K", "empty", "µ <b>"],
            "y": ("y", 20 - 2.0 * np.arange(7), {"units": "um"}),
            "x": ("x", 5 + 0.5 * np.arange(2051), {"units": "microns"}),
        },
    ),
}


@pytest.fixture(scope="module")
def stores(cpu_client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ome")
    stores = {name: folder / f"{name}.zarr" for name in (*MAPS, "fit")}
    job = {"client": cpu_client, "progress": False}
    for name, values in MAPS.items():
        xrfmap.run(values, {"step": ops.Median(1)}, stores[name], **job)
    basis = {"a": [3.0, 1, 0, 0], "b": [0.0, 0, 1, 1]}
    cube = RANDOM.poisson([300, 100, 50, 50], (4, 5, 4))
    xrfmap.run(cube, {"step": ops.Fit(basis=basis, background=False)}, stores["fit"], **job)
    return stores


@pytest.fixture(scope="module")
def found(stores):
    """What the ome-zarr reader sees in each group, once ome-zarr-models has validated it."""
    if not READERS_PYTHON.exists():
        pytest.skip("the OME readers are not installed; make test installs them")
    groups = [store / "step" for store in stores.values()]
    script = Path(__file__).with_name("read_ome.py")
    done = subprocess.run([READERS_PYTHON, script, *groups], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(stores, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("name", MAPS)
def test_groups_open_in_plain_xarray_without_a_warning(stores, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = xarray.open_zarr(stores[name], group="step")["data"].load()
    assert_array_equal(data, MAPS[name])
    assert data.dtype == MAPS[name].dtype
    for coord in getattr(MAPS[name], "coords", ()):
        assert_array_equal(data[coord], MAPS[name][coord])


@pytest.mark.parametrize("name", MAPS)
def test_groups_are_valid_and_the_ome_reader_gets_their_values(found, name):
    assert found[name]["shapes"][0] == list(MAPS[name].shape)
    assert_allclose(found[name]["sums"][0], np.nansum(np.asarray(MAPS[name]), dtype=float))
    assert all(low < high for low, high in found[name]["limits"])


def test_a_fit_is_valid_with_its_other_arrays_beside_it(found):
    assert found["fit"]["names"] == ["a", "b"]
    assert found["fit"]["shapes"] == [[2, 4, 5]]


def test_viewers_get_names_pixel_size_and_pyramid(found, stores):
    stack = found["stack"]
    assert stack["names"] == ["Fe_K", "empty", "µ <b>"]
    assert stack["axes"] == [
        ["component", "channel", None],
        ["y", "space", "micrometer"],
        ["x", "space", "micrometer"],
    ]
    assert stack["shapes"] == [[3, 7, 2051], [3, 4, 1026], [3, 2, 513]]
    assert found["tall"]["shapes"] == [[1025, 3], [513, 2]]
    for level, (scale, translation) in enumerate(stack["transforms"]):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            lower = xarray.open_zarr(stores["stack"], group=f"step/{level}" if level else "step")
        assert_allclose(scale["scale"], [1, 2 * 2**level, 0.5 * 2**level])
        # y runs backwards, so viewers get its mirror image.
        assert_allclose(translation["translation"], [0, -lower.y[0], lower.x[0]])
        assert_allclose(stack["sums"][level], np.nansum(lower["data"], dtype=float))


def test_a_map_without_positions_claims_no_unit(found):
    assert found["image"]["axes"] == [["y", "space", None], ["x", "space", None]]


@pytest.mark.parametrize(
    ("units", "metres"),
    [
        *((units, 1e-6) for units in ("um", "µm", "μm", "Microns", "micrometres ", "micrometer")),
        ("mm", 1e-3),
        ("nanometers", 1e-9),
        ("Å", 1e-10),
        *((units, None) for units in ("", "deg", "ms")),
    ],
)
def test_spellings_of_a_unit(units, metres):
    coords = {dim: Coordinate(dim, np.array([1.0, 3.0]), units) for dim in IMAGE}
    pixel = pixel_metres(Field(IMAGE, (2, 2), np.dtype(float), coords))
    assert pixel == (metres and pytest.approx((2 * metres, 2 * metres), abs=0))


def test_axes_in_different_units_are_given_in_one():
    coords = {
        "y": Coordinate("y", np.array([1.0, 1.003]), "mm"),
        "x": Coordinate("x", np.array([5.0, 7.0]), "um"),
    }
    field = Field(IMAGE, (2, 2), np.dtype(float), coords)
    (image,) = ome_attributes("map", field, 0, np.ones((1, 4)), {})["multiscales"]
    scale, translation = image["datasets"][0]["coordinateTransformations"]
    assert [axis["unit"] for axis in image["axes"]] == ["micrometer"] * 2
    assert_allclose([scale["scale"], translation["translation"]], [[3, 2], [1000, 5]])


def test_display_ranges_cover_the_map_whatever_the_blocks(run_cpu):
    ramp = np.linspace(0, 1000, 100 * 130, dtype=np.float32).reshape(100, 130)
    windows = [
        run_cpu(ramp, {"same": ops.Median(1)}, block=block).dataset("same").attrs["ome"]["omero"]
        for block in (None, (41, 50))
    ]
    assert windows[0] == windows[1]
    shown = windows[0]["channels"][0]["window"]
    assert [shown["start"], shown["end"]] == pytest.approx([10, 990], abs=15)
