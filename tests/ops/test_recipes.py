from pathlib import Path

import h5py
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

WORKFLOWS = Path(__file__).parents[2] / "workflows"


def test_phase_spectra(run, tmp_path):
    iron = np.broadcast_to(np.arange(12) < 5, (9, 12))
    peak = 40 * np.exp(-0.5 * ((np.arange(400) * 0.02 - 6.4) / 0.06) ** 2)
    counts = np.random.default_rng(0).poisson(3 + iron[..., None] * peak).astype(np.uint16)
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["MAPS/mca_arr"] = counts.transpose(2, 0, 1)
        file["MAPS/energy_calib"] = [0, 0.02, 0]
    result = run(tmp_path / "scan.h5", WORKFLOWS / "phase_spectra.yaml", block=(5, 7))
    rich = result["iron_rich"].values > 0
    assert np.mean(rich == iron) > 0.95
    assert_allclose(result["rich_spectrum"], counts[rich].mean(axis=0))
    assert_allclose(result["poor_spectrum"], counts[~rich].mean(axis=0))


def test_clean_image(run):
    image = np.random.default_rng(0).poisson(500, (40, 52)).astype(np.uint16)
    image[7, 9], image[30, 31] = 65535, 0
    result = run(image, WORKFLOWS / "clean_image.yaml", block=(24, 28))
    clean = result["clean"].values
    assert np.argwhere(clean != image).tolist() == [[7, 9], [30, 31]]
    assert_array_equal(result["histogram"], np.bincount(clean.ravel(), minlength=65536))
    assert result["brightest"][0] == clean.max() < 700
    smooth = ndimage.gaussian_filter(clean.astype(float), 1.5, mode="nearest")
    assert_allclose(result["overview"], smooth.reshape(10, 4, 13, 4).mean(axis=(1, 3)), rtol=1e-6)


def test_own_function(run):
    counts = np.random.default_rng(0).poisson(5, (9, 12, 8)).astype(np.uint16)
    result = run(counts, WORKFLOWS / "own_function.yaml", block=(5, 7))
    even = 2 * np.sqrt(counts.sum(axis=2) + 3 / 8)
    assert_allclose(result["even_noise"], even, rtol=1e-6)
    assert_allclose(result["edges"], ndimage.morphological_gradient(even, 3), atol=1e-5)
