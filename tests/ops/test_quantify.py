import numpy as np
import pytest
import xraylib

from tests.ops import rough
from tests.physics.spectra import lines_of
from xrfmap import ops
from xrfmap.errors import InputError, XrfmapWarning

AXIS = 0.02 * np.arange(600)
MODEL = {
    "calibration": {"gain": 0.02},
    "resolution": {"noise": 0.15, "fano": 0},
    "incident_energy": 11,
    "lines": ["Ca", "Fe", "Cu", "Zn"],
    "absorbers": [{"material": "air", "thickness": "10 cm"}],
}
FILM = {"Ca": 2.0, "Cu": 0.3}
SAMPLE = {"Ca": 5.0, "Fe": 1.5, "Cu": 0.1, "Zn": 0.7}


def film(masses, shape=(3, 4)):
    """Noiseless spectra of a thin film behind 10 cm of air."""
    spectrum = np.full(600, 3.0)
    for symbol, mass in masses.items():
        emitted = xraylib.CS_FluorShell_Kissel(xraylib.SymbolToAtomicNumber(symbol), 0, 11)
        for at, share in zip(*lines_of(f"{symbol}_K", 11), strict=True):
            passed = np.exp(-xraylib.CS_Total_CP("Air, Dry (near sea level)", at) * 0.01205)
            peak = np.exp(-0.5 * ((AXIS - at) / (0.15 / 2.35482)) ** 2)
            spectrum += 100 * mass * emitted * share * passed * peak
    return np.tile(spectrum, (*shape, 1))


@pytest.fixture(scope="module")
def standard(tmp_path_factory, cpu_client):
    import xrfmap

    steps = {
        "elements": ops.Fit(model=MODEL),
        "no_air": ops.Fit(model=MODEL | {"absorbers": []}),
        "scaled": ops.Normalize("max", input="total"),
        "total": ops.Reduce("sum", over="channel"),
    }
    path = tmp_path_factory.mktemp("standard") / "film.zarr"
    return xrfmap.run(film(FILM), steps, path, client=cpu_client, device="cpu", progress=False).path


def steps(standard, model=MODEL, **keys):
    keys = {"input": "elements", "standard": standard, "contents": FILM} | keys
    return {"elements": ops.Fit(model=model), "mass": ops.Quantify(**keys)}


def test_elements_in_the_standard_and_others(run, standard):
    mask = np.arange(12).reshape(3, 4) > 0
    with pytest.warns(XrfmapWarning, match="count as equal"):
        result = run(film(SAMPLE), steps(standard), mask=mask, block=(2, 3))
    mass, fitted = result["mass"], result["elements"][:4].values

    assert list(mass["component"].values) == ["Ca_K", "Fe_K", "Cu_K", "Zn_K"]
    assert mass.attrs["units"] == "µg/cm²"
    expected = np.where(mask, np.array(list(SAMPLE.values()))[:, None, None], np.nan)
    np.testing.assert_allclose(mass, expected, rtol=2e-3)
    np.testing.assert_allclose(
        result["mass/sigma"] / mass.values, result["elements/sigma"][:4] / fitted, rtol=1e-5
    )
    bases = [one["basis"] for one in mass.attrs["factors"].values()]
    assert bases == ["standard", "interpolated", "standard", "extrapolated"]


@pytest.mark.filterwarnings("ignore:.*count as equal")
def test_absorption_that_the_model_lacks_is_named_and_bridged(run_cpu, standard, tmp_path):
    info = tmp_path / "maps_standardinfo.txt"
    info.write_bytes(b"\ta note\r\nELEMENTS_IN_STANDARD: ca, Cu\r\nWEIGHT:   2.0, 0.3")
    workflow = steps(standard, MODEL | {"absorbers": []}, contents=info, step="no_air")
    with pytest.warns(XrfmapWarning, match="disagree with their cross-sections"):
        mass = run_cpu(film(SAMPLE), workflow)["mass"]
    assert float(mass.sel(component="Fe_K").mean()) == pytest.approx(1.5, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"contents": {"Ni": 1}}, "contains Ni, but its maps are Ca_K"),
        ({"contents": {"Fe": 1}}, "shows no Fe_K"),
        ({"contents": {"Ca": -1}}, "above 0"),
        ({"contents": "missing.txt"}, "missing.txt"),
        ({"step": "element"}, "did you mean 'elements'"),
        ({"step": "scaled"}, "holds no element maps"),
        ({"input": None}, "needs element maps"),
        ({"standard": "nowhere.zarr"}, "nowhere.zarr"),
    ],
)
def test_refusals(run_cpu, standard, keys, message):
    with pytest.raises(InputError, match=message):
        run_cpu(film(SAMPLE), steps(**{"standard": standard} | keys))


def test_both_must_be_normalised_alike(run_cpu, real_data, tmp_path):
    scan = real_data / "aps/axo_standard.h5"
    fe_peaks = (667.8, 667.7, 658.9, 664.2)
    own = {str(i): {"calibration": {"gain": 6.4 / at}} for i, at in enumerate(fe_peaks)}
    model = {"calibration": {"gain": 0.0096}, "detectors": own, "incident_energy": 10}
    fit = {
        "elements": ops.Fit(model=model | {"lines": "Si, Ar, Ca, Fe, Cu, La"}),
        "per_i0": ops.Normalize(["i0", "live_time"], input="elements"),
    }
    keys = {
        "standard": run_cpu(scan, fit).path,
        "contents": real_data / "aps/maps_standardinfo.txt",
    }
    with pytest.warns(XrfmapWarning, match="Si_K, Ar_K lie below"):  # the model has no air
        mass = run_cpu(scan, fit | {"mass": ops.Quantify(input="per_i0", **keys)})["mass"]
    calcium, iron, copper = (mass.sel(component=n).values for n in ("Ca_K", "Fe_K", "Cu_K"))
    # The film's brightest pixel of calcium is a speck.
    found = np.sort(calcium.ravel())[:-1].mean(), iron.mean(), copper.mean()
    np.testing.assert_allclose(found, [1.931, 0.504, 0.284], rtol=1e-5)
    with pytest.raises(InputError, match="by nothing, but the standard by i0 and live_time"):
        run_cpu(scan, fit | {"mass": ops.Quantify(input="elements", step="per_i0", **keys)})


class TestExposure:
    """The film has 1 µg/cm² of iron, and the sample 2."""

    ones = np.ones((10, 10))

    @pytest.fixture
    def quantified(self, run, tmp_path):
        def quantified(of_film, of_sample, times, speck=0, between=None, **keys):
            def scan(name, expected, scalers):
                scalers = {k: v if "__" in k else v * self.ones for k, v in scalers.items()}
                return rough.scan_file(tmp_path / name, rough.counted(expected), **scalers)

            expected = self.ones[..., None] * rough.rate({"Fe_K": 4000})
            dusty = expected.copy()
            dusty[3, 3] += rough.rate({"Fe_K": speck}, 0, scatter=0)
            steps = {"elements": ops.Fit(rough.model(["Fe_K"]), **keys)}
            steps |= (
                {"between": between.model_copy(update={"input": "elements"})} if between else {}
            )
            standard = run(scan("film.h5", dusty, of_film), steps).path
            mass = ops.Quantify(input=list(steps)[-1], standard=standard, contents={"Fe": 1})
            found = run(scan("scan.h5", 2 * times * expected, of_sample), steps | {"mass": mass})
            return float(found["mass"].mean())

        return quantified

    @pytest.mark.parametrize(
        ("of_film", "of_sample", "times"),
        [
            ({"live_time": 1}, {"live_time": 3}, 3),
            ({"live_time": 1, "i0": 50}, {"live_time": 3, "i0": 40}, 2.4),
            ({"live_time": 1, "i0": 5e4}, {"live_time": 3, "i0": 12e4}, 2.4),
            (
                {"live_time": 0.9, "real_time": 1, "i0": 5e4, "i0__units": "counts"},
                {"live_time": 0.6, "real_time": 1.2, "i0": 3e4, "i0__units": "counts"},
                1 / 3,
            ),
            ({"i0": 5, "i0__gain": 1e8}, {"i0": 1, "i0__gain": 1e7}, 2),
            ({"i0": 5, "i0__units": "nA"}, {"i0": 1e4, "i0__units": "pA"}, 2),
            (
                {"real_time": 2, "i0": 8e4, "i0__units": "counts"},
                {"real_time": 3, "i0": 2e4, "i0__units": "counts/s"},
                0.75,
            ),
            ({"dwell": 1, "dead_time_factor": 1}, {"dwell": 3, "dead_time_factor": 1.5}, 2),
        ],
        ids=["time", "a rate", "counted", "dead time", "gain", "units", "both kinds", "factor"],
    )
    def test_both_are_brought_to_one(self, quantified, of_film, of_sample, times):
        assert quantified(of_film, of_sample, times) == pytest.approx(2, rel=0.01)

    @pytest.mark.parametrize(
        "keys",
        [
            {"correct": False},
            {"between": ops.Normalize("i0")},
            {"between": ops.Normalize(["i0", "live_time"])},
            {"between": ops.Smooth(3)},
            {"between": ops.Bin(3, 4)},
        ],
    )
    def test_and_only_once(self, quantified, keys):
        found = quantified({"live_time": 1, "i0": 50}, {"live_time": 3, "i0": 40}, 2.4, **keys)
        assert found == pytest.approx(2, rel=0.01)

    @pytest.mark.parametrize(
        ("of_film", "of_sample", "cause"),
        [
            ({}, {"live_time": 1}, "only the sample has a time"),
            (
                {"i0": 9, "live_time": 1},
                {"i0": 0, "live_time": 1},
                "only the standard has an I0.*dead",
            ),
        ],
    )
    def test_one_without_is_refused(self, quantified, of_film, of_sample, cause):
        with pytest.raises(InputError, match=cause):
            quantified(of_film, of_sample, 1)

    @pytest.mark.parametrize("time", ["live_time", "real_time"])
    def test_a_time_that_jitters_does_not_make_a_counted_i0_a_rate(self, quantified, time):
        jitter = np.random.default_rng(0).normal(1, 1e-3, (10, 10))
        found = quantified({time: jitter, "i0": 5e5}, {time: 3 * jitter, "i0": 15e5}, 3)
        assert found == pytest.approx(2, rel=0.01)

    @pytest.mark.parametrize("diode", [0.8, 2.4], ids=["a rate", "counted"])
    def test_another_monitor_is_treated_as_i0(self, quantified, diode):
        scalers = {"live_time": 1, "diode": 1}, {"live_time": 3, "diode": diode}
        found = quantified(*scalers, 2.4, between=ops.Normalize("diode"))
        assert found == pytest.approx(2, rel=0.01)

    @pytest.mark.parametrize("before_the_fit", [False, True])
    def test_summed_pixels_hold_no_more_mass(self, run, tmp_path, before_the_fit):
        spectra, fit = rough.counted(rough.rate(), (10, 10)), ops.Fit(rough.model())
        scan = rough.scan_file(tmp_path / "scan.h5", spectra, live_time=self.ones)
        keys = {"standard": run(scan, {"a": fit}).path, "step": "a", "contents": {"Fe": 1}}
        first, second = (ops.Bin(2, 5), fit) if before_the_fit else (fit, ops.Bin(3, 4))
        steps = {"a": first, "b": second.model_copy(update={"input": "a"})}
        mass = run(scan, steps | {"mass": ops.Quantify(input="b", **keys)})["mass"]
        np.testing.assert_allclose(mass.sel(component="Fe_K"), 1, rtol=0.04)

    def test_an_i0_that_could_be_of_either_kind_is_named(self, quantified):
        with pytest.warns(XrfmapWarning, match="counted or a rate.*4 times off"):
            quantified({"live_time": 1, "i0": 10}, {"live_time": 4, "i0": 19}, 2)

    def test_a_speck_on_the_film_moves_nothing(self, quantified):
        found = quantified({"live_time": 1}, {"live_time": 1}, 1, speck=60000)
        assert found == pytest.approx(2, rel=0.005)
