"""The fit step as users run it. tests/kernels/test_fit_kernels.py tests the solvers."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls

import xrfmap
from tests.ops.rough import scan_file
from tests.ops.stages import cube
from xrfmap import ops
from xrfmap.engine.planner import make_plan
from xrfmap.engine.workflow import as_workflow
from xrfmap.errors import InputError, XrfmapWarning
from xrfmap.fields import Calibration
from xrfmap.ops.fit.templates import from_model
from xrfmap.physics.columns import design
from xrfmap.physics.model import Model
from xrfmap.physics.reading import load_model, save_model

METHODS = ("nnls", "weighted", "poisson")
CHANNELS = 700
KEYS = {
    "calibration": {"gain": 0.02},
    "incident_energy": 13.5,
    "range": (1.5, 11.5),
    "lines": ["Ca_K", "Mn_K", "Fe_K", "Co_K", "Zn_K"],
    "scatter": False,
}
MODEL = Model(**KEYS)
AREAS = np.array([900.0, 150, 4000, 0, 600])
LOUD = "DOES NOT MATCH THE SUM SPECTRUM"


def references(model=MODEL, **keys):
    columns = design(model, CHANNELS, **keys)
    spectra = np.zeros((len(columns.names), CHANNELS))
    spectra[:, slice(*columns.channels)] = columns.matrix.T
    return dict(zip(columns.names, spectra, strict=True))


def measured(model=MODEL, shape=(9, 11), areas=AREAS, seed=0, continuum=3.0):
    expected = areas @ np.array([*references(model).values()])
    expected += continuum * np.exp(-np.arange(CHANNELS) / 400)
    return np.random.default_rng(seed).poisson(expected, (*shape, CHANNELS)).astype(np.uint16)


def each_method(**keys):
    return {method: ops.Fit(method=method, **keys) for method in METHODS}


def with_gain(factor, model=MODEL):
    scale = model.calibration
    return model.changed(calibration={"offset": scale.offset, "gain": scale.gain * factor})


@pytest.mark.parametrize("dtype", [None, np.uint16])
def test_nnls_gives_pyxrfs_stored_result(run, real_data, dtype):
    scan = real_data / "nsls2/scan2D_16411_1.h5"
    if dtype:
        with h5py.File(scan) as file:
            scan = file["xrfmap/detsum/counts"][()].astype(dtype)
    step = ops.Fit(real_data / "nsls2/scan2D_16411_params.json", method="nnls")
    fit = run(scan, {"fit": step}).dataset("fit").load()
    expected = np.load(real_data / "nsls2/scan2D_16411_pyxrf_result.npz")
    found = {name: fit["data"].sel(component=name) for name in fit.component.values}
    found |= {"snip_bkg": fit["background"], "r_factor": fit["r_factor"]}
    assert len(found) == 11
    for name, values in found.items():
        assert_allclose(values, expected[name], rtol=0, atol=1e-5 * expected[name].max())


@pytest.mark.parametrize("lines", [["As_K", "Pb_L", "Fe_K"], ["S_K", "Mo_L", "Pb_M", "Fe_K"]])
@pytest.mark.filterwarnings("ignore:.*cannot be told apart")
def test_nnls_equals_scipy_on_overlapping_lines(run, lines):
    model = MODEL.changed(lines=lines, range=(1.5, 11.0))
    spectra = measured(model, (3, 8), np.linspace(300, 3000, len(lines)), continuum=0.1)
    found = run(spectra, {"fit": ops.Fit(model, method="nnls", background=False)})
    columns = design(model, CHANNELS, pyxrf=True)
    flat = spectra[..., slice(*columns.channels)].reshape(24, -1).astype(float)
    expected = np.array([nnls(columns.matrix, spectrum)[0] for spectrum in flat]).T
    assert_allclose(found["fit"].values.reshape(-1, 24), expected, atol=0.05)
    assert not found["fit/background"].values.any()


def test_every_method_stores_its_maps_spectra_and_record(run):
    spectra = measured()
    result = run(spectra, each_method(model=KEYS))
    lo, hi = design(MODEL, CHANNELS).channels
    for method in METHODS:
        fit = result.dataset(method).load()
        beside = {"background", "r_factor"} if method == "nnls" else {"sigma", "chi2"}
        curves = {"sum_spectrum", "fitted_spectrum", "fitted_background"}
        assert set(fit) == {"data", "flags", *beside, *curves}
        assert {fit[name].dtype for name in ("data", *beside)} == {np.dtype("float32")}
        assert fit.component.values.tolist() == KEYS["lines"]
        assert_allclose(fit["data"].mean(("y", "x")), AREAS, atol=60 if method == "nnls" else 15)
        assert_array_equal(fit["sum_spectrum"], spectra[..., lo:hi].sum(axis=(0, 1)))
        assert_allclose(fit["energy"], 0.02 * np.arange(lo, hi))
        pulls = (fit["sum_spectrum"] - fit["fitted_spectrum"]) / np.sqrt(fit["fitted_spectrum"])
        # SNIP's smoothing pads with zeros, which pulls its background down at the ends.
        assert pulls[30:-30].std() < 1.5 if method == "nnls" else pulls.std() < 1.1
        continuum = 99 * 3 * np.exp(-np.arange(lo, hi) / 400)
        assert_allclose(fit["fitted_background"].sum(), continuum.sum(), rtol=0.12)
        assert fit.attrs["method"] == method
        assert (fit.attrs["channels"], fit.attrs["pixels"]) == ([lo, hi], 99)
        assert fit.attrs["agrees"]
        assert {line["component"] for line in fit.attrs["lines"]} == set(KEYS["lines"])
        assert Model(**result.attrs["resolved"][method]["model"]).lines == MODEL.lines
    assert result.dataset("poisson").attrs["unconverged"] == 0
    assert result.dataset("weighted").attrs["mean_chi2"] == pytest.approx(1, abs=0.03)
    assert result["weighted"].sel(component="Co_K").min() < 0 <= result["poisson"].min()


def test_results_depend_on_neither_blocks_nor_dtype_nor_device(run, run_cpu, tmp_path):
    spectra, steps = measured(), each_method(model=MODEL)
    whole = run_cpu(spectra, steps, tmp_path / "whole.zarr")
    cut = run(spectra.astype(">f8"), steps, block=(4, 5))
    for method in METHODS:
        for name, values in whole.dataset(method).items():
            assert_allclose(cut[f"{method}/{name}"], values, rtol=1e-4, atol=0.02, err_msg=name)


def test_a_masked_or_nan_spectrum_is_nan_alone_and_in_no_sum(run):
    spectra, keep = measured().astype(np.float32), np.ones((9, 11), bool)
    spectra[2, 3, 300], spectra[4, 4, 1], spectra[8, 10], keep[8, 10] = np.nan, np.inf, 1e9, False
    with pytest.warns(XrfmapWarning, match="NaN or infinity"):
        result = run(spectra, each_method(model=MODEL), mask=keep)
    keep[2, 3] = keep[4, 4] = False
    for method in METHODS:
        fit = result.dataset(method).load()
        for values in (v for v in fit.drop_vars("flags").values() if "y" in v.dims):
            assert_array_equal(np.isfinite(values), np.broadcast_to(keep, values.shape))
        assert_array_equal(fit["sum_spectrum"], spectra[keep].sum(axis=0)[fit["channel"]])
        assert fit.attrs["pixels"] == 96


def test_a_map_without_counts_gives_zeros_and_a_warning(run_cpu):
    with pytest.warns(XrfmapWarning, match="no counts"):
        result = run_cpu(np.zeros((2, 3, CHANNELS), np.uint16), each_method(model=MODEL))
    for method in METHODS:
        assert not any(values.any() for values in result.dataset(method).values())


def test_spectra_in_other_units_give_the_same_maps_in_those_units(run_cpu):
    spectra, steps = measured(), each_method(model=MODEL)
    counts, rates = run_cpu(spectra, steps), run_cpu(spectra * 1e-5, steps)
    for method in ("weighted", "poisson"):
        assert_allclose(rates[method] * 1e5, counts[method], atol=0.5)


def test_poisson_says_that_negative_values_are_not_counts(run_cpu):
    spectra = measured().astype(np.int16)
    spectra[0, :3, 200] = -1
    with pytest.warns(XrfmapWarning, match="3 of 99 spectra hold negative values"):
        run_cpu(spectra, {"fit": ops.Fit(MODEL, method="poisson")})


@pytest.mark.parametrize("method", METHODS)
def test_a_wrong_calibration_is_called_out(run_cpu, method):
    with pytest.warns(XrfmapWarning, match=f"{LOUD}.*about 2.0% higher"):
        result = run_cpu(measured(with_gain(1 / 1.02)), {"fit": ops.Fit(MODEL, method=method)})
    assert not result.dataset("fit").attrs["agrees"]


@pytest.mark.parametrize(
    ("scan", "model"),
    [
        ("nsls2/scan2D_16411_1.h5", "nsls2/scan2D_16411_params.json"),
        ("chess/citrus_leaves.dat.h5", "chess/citrus_leaves_17p2keV_epics_1us_blc.cfg"),
    ],
)
@pytest.mark.filterwarnings("ignore::xrfmap.errors.XrfmapWarning")
def test_real_maps_agree_with_their_models_but_not_with_a_gain_one_percent_off(
    run_cpu, real_data, scan, model
):
    model, _ = load_model(real_data / model)
    gains = {"own": 1, "high": 1.01, "low": 0.99, "far": 1.03}
    steps = {name: ops.Fit(with_gain(g, model), correct=False) for name, g in gains.items()}
    result = run_cpu(real_data / scan, steps)
    assert [result.dataset(name).attrs["agrees"] for name in gains] == [True, False, False, False]


class TestDetectors:
    gains = (1.0, 1.025, 0.98)

    @pytest.fixture
    def fit(self, run, tmp_path):
        shares = zip(self.gains, (0.5, 0.3, 0.2), strict=True)
        own = [measured(with_gain(g), (16, 16), AREAS * s, int(10 * s)) for g, s in shares]
        np.save(tmp_path / "scan.npy", np.stack([*own, 0 * own[0]], axis=2))
        axes = ("y", "x", "detector", "channel")
        return lambda model, **keys: run(
            tmp_path / "scan.npy", each_method(model=model), axes=axes, **keys
        )

    def model(self, described=3):
        scales = [{"calibration": with_gain(gain).calibration} for gain in self.gains]
        return MODEL.changed(detectors={str(i): scales[i] for i in range(described)})

    def test_each_is_fitted_on_its_own_scale_and_a_dead_one_does_no_harm(self, fit):
        result = fit(self.model())
        for method in ("weighted", "poisson"):
            found = result.dataset(method).load()
            strong = found.sel(component=["Ca_K", "Fe_K", "Zn_K"])
            assert_allclose(strong["data"].mean(("y", "x")), [900, 4000, 600], rtol=0.015)
            scatter = strong["data"].std(("y", "x"))
            assert_allclose(strong["sigma"].mean(("y", "x")), scatter, rtol=0.12)
            assert found.attrs["mean_chi2"] == pytest.approx(1, abs=0.03)
            peak = (found["sum_spectrum"] - found["fitted_background"]).max()
            assert peak == pytest.approx(256 * 4000 * references()["Fe_K"].max(), rel=0.02)
        assert_allclose(result["weighted"].sel(component="Co_K").mean(), 0, atol=4)
        assert_allclose(result["nnls"].sel(component="Fe_K").mean(), 4000, rtol=0.03)

    def test_one_that_is_picked_keeps_its_own_scale(self, fit):
        iron = fit(self.model(), detectors=[1])["weighted"].sel(component="Fe_K")
        assert_allclose(iron.mean(), 1200, rtol=0.01)

    def test_one_that_the_model_lacks_is_named(self, fit):
        with pytest.warns(XrfmapWarning) as caught:
            fit(self.model(described=2))
        text = " ".join(str(warning.message) for warning in caught)
        assert "no entry for the detectors 2, so" in text
        assert "higher than expected in detector 2" in text


class TestBasis:
    def test_maps_are_counts_in_the_range_whatever_the_references_scale(self, run, tmp_path):
        basis = references()
        scaled = np.array([*basis.values()]) * np.array([[1e-4], [1], [50], [3], [1e6]])
        np.savez(tmp_path / "refs.npz", names=np.array([*basis], "S"), spectra=scaled)
        spectra, channels = measured(), (100, 440)
        from_file = run(spectra, each_method(basis=tmp_path / "refs.npz", channels=channels))
        given = run(spectra, each_method(basis=basis, channels=channels))
        inside = AREAS * [spectrum[100:440].sum() for spectrum in basis.values()]
        for method in METHODS:
            assert from_file[method].component.values.tolist() == KEYS["lines"]
            assert_allclose(from_file[method], given[method], atol=0.02)
            assert_allclose(
                given[method].mean(("y", "x")), inside, atol=60 if method == "nnls" else 15
            )

    def test_exact_mixtures_are_recovered(self, run):
        basis = references()
        truth = np.random.default_rng(0).uniform(0, 500, (3, 4, 5))
        spectra = truth @ np.array([*basis.values()])
        plain = run(spectra, each_method(basis=basis, background=False))
        sloped = run(spectra + np.linspace(5, 1, CHANNELS), each_method(basis=basis))
        for maps in (*(plain[method] for method in METHODS), sloped["weighted"], sloped["poisson"]):
            assert_allclose(maps, np.moveaxis(truth, -1, 0), atol=0.02)

    def test_columns_that_cannot_be_told_apart_are_named(self, run_cpu):
        basis = references()
        with pytest.warns(XrfmapWarning, match="Fe_K and rust cannot be told apart"):
            result = run_cpu(measured(), {"fit": ops.Fit(basis=basis | {"rust": basis["Fe_K"]})})
        assert_allclose(result["fit"].sel(component=["Fe_K", "rust"]).mean(), 2000, rtol=0.01)
        with pytest.warns(XrfmapWarning, match="flat cannot be told apart from the continuum"):
            run_cpu(measured(), {"fit": ops.Fit(basis=basis | {"flat": np.ones(CHANNELS)})})

    def test_a_range_with_no_channel_to_spare_for_the_continuum_is_called_out(self):
        step = ops.Fit(basis={"a": [1, 0], "b": [0, 1]})
        with pytest.warns(XrfmapWarning, match="a, b cannot be told apart from the continuum"):
            xrfmap.lazy(np.ones((2, 3, 2)), {"fit": step})

    @pytest.mark.parametrize(
        ("basis", "cause"),
        [
            ({}, "has 0 spectra"),
            ({"a": np.ones(699)}, "699 channels and the input 700"),
            ({"a": np.ones(700), "b": np.ones(3)}, "all of one length"),
            ({"a": ["text"] * 700}, "real numbers"),
            ({"a": np.zeros(700)}, "'a' in the basis has no counts"),
            ({"a": np.full(700, np.nan)}, "not finite"),
            ({"a": np.linspace(-1, 5, 700)}, "negative values"),
            ({"names": ["a", "a"], "spectra": np.ones((2, 700))}, "'a' twice"),
            ({"names": ["a", "b"], "spectra": np.ones((700, 2))}, r"shape \(2, channels\)"),
        ],
    )
    def test_a_bad_basis_is_refused(self, basis, cause):
        with pytest.raises(InputError, match=cause):
            xrfmap.lazy(measured(), {"fit": ops.Fit(basis=basis, method="poisson")})

    def test_a_bad_file_is_refused_and_never_unpickled(self, tmp_path):
        np.savez(tmp_path / "objects.npz", names=np.array(["a"], object), spectra=np.ones((1, 700)))
        np.savez(tmp_path / "other.npz", iron=np.ones(700))
        (tmp_path / "text.npz").write_text("names,spectra")
        causes = {"objects": "Object arrays", "other": "holds iron", "text": "not an .npz"}
        for name, cause in (causes | {"absent": "No such file"}).items():
            with pytest.raises(InputError, match=f"cannot read the basis.*{cause}"):
                xrfmap.lazy(measured(), {"fit": ops.Fit(basis=tmp_path / f"{name}.npz")})


def test_a_store_is_not_resumed_after_its_model_or_basis_file_changed(run_cpu, tmp_path):
    def write(gain):
        save_model(with_gain(gain), tmp_path / "model.yaml")
        basis = references(with_gain(gain))
        np.savez(tmp_path / "refs.npz", names=[*basis], spectra=[*basis.values()])

    for key, name in (("model", "model.yaml"), ("basis", "refs.npz")):
        steps = {"fit": ops.Fit(**{key: tmp_path / name})}
        write(1)
        run_cpu(measured(), steps, tmp_path / f"{key}.zarr")
        write(1.0001)
        with pytest.raises(InputError, match="another model, basis"):
            run_cpu(measured(), steps, tmp_path / f"{key}.zarr")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "give either 'model' or 'basis'$"),
        ({"model": MODEL, "basis": "refs.npz"}, "not both"),
        ({"model": 5}, "model: expected keys"),
        ({"model": KEYS | {"line": "Fe"}}, "did you mean 'lines'"),
        ({"model": "absent.yaml"}, "cannot read the model"),
        ({"basis": [1, 2]}, "basis: it must be an .npz file"),
        ({"model": MODEL, "method": "poison"}, "did you mean 'poisson'"),
        ({"model": MODEL, "channels": (50, 50)}, "is empty"),
        ({"model": MODEL, "channels": (50, 701)}, "out of range; the spectra have 700"),
        ({"model": MODEL, "rcond": 2}, "rcond"),
    ],
)
def test_bad_keys_are_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        xrfmap.lazy(measured(), {"fit": ops.Fit(**keys)})


def test_the_stage_asks_for_the_channels_of_every_detectors_range(tmp_path):
    def channels(model):
        workflow = as_workflow({"fit": ops.Fit(model, correct=False)})
        return make_plan(scan, workflow).steps["fit"].stage.channels

    scan = scan_file(tmp_path / "scan.h5", [measured(), measured()])
    own = {"det0": {}, "det1": {"calibration": {"gain": 0.025}}}
    assert channels(MODEL) == (75, 576)
    assert channels(MODEL.changed(detectors=own)) == (60, 576)


def test_columns_are_reused_only_for_the_same_model_and_input():
    def peaks(model, **keys):
        return from_model(model, cube(measured(), **keys).field, False).templates[0].peaks

    assert peaks(MODEL) is peaks(Model(**KEYS))
    for model in (with_gain(1 + 1e-12), MODEL.changed(adjust={"Fe_Kb": {"ratio": 2}})):
        assert_array_equal(peaks(model), design(model, CHANNELS).matrix)
    bare = MODEL.changed(calibration=None)
    for scale in (Calibration(0, 0.02), Calibration(0.01, 0.02)):
        expected = design(bare, CHANNELS, calibration=scale).matrix
        assert_array_equal(peaks(bare, calibration=scale), expected)


def test_an_image_is_refused():
    with pytest.raises(InputError, match="a fit needs spectra"):
        xrfmap.lazy(np.ones((4, 5)), {"fit": ops.Fit(MODEL)})
