import numpy as np
import pytest
import xraylib
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import erfc

from tests.physics.spectra import lines_of
from xrfmap.errors import InputError
from xrfmap.fields import Calibration, Detector
from xrfmap.physics.columns import design
from xrfmap.physics.excitation import beam_of
from xrfmap.physics.model import Model

ENERGY = 0.01 * np.arange(2048)


def model(lines="Fe", **keys):
    usual = {"calibration": {"gain": 0.01}, "incident_energy": 16, "channels": (0, 2048)}
    return Model(lines=lines, **usual | keys)


def column(lines="Fe", **keys):
    return design(model(lines, **keys), 2048).matrix[:, 0]


def area(values, low, high):
    return values[(low <= ENERGY) & (high > ENERGY)].sum()


def kb_to_ka(**keys):
    values = column(**keys)
    return area(values, 6.74, 8) / area(values, 6, 6.74)


def sigma(energy):
    return np.sqrt((0.12 / 2.354820045) ** 2 + 0.00385 * 0.114 * energy)


@pytest.mark.parametrize(("name", "beam"), [("Fe_K", 16), ("Pb_L", 14), ("Pb_L", 18), ("Au_M", 16)])
def test_a_group_is_xraylibs_lines_with_the_cascade(name, beam):
    expected = sum(
        share * np.exp(-0.5 * ((ENERGY - at) / sigma(at)) ** 2) / sigma(at)
        for at, share in zip(*lines_of(name, beam), strict=True)
    )
    found = column(name, incident_energy=beam)
    np.testing.assert_allclose(found, expected / expected.sum(), atol=2e-3 * found.max())


@given(st.floats(0, 0.3), st.floats(0.02, 1), st.floats(0, 0.1), st.floats(0, 0.01))
def test_tails_and_step_are_pymcas_hypermet(tail, slope, long_tail, step):
    width, distance = sigma(8.0), ENERGY - 8.0
    height = 1 / (width * np.sqrt(2 * np.pi))
    expected = height * np.exp(-0.5 * (distance / width) ** 2)
    expected += step * height * erfc(distance / (np.sqrt(2) * width)) / 2
    for ratio, b in ((tail, slope), (long_tail, 5.0)):
        decay = np.exp(np.minimum(distance / b + width**2 / (2 * b**2), 600))
        expected += ratio / (2 * b) * decay * erfc((distance / width + width / b) / np.sqrt(2))
    shape = {"tail": tail, "tail_slope": slope, "long_tail": long_tail, "long_tail_slope": 5}
    found = column([], peaks={"mine": 8.0}, shape=shape | {"step": step})
    np.testing.assert_allclose(found, expected / expected.sum(), atol=1e-12)


def test_escape_from_silicon_is_pymcas():
    values = column("Fe_Ka", escape=True)
    assert area(values, 4.3, 5) / area(values, 6, 7) == pytest.approx(0.00313, rel=0.05)
    assert ENERGY[values[:550].argmax()] == pytest.approx(4.66)
    assert area(column("Fe_Ka", escape=0.01), 4.3, 5) == pytest.approx(0.01, rel=1e-3)


def test_escape_from_germanium_begins_at_its_edge():
    germanium = {"escape": True, "sensor": {"material": "ge"}}
    assert area(column("Zn_K", **germanium), 0, 8) < 1e-9
    values = column("Rb_Ka", **germanium)
    assert 0.1 < area(values, 13.38 - 9.88 - 0.3, 13.38 - 9.88 + 0.3) < 0.15
    assert 0.01 < area(values, 13.38 - 10.98 - 0.3, 13.38 - 10.98 + 0.3) < 0.03


def test_scatter_peaks_and_their_escape_lie_where_compton_says():
    found = design(model(compton={"angle": 135, "tail": 0}, escape=True), 2048)
    assert found.names == ("Fe_K", "elastic", "compton")
    shifted = xraylib.ComptonEnergy(16, np.radians(135))
    np.testing.assert_allclose(ENERGY[found.matrix.argmax(axis=0)], [6.4, 16, shifted], atol=0.006)
    assert ENERGY[found.matrix[:1400, 2].argmax()] == pytest.approx(shifted - 1.74, abs=0.006)


def test_pileup_lies_at_the_sum():
    found = design(model(pileup=["Fe+Cr", "fe_ka1-Fe_Ka1"]), 2048)
    assert found.names[1:3] == ("Fe_K+Cr_K", "Fe_Ka1-Fe_Ka1")
    np.testing.assert_allclose(ENERGY[found.matrix.argmax(axis=0)][1:3], [11.81, 12.81])


def test_absorption_follows_beer_lambert():
    def mu(element, line):
        return xraylib.CS_Total(element, xraylib.LineEnergy(26, line))

    plain, lines = kb_to_ka(), (xraylib.KA_LINE, xraylib.KB1_LINE)
    foil = np.exp([-mu(13, line) * xraylib.ElementDensity(13) * 0.01 for line in lines])
    found = kb_to_ka(absorbers=[{"material": "al", "thickness": "100 um"}])
    assert found / plain == pytest.approx(foil[1] / foil[0], rel=2e-3)
    stopped = -np.expm1([-mu(14, line) * xraylib.ElementDensity(14) * 0.002 for line in lines])
    found = kb_to_ka(sensor={"thickness": 0.002})
    assert found / plain == pytest.approx(stopped[1] / stopped[0], rel=2e-3)
    depth = [1 / (xraylib.CS_Total(26, 16) + mu(26, line) * 2) for line in lines]
    found = kb_to_ka(matrix={"material": "Fe", "incidence": 90, "takeoff": 30})
    assert found / plain == pytest.approx(depth[1] / depth[0], rel=2e-3)
    thin = kb_to_ka(matrix={"material": "Fe", "thickness": "1 nm"})
    assert thin == pytest.approx(plain, rel=1e-4)


def test_parts_of_a_shell_add_up_and_can_be_adjusted():
    found = design(model("Fe_K, Fe_Ka, Fe_Kb"), 2048)
    shares = np.array([found.sensitivity[name] for name in ("Fe_Ka", "Fe_Kb")])
    np.testing.assert_allclose(
        found.matrix[:, 1:3] @ shares / shares.sum(), found.matrix[:, 0], atol=1e-6
    )
    assert shares.sum() == pytest.approx(xraylib.CS_FluorShell_Kissel(26, 0, 16), rel=1e-4)
    assert "Fe_K, Fe_Ka and Fe_Kb cannot be told apart" in found.warnings[0]
    assert kb_to_ka(adjust={"Fe_Kb": {"ratio": 1.5}}) == pytest.approx(1.5 * kb_to_ka(), rel=1e-4)


def test_a_tube_excites_with_its_continuum_and_scatters_its_lines():
    tube = {
        "incident_energy": None,
        "tube": {"anode": "rh", "voltage": 40},
        "channels": (100, 4096),
    }
    found = design(model("Fe, Sn_K, Ba_K, Gd_K", **tube), 4096)
    assert found.names == ("Fe_K", "Sn_K", "Ba_K", "elastic", "compton", "elastic_L")
    assert "Gd_K (edge at 50.239 keV)" in found.warnings[0]
    peaks = dict(zip(found.names, 1 + 0.01 * found.matrix.argmax(axis=0), strict=True))
    assert (peaks["elastic"], peaks["elastic_L"]) == pytest.approx((20.17, 2.7), abs=0.015)

    def mean_energy(**keys):
        beam = beam_of(model(**tube | keys), None)
        return beam.energies @ beam.photons

    assert mean_energy(beam_filters=[{"material": "Al", "thickness": "1 mm"}]) > 20 > mean_energy()


def test_lines_that_cannot_show_are_left_out_and_named():
    found = design(model("Al, Fe, Mo, Ca_M", channels=None, range=(3, 12)), 2048)
    assert found.names == ("Fe_K",)
    assert "16 keV cannot excite them: Mo_K (edge at 20.000 keV), Ca_M" in found.warnings[0]
    assert found.warnings[1].endswith("Al_K (1.49 keV)")


@pytest.mark.parametrize(("name", "z", "shell"), [("Fe_K", 26, "K"), ("Pt_L", 78, "L3")])
def test_a_group_is_fitted_all_through_its_edge(name, z, shell):
    edge = xraylib.EdgeEnergy(z, getattr(xraylib, f"{shell}_SHELL"))
    above = column(f"{name}, Ca", incident_energy=edge + 0.05)
    for step in (-0.1, -0.02, -1e-4, 0, 1e-6, 1e-4, 1e-3, 0.01):
        found = design(model(f"{name}, Ca", incident_energy=edge + step), 2048)
        assert (found.names[0], found.warnings) == (name, ())
        np.testing.assert_allclose(found.matrix[:, 0], above, atol=1e-6)
        assert list(found.sensitivity) == [name] * (step > 0) + ["Ca_K"]


def test_a_group_is_left_out_further_below_its_edge_and_by_pyxrf():
    assert design(model("Fe, Ca", incident_energy=7.0), 2048).names[0] == "Ca_K"
    assert design(model("Fe, Ca", incident_energy=7.1), 2048, pyxrf=True).names[0] == "Ca_K"


def test_arsenic_and_lead_differ_only_by_their_second_lines():
    assert design(model("As, Pb"), 2048).warnings == ()
    assert (
        design(model("Fe, As, Pb", channels=(950, 1100)), 2048)
        .warnings[-1]
        .startswith("As_K and Pb_L cannot be told apart")
    )


def test_the_model_overrides_the_file_and_a_detector_the_model():
    def peak(one, **keys):
        found = design(one, 2048, **keys)
        return found.channels[0] + found.matrix[:, 0].argmax()

    file = Calibration(0, 0.02)
    bare = Model(lines="Fe", incident_energy=12)
    assert peak(bare, calibration=file) == 320
    assert peak(bare, calibration=file, detector=Detector("a", Calibration(0, 0.04))) == 160
    own = model(detectors={"b": {"calibration": {"gain": 0.008}}})
    assert peak(own, calibration=file, detector=Detector("a", Calibration(0, 0.04))) == 640
    assert peak(own, calibration=file, detector=Detector("b")) == 800
    assert "compton" in design(model(incident_energy=None), 2048, incident_energy=12).names
    assert "energy is not known" in design(model(incident_energy=None), 2048).warnings[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"calibration": None}, "neither the model nor the input has an energy calibration"),
        ({"channels": None, "range": (30, 40)}, "holds 0 of the spectrum's 2048 channels"),
        ({"incident_energy": 5}, "no lines to fit.*Fe_K"),
        ({"calibration": {"gain": 0.01, "quadratic": -2.7e-6}}, "energy falls"),
        ({"absorbers": [{"material": "Kaptn", "thickness": 1}]}, "did you mean 'kapton'"),
        ({"absorbers": [{"material": "SiO2", "thickness": 1}]}, "density of SiO2"),
        ({"beam_filters": [{"material": "Pb", "thickness": 50}]}, "thicknesses are in cm"),
    ],
)
def test_impossible_models_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        design(model(**keys), 2048)
