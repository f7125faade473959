import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.ops.scans import labelled
from tests.ops.stages import random_mask
from xrfmap.errors import InputError
from xrfmap.ops import Reduce, Roi, Threshold


def two_phases(shape, dtype):
    rng = np.random.default_rng(0)
    return rng.gamma(np.where(rng.random(shape) < 0.3, 30, 12), 10).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint16", "int64", "float64"])
def test_otsu_equals_scikit_image(run, dtype):
    filters = pytest.importorskip("skimage.filters")
    data = two_phases((2, 19, 23), dtype) * np.array([[[1]], [[3]]], dtype)
    steps = {"each": Threshold(), "b": Threshold("Otsu", component="b", keep="below")}
    result = run(labelled(data, ["a", "b"]), steps, block=(10, 12))
    levels = [filters.threshold_otsu(plane) for plane in data]
    assert result.dataset("each").attrs["threshold"] == pytest.approx(levels)
    assert_array_equal(result["each"], data > np.reshape(levels, (2, 1, 1)))
    assert_array_equal(result["b"], data[1] <= levels[1])


def test_missing_pixels_stay_missing(run):
    data, mask = np.resize(np.float32([0, 0.1, 0.2, np.nan]), (7, 9)), random_mask((7, 9))
    result = run(data, {"above": Threshold(0.1)}, block=(4, 5), mask=mask)
    assert_array_equal(result["above"], np.where(mask & ~np.isnan(data), data > 0.1, np.nan))


def test_a_flat_image_has_nothing_above_otsus_level(run_cpu):
    assert not run_cpu(np.full((3, 3), 7), {"above": Threshold()})["above"].any()


def test_a_bare_symbol_names_its_line_group(run_cpu):
    maps = np.arange(12.0).reshape(3, 2, 2)
    source = labelled(maps, ["Fe_K+Fe_K", "Fe_K", "Cu_K"])
    assert_array_equal(run_cpu(source, {"iron": Threshold(5, component="Fe")})["iron"], maps[1] > 5)


def test_it_masks_a_later_step(run):
    data = two_phases((7, 9, 4), "uint16")
    steps = {
        "windows": Roi(channels={"Ca": (0, 1), "Fe": (2, 3)}),
        "phase": Threshold(200, component="Fe", input="windows"),
        "spectrum": Reduce("sum", over="pixels", mask="phase"),
    }
    result = run(data, steps, block=(4, 5))
    assert result["phase"].dtype == np.uint8
    assert_array_equal(result["spectrum"], data[data[..., 2] > 200].sum(axis=0))


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (np.ones((2, 2, 2)), {}, "not on spectra"),
        (np.ones((2, 2)), {"component": "Fe"}, "single image"),
        (np.ones((2, 2)), {"value": "yen"}, "a number or otsu"),
        (labelled(np.ones((1, 2, 2)), ["Fe_K"]), {"component": "Fe_L"}, "did you mean 'Fe_K'"),
        (labelled(np.ones((2, 2, 2)), ["Pb_L", "Pb_M"]), {"component": "Pb"}, "Pb_L, Pb_M"),
    ],
)
def test_refusals(run_cpu, source, keys, message):
    with pytest.raises(InputError, match=message):
        run_cpu(source, {"mask": Threshold(**keys)})
