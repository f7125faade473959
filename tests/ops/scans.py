"""Small inputs for the tests that run steps through the engine."""

import h5py
import numpy as np
import xarray

from xrfmap import ops


def pyxrf_file(path, counts, positions=None, **scalers):
    with h5py.File(path, "w") as file:
        file["xrfmap/detsum/counts"] = counts
        if scalers:
            file["xrfmap/scalers/name"] = np.array(list(scalers), "S")
            file["xrfmap/scalers/val"] = np.stack(list(scalers.values()), axis=2)
        if positions is not None:
            file["xrfmap/positions/name"] = np.array(["y_pos", "x_pos"], "S")
            file["xrfmap/positions/pos"] = positions
    return path


def labelled(values, components=None):
    """An image, or a stack with these component names, with positions in µm."""
    ny, nx = values.shape[-2:]
    units = {"units": "um"}
    coords = {"y": ("y", 10 + 2.0 * np.arange(ny), units), "x": ("x", 0.5 * np.arange(nx), units)}
    if components is None:
        return xarray.DataArray(values, coords, ("y", "x"))
    return xarray.DataArray(values, coords | {"component": components}, ("component", "y", "x"))


def fitted(folder, shape=(7, 9)):
    """Spectra, and a fit of them that has a `sigma`."""
    peaks = np.exp(-0.5 * ((np.arange(128) - np.array([[40], [80]])) / 4) ** 2)
    np.savez(folder / "basis.npz", names=["a", "b"], spectra=peaks)
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(20, 90, (*shape, 2)) @ peaks + 2).astype(np.uint16)
    return counts, ops.Fit(basis=folder / "basis.npz", method="weighted")
