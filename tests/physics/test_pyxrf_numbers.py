"""The columns built from a PyXRF file reproduce the maps that PyXRF itself computed."""

import h5py
import numpy as np
from scipy.optimize import nnls

from xrfmap.physics.columns import design
from xrfmap.physics.reading import load_model


def pyxrf_background(spectra, calibration, width):
    index = np.arange(spectra.shape[1])
    fwhm = 2 * np.sqrt(2 * np.log(2))
    variance = (calibration.offset / fwhm) ** 2 + 2.96 * calibration.gain * calibration.energy(
        index
    )
    window = width * fwhm * np.sqrt(np.maximum(variance, 0)) / calibration.gain
    padded = np.pad(spectra, ((0, 0), (1, 1)))
    level = np.log1p(np.log1p((padded[:, :-2] + spectra + padded[:, 2:]) / 3))
    windows = [window] * 3
    while window.max() >= 0.5:
        windows.append(window)
        window = window / np.sqrt(2)
    for window in windows:
        left, right = (np.clip(index + s * window, 0, index[-1]).astype(int) for s in (-1, 1))
        level = np.minimum(level, (level[:, left] + level[:, right]) / 2)
    return np.expm1(np.expm1(level))


def test_nsls2_maps_equal_pyxrfs(real_data):
    model, warnings = load_model(real_data / "nsls2/scan2D_16411_params.json")
    columns = design(model, 4096, pyxrf=True)
    with h5py.File(real_data / "nsls2/scan2D_16411_1.h5") as file:
        spectra = file["xrfmap/detsum/counts"][..., slice(*columns.channels)].reshape(31 * 31, -1)
    net = spectra - pyxrf_background(spectra, columns.calibration, columns.background_width)
    maps = np.array([nnls(columns.matrix, pixel)[0] for pixel in net]).T
    expected = np.load(real_data / "nsls2/scan2D_16411_pyxrf_result.npz")

    assert warnings == columns.warnings == ()
    assert len(columns.names) == 9
    for name, found in zip(columns.names, maps, strict=True):
        assert abs(found - expected[name].ravel()).max() < 1e-10 * expected[name].max(), name
