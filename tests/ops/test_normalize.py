import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.ops.scans import fitted, labelled, pyxrf_file
from tests.ops.stages import random_mask, random_values
from xrfmap.errors import InputError, XrfmapWarning
from xrfmap.ops import Normalize, Reduce, Roi

COUNTS = Reduce("sum", over="channel")


def test_cubes_images_and_stacks_are_divided(run, tmp_path):
    counts = random_values("uint32", (7, 9, 6)) % 1000
    i0, other = np.random.default_rng(0).uniform(1, 2, (2, 7, 9))
    scan = pyxrf_file(tmp_path / "scan.h5", counts, i0=i0, other=other)
    with h5py.File(scan, "a") as file:
        file["extra/monitor"] = i0 * other
    steps = {
        "counts": COUNTS,
        "windows": Roi(channels={"a": (0, 2), "b": (2, 6)}),
        "cube": Normalize("i0"),
        "image": Normalize(["i0", "other"], input="counts"),
        "by_path": Normalize("/extra/monitor", input="counts"),
        "stack": Normalize("I0", input="windows"),
    }
    result = run(scan, steps, block=(4, 5), region={"y": (1, 7)})
    assert_allclose(result["cube"], (counts / i0[..., None])[1:], rtol=1e-6)
    assert_allclose(result["image"], (counts.sum(axis=2) / i0 / other)[1:])
    assert_allclose(result["by_path"], result["image"])
    assert_allclose(result["stack"].sel(component="b"), (counts[..., 2:].sum(axis=2) / i0)[1:])
    assert result["image"].attrs["formula"] == "data / i0 / other"


def test_a_bad_divisor_costs_that_pixel_alone(run, tmp_path):
    i0, mask = np.full((7, 9), 2.0), np.ones((7, 9))
    i0[0, 0], i0[3, 4], i0[6, 8], i0[5, 5], mask[5, 5] = 0, np.nan, np.inf, 0, 0
    scan = pyxrf_file(tmp_path / "scan.h5", np.ones((7, 9, 4), np.uint16), i0=i0)
    steps = {"counts": COUNTS, "per_i0": Normalize("i0", input="counts")}
    with pytest.warns(XrfmapWarning, match="i0 is 0, NaN or infinite at 3 of 63 pixels"):
        result = run(scan, steps, block=(4, 5), mask=mask)
    assert_allclose(result["per_i0"], np.where(i0 == 2, 2, np.nan))


def test_detectors_with_their_own_times(run, tmp_path):
    counts = random_values("uint16", (2, 6, 7, 9))
    live, arrived = np.random.default_rng(0).uniform(1, 2, (2, 2, 7, 9))
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        group = file.create_group("MAPS_RAW")
        group["data_a"], group["data_b"] = counts
        group["livetime"], group["inputcounts"] = live, arrived
        group["ouputcounts"] = np.ones_like(live)
    steps = {
        "counts": COUNTS,
        "each": Normalize("live_time"),
        "factor": Normalize("Dead-time factor"),
        "mean": Normalize("live_time", input="counts"),
    }
    result = run(tmp_path / "raw.h5", steps, block=(4, 5))
    spectra = counts.transpose(0, 2, 3, 1)
    assert_allclose(result["each"], (spectra / live[..., None]).sum(axis=0), rtol=1e-6)
    assert_allclose(result["factor"], (spectra * arrived[..., None]).sum(axis=0), rtol=1e-6)
    assert_allclose(result["mean"], counts.sum(axis=(0, 1)) / live.mean(axis=0))
    assert "mean live_time" in result["mean"].attrs["detectors"]
    assert result["factor"].attrs["formula"] == "data * dead_time_factor"


def test_live_time_removes_the_stripe_of_a_real_scan(run, real_data):
    steps = {"raw": COUNTS, "cube": Normalize("live_time")}
    steps["flat"] = Reduce("sum", over="channel", input="cube")
    result = run(real_data / "aps/2xfm_0011_2xfm3__0.h5", steps)
    raw, flat = (np.median(result[n][:, 0]) / np.median(result[n][:, 1:]) for n in ("raw", "flat"))
    assert raw > 2
    assert flat == pytest.approx(1, abs=0.1)


def test_sigma_is_carried(run, tmp_path):
    counts, fit = fitted(tmp_path)
    i0 = np.random.default_rng(0).uniform(1, 2, (7, 9))
    steps = {"fit": fit, "i0": Normalize("i0", input="fit"), "max": Normalize("max", input="fit")}
    result = run(pyxrf_file(tmp_path / "scan.h5", counts, i0=i0), steps, block=(4, 5))
    sigma = result["fit/sigma"].values
    assert_allclose(result["i0/sigma"], sigma / i0, rtol=1e-6)
    peaks = result["fit"].values.max(axis=(1, 2), keepdims=True)
    assert_allclose(result["max/sigma"], sigma / peaks, rtol=1e-6)


def test_each_component_is_scaled_by_its_own_range(run):
    data, mask = random_values("int16", (2, 7, 9)) // np.int16([[[1]], [[9]]]), random_mask((7, 9))
    steps = {"max": Normalize("max"), "minmax": Normalize("MinMax")}
    result = run(labelled(data, ["a", "b"]), steps, block=(4, 5), mask=mask)
    kept = np.where(mask, data, np.nan)
    low, high = (f(kept, axis=(1, 2), keepdims=True) for f in (np.nanmin, np.nanmax))
    assert_allclose(result["max"], kept / high, rtol=1e-6)
    assert_allclose(result["minmax"], (kept - low) / (high - low), rtol=1e-6)
    assert result.dataset("minmax").attrs["min"] == low.ravel().tolist()


@pytest.mark.parametrize("shape", [(7, 9), (7, 9, 3)])
def test_an_image_or_a_cube_has_one_range(run, shape):
    data = random_values("float32", shape)
    result = run(data, {"scaled": Normalize("minmax")}, block=(4, 5))
    assert np.array_equal(result["scaled"], (data - data.min()) / np.ptp(data))


def test_a_flat_component_is_nan_and_named(run_cpu):
    data = np.stack([np.eye(4), np.zeros((4, 4))])
    with pytest.warns(XrfmapWarning, match="divisor is 0 or not finite for Co"):
        result = run_cpu(labelled(data, ["Fe", "Co"]), {"scaled": Normalize("max")})
    assert_allclose(result["scaled"], [np.eye(4), np.full((4, 4), np.nan)])


@pytest.mark.parametrize(
    ("by", "message"),
    [([], "at least one"), (["i0", "i0"], "only once"), (["max", "i0"], "alone"), ("i0", "'i0'")],
)
def test_refusals(run_cpu, by, message):
    with pytest.raises(InputError, match=message):
        run_cpu(np.ones((2, 2)), {"scaled": Normalize(by)})


def test_a_detector_that_was_off_is_named(run_cpu, tmp_path):
    counts, live = random_values("uint16", (2, 6, 7, 9)), np.ones((2, 7, 9))
    counts[1] = live[1] = 0
    with h5py.File(scan := tmp_path / "raw.h5", "w") as file:
        file["MAPS_RAW/data_a"], file["MAPS_RAW/data_b"] = counts
        file["MAPS_RAW/livetime"] = live
    steps = {"counts": COUNTS, "rate": Normalize("live_time", input="counts")}
    with pytest.warns(XrfmapWarning, match=r"63 of 63 .* detector \S*[1b]: .*'detectors'"):
        run_cpu(scan, steps, block=(4, 5))
    assert_allclose(run_cpu(scan, steps, detectors=[0])["rate"], counts[0].sum(axis=0))
