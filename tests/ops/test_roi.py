import numpy as np
import pytest

from tests.ops.stages import cube, image, random_mask, random_values, run
from xrfmap.errors import InputError, RunError
from xrfmap.fields import Calibration
from xrfmap.ops import Roi

CALIBRATION = Calibration(0.0, 0.01)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float32"])
def test_windows_equal_numpy(device, dtype):
    data = random_values(dtype, (9, 14, 200))
    windows = {"wide": (0, 200), "one": (199, 200), "Fe": (17, 118)}
    result = run(Roi(channels=windows), cube(data), device)
    expected = [data[..., a:b].sum(axis=2, dtype=float) for a, b in windows.values()]
    np.testing.assert_allclose(result.data, expected, rtol=1e-12)
    assert result.data.dtype == (np.float64 if dtype == "float32" else np.int64)
    assert list(result.fields["data"].coords["component"].values) == list(windows)


def test_masked_pixels_are_nan(device):
    valid = random_mask((9, 14))
    source = cube(np.full((9, 14, 8), 40000, np.uint16), valid)
    counts = run(Roi(channels={"a": (2, 4)}), source, device).data
    np.testing.assert_array_equal(counts[0], np.where(valid, 80000, np.nan))


def test_overflow_is_an_error(device):
    with pytest.raises(RunError, match="overflows int64"):
        run(Roi(channels={"a": (0, 4)}), cube(np.full((2, 2, 4), 2**62)), device)


@pytest.mark.parametrize("edge", [1, 3])
@pytest.mark.parametrize("peak", [500, -3])
def test_net_is_the_peak_on_a_sloping_background(device, edge, peak):
    spectrum = 100 + 7 * np.arange(40)
    spectrum[20] += peak
    source = cube(np.tile(spectrum, (5, 7, 1)).astype(np.uint32))
    net = run(
        Roi(channels={"a": (10, 31), "b": (30, 40)}, net=True, edge=edge), source, device
    ).data
    assert np.all(net[0] == peak)
    assert np.all(net[1] == 0)


def channels_of(op, **keys):
    stage = op.bind(cube(np.ones((1, 1, 1000), np.uint8), **keys))
    return stage.outputs["data"].attrs["channels"]


def test_kev_windows_are_half_open_whatever_the_rounding():
    windows = {
        str(n): (float(f"{n / 100:.2f}"), float(f"{(n + 1) / 100:.2f}")) for n in range(1000)
    }
    found = channels_of(Roi(kev=windows), calibration=CALIBRATION)
    assert found == {str(n): [n, n + 1] for n in range(1000)}


def test_the_steps_calibration_overrides_the_inputs(tmp_path):
    (tmp_path / "model.yaml").write_text("calibration: {offset: 1, gain: 0.02}\nlines: [Fe_K]\n")
    for calibration in ({"Offset": 1, "gain": 0.02}, "model.yaml"):
        op = Roi(kev={"Fe": (6.2, 6.61)}, calibration=calibration).relative_to(tmp_path)
        assert channels_of(op, calibration=CALIBRATION) == {"Fe": [260, 281]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "either 'channels' or 'kev'"),
        ({"channels": {}}, "give 1 to"),
        ({"channels": {"a": (5, 5)}}, "low to high"),
        ({"channels": {"a": (-1, 5)}}, "out of range"),
        ({"channels": {"a": (5, 1001)}}, "out of range.* 1000 channels"),
        ({"channels": {"a": (6.2, 6.6)}}, "integer"),
        ({"channels": {"a": (5, 7)}, "net": True}, "leaves none"),
        ({"channels": {"a": (5, 7)}, "calibration": {"gain": 0.01}}, "needs 'kev'"),
        ({"kev": {"a": (6, 7)}}, "need a calibration.*calibration:"),
        ({"kev": {"a": (9, 11)}, "calibration": {"gain": 0.01}}, "span 0 to 10 keV"),
        ({"kev": {"a": (0, 2)}, "calibration": {"offset": 1, "gain": 0.01}}, "out of range"),
        ({"kev": {"a": (6.001, 6.002)}, "calibration": {"gain": 0.01}}, "no channel"),
        ({"kev": {"a": (6, 7)}, "calibration": {"gian": 0.01}}, "did you mean 'gain'"),
        ({"kev": {"a": (6, 7)}, "calibration": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        channels_of(Roi(**keys))


def test_an_image_is_refused():
    with pytest.raises(InputError, match="needs spectra"):
        Roi(channels={"a": (0, 1)}).bind(image(np.ones((2, 2))))
