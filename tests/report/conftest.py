import numpy as np
import pytest
import xarray

import xrfmap
from xrfmap import ops
from xrfmap.grid import Window
from xrfmap.physics.phantom import Phantom

AWKWARD_NAMES = [
    "=cmd|' /C calc'!A0",
    "<script>alert(1)</script>",
    r"$\frac{1$ 鉄",
    "../../up",
    "Fe",
    "fe",
    "x",
    "Fe_errors",
    "a;=1+1\n@b",
    "CON",
    "long_" * 80,
]


@pytest.fixture(scope="session")
def make_result(cpu_client, tmp_path_factory):
    def make(source, steps, **keywords):
        store = tmp_path_factory.mktemp("result") / "result.zarr"
        return xrfmap.run(source, steps, store, client=cpu_client, progress=False, **keywords)

    return make


@pytest.fixture(scope="session")
def everything(make_result):
    """A step of every kind, on 13 x 18 pixels of 3 x 2 µm, two of them masked."""
    shape = (13, 18)
    phantom = Phantom(shape, 128, 4000)
    expected = phantom.abundance(Window.covering(shape)) @ phantom.spectra
    cube = xarray.DataArray(
        np.random.default_rng(0).poisson(expected).astype(np.uint32),
        dims=("y", "x", "channel"),
        coords={
            "y": ("y", 10 + 3.0 * np.arange(13), {"units": "um"}),
            "x": ("x", 2.0 * np.arange(18), {"units": "um"}),
        },
    )
    mask = np.ones(shape, bool)
    mask[0, 1] = mask[12, 17] = False
    steps = {
        "counts": ops.Reduce("sum", "channel"),
        "spectrum": ops.Reduce("sum", "pixels"),
        "elements": ops.Fit(phantom.model),
        "cube": ops.Bin(channel=16),
        "total": ops.Reduce("sum", "all"),
        "means": ops.Reduce("mean", "pixels", input="elements"),
        "histogram": ops.Histogram(8, input="counts"),
        "histograms": ops.Histogram(5, input="elements"),
        "brightest": ops.Top(4, input="counts"),
        "hottest": ops.Top(3, input="elements"),
    }
    return make_result(cube, steps, mask=mask, block=(5, 7))


@pytest.fixture(scope="session")
def awkward(make_result):
    """Components whose names would do harm if they were taken for anything but text."""
    cube = np.random.default_rng(1).poisson(50, (3, 4, 16)).astype(np.uint16)
    steps = {
        "my windows": ops.Roi(channels={name: (n, n + 1) for n, name in enumerate(AWKWARD_NAMES)}),
        "my_windows": ops.Reduce("max", "pixels", input="my windows"),
        "xrfmap": ops.Histogram(4, input="my windows"),
    }
    return make_result(cube, steps)
