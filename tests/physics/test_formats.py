import json

import numpy as np
import pytest
import xraylib

from xrfmap.errors import InputError
from xrfmap.physics.columns import design
from xrfmap.physics.formats.maps import standard_contents
from xrfmap.physics.model import Model
from xrfmap.physics.reading import load_model, model_keys, readings

PYXRF = json.dumps(
    {
        **{
            key: {"value": value, "min": 0, "max": 1e-3}
            for key, value in {
                "e_offset": 0.01,
                "e_linear": 0.0101,
                "fwhm_offset": 0.13,
                "fwhm_fanoprime": 0.00011,
                "coherent_sct_energy": 12.0,
                "compton_angle": 95.0,
                "Fe_kb1_ratio_adjust": 1.8,
                "Fe_ka1_delta_center": 0.004,
                "Fe_ka2_delta_center": 0.001,
                "Userpeak1_delta_center": -1.5,
            }.items()
        },
        "non_fitting_values": {
            "element_list": "Fe, Au_L, Fe_Ka1-Fe_Ka1, Userpeak1",
            "energy_bound_low": {"value": 1.5},
            "energy_bound_high": {"value": 13.5},
            "epsilon": 3.5,
            "escape_ratio": 0.005,
        },
    },
    indent=2,
)
PYMCA = """
[attenuators]
atmosphere = 1, Gas, 0.0012, 5.0, 1.0
window = 0, Be1, 1.848, 0.002, 1.0
kapton = 1, -, 0.0, 0.0, 1.0
BeamFilter0 = 1, Al1, 2.7, 0.1, 1.0
Matrix = 1, Fe2O3, 5.2, 0.01, 60.0, 30.0, 0, 90.0
Detector = 1, Ge1, 5.32, 0.5, 1.0
[peaks]
W = L1, L3
Fe = K, Ka, Kb
[fit]
energy = 16.0, 20.0, None
energyweight = 1.0, 1.0, 0.0
energyflag = 1, 0, 0
scatterflag = 1
escapeflag = 1
stripflag = 1
hypermetflag = 11
use_limit = 1
xmin = 200
xmax = 1432
[peakshape]
st_arearatio = 0.05
st_sloperatio = 0.5
lt_arearatio = 0.02
step_heightratio = 0.0001
[detector]
zero = -0.006
gain = 0.012
noise = 0.127
fano = 0.1
detele = Ge
[materials.Gas]
Comment = 100 % made up; density=1
CompoundList = N1, Noble
CompoundFraction = 3.0, 1.0
[materials.Noble]
CompoundList = Ar1
CompoundFraction = 1.0
"""
MAPS = """\
   note: this is a comment
ELEMENTS_TO_FIT: Si, K, Au_L
ELEMENTS_WITH_PILEUP: Si_K, Si_Si_Si, Au_L_K
CAL_OFFSET_[E_OFFSET]: -0.004
CAL_OFFSET_[E_OFFSET]_MAX: 0.5
CAL_SLOPE_[E_LINEAR]: 0.0095
FWHM_OFFSET: 0.5
FWHM_OFFSET: 0.097
FWHM_FANOPRIME: 0.000385
COHERENT_SCT_ENERGY: 13.0
    detector material: 0= Germanium, 1 = Si
DETECTOR_MATERIAL: 1
BE_WINDOW_THICKNESS: 25
MAX_ENERGY_TO_FIT: 14.0
MIN_ENERGY_TO_FIT: 1.0
KB_F_TAIL_OFFSET: 0.05
BRANCHING_RATIO_ADJUSTMENT_K: Si, 1., 1., 2.9, 1.
"""
TEXTS = {"pyxrf": PYXRF, "pymca": PYMCA, "maps": MAPS}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "model").write_bytes(text.encode(encoding))
        return load_model(tmp_path / "model")

    return load


def test_pyxrf(load):
    model, warnings = load(PYXRF)
    assert warnings == ()
    assert model.resolution.fano == pytest.approx(0.1)
    assert model.changed(resolution={}) == Model(
        calibration={"offset": 0.01, "gain": 0.0101},
        incident_energy=12,
        range=(1.5, 13.5),
        lines="Fe_K, Au_L",
        pileup="Fe_Ka1-Fe_Ka1",
        peaks={"Userpeak1": 3.5},
        escape=0.005,
        compton={"angle": 95},
        adjust={"Fe_Kb1": {"ratio": 1.8}, "Fe_Ka1": {"shift": 0.004}, "Fe_Ka2": {"shift": 0.004}},
    )
    iron = [design(model, 2048, pyxrf=pyxrf).matrix[:400, 0].sum() for pyxrf in (True, False)]
    assert iron == pytest.approx([0, 0.005], abs=3e-4)


def test_pymca(load):
    model, (warning,) = load(PYMCA)
    assert "stripflag" in warning
    assert "Fe_Ka, Fe_Kb" in warning
    assert model == Model(
        calibration={"offset": -0.006, "gain": 0.012},
        resolution={"noise": 0.127, "fano": 0.1},
        incident_energy=16,
        channels=(200, 1433),
        lines="Fe_K, W_L1, W_L3",
        shape={"tail": 0.05, "tail_slope": 0.5, "step": 1e-4},
        escape=True,
        sensor={"material": "Ge", "thickness": 0.5},
        absorbers=[{"material": {"N": 0.75, "Ar": 0.25}, "density": 0.0012, "thickness": 5}],
        beam_filters=[{"material": "Al", "density": 2.7, "thickness": 0.1}],
        matrix={"material": "Fe2O3", "density": 5.2, "thickness": 0.01}
        | {"incidence": 60, "takeoff": 30},
    )
    both, _ = load(PYMCA.replace("energyflag = 1, 0", "energyflag = 1, 1"))
    assert (both.beam, both.scatter) == (((16, 1), (20, 1)), (16,))
    assert load(PYMCA.replace("16.0, 20.0, None", "None"))[0].incident_energy is None


def test_maps(load):
    model, (warning,) = load(MAPS)
    assert "KB_F_TAIL_OFFSET; BRANCHING_RATIO_ADJUSTMENT_K" in warning
    assert (model.resolution.noise, model.resolution.fano) == pytest.approx((0.097, 0.358))
    assert model.changed(resolution={}) == Model(
        calibration={"offset": -0.004, "gain": 0.0095},
        incident_energy=13,
        range=(1, 14),
        lines="Si_K, K_K, Au_L",
        pileup="Si_K+K_K, Si_K+Si_K+Si_K, Au_L+K_K",
        absorbers=[{"material": "Be", "thickness": "25 um"}],
    )


def column(model, name):
    """Its keV and values, over the fit range."""
    found = design(model, 4096)
    energy = found.calibration.energy(np.arange(*found.channels))
    return energy, found.matrix[:, found.names.index(name)]


@pytest.mark.parametrize(
    ("matrix", "angle"),
    [
        ("1, Fe2O3, 5.2, 0.01, 80.0, 70.0, 0, 90.0", 150),
        ("1, Fe2O3, 5.2, 0.01, 45.0, 45.0, 1, 135.0", 135),
        ("0, MULTILAYER, 0.0, 0.0, 20.0, 40.0", 60),
        ("0, MULTILAYER, 0.0, 0.0, 90.0, -30.0, 0, 90.0", 60),
    ],
)
def test_pymca_scatters_by_the_angles_of_its_matrix(load, matrix, angle):
    text = PYMCA.replace("1, Fe2O3, 5.2, 0.01, 60.0, 30.0, 0, 90.0", matrix)
    centres = {name: kev for _, kev, name in design(load(text)[0], 2048).lines}
    assert centres["compton"] == pytest.approx(xraylib.ComptonEnergy(16, np.radians(angle)))


def test_a_right_angle_leaves_no_trace_in_the_recorded_model(load):
    assert "compton" not in model_keys(load(PYMCA)[0])


def test_pymca_means_what_it_computes(load):
    def changed(old, new):
        return load(PYMCA.replace(old, new))[0]

    assert changed("Fe2O3, 5.2, 0.01", "Fe2O3, 5.2, 0.0").matrix.thickness is None
    assert changed("Ge1, 5.32, 0.5", "Ge1, 2.66, 1.0").sensor.thickness == 0.5
    scattering = changed(
        "1.0, 1.0, 0.0\nenergyflag = 1, 0", "1, 0\nenergyscatter = 1, 1\nenergyflag = 1, 1"
    )
    assert (scattering.incident_energy, scattering.scatter) == (16, (16, 20))


def test_maps_widths_can_be_read_in_two_ways_and_other_files_in_one(tmp_path):
    for kind, text in TEXTS.items():
        (tmp_path / kind).write_text(text.replace("Si, K, Au_L", "Zn_Ka1"))
        assert readings(tmp_path / kind)[0][0] == load_model(tmp_path / kind)[0]
    assert [len(readings(tmp_path / kind)[0]) for kind in ("pyxrf", "pymca")] == [1, 1]
    for model, epsilon in zip(readings(tmp_path / "maps")[0], (3.58, 2.96), strict=True):
        energy, zinc = column(model, "Zn_Ka1")
        centre = zinc @ energy
        expected = (0.097 / 2.3548) ** 2 + centre * epsilon * 0.000385
        assert zinc @ (energy - centre) ** 2 == pytest.approx(expected, rel=1e-3)


def test_a_bare_symbol_means_k_lines_in_maps(load):
    text = MAPS.replace("Si, K, Au_L", "Ba, Ba_L, COMPTON_AMPLITUDE").replace("Si_K,", "Ba_Ba,")
    model, _ = load(text)
    assert (model.lines, model.pileup[0]) == (("Ba_K", "Ba_L"), "Ba_K+Ba_K")
    assert standard_contents("ELEMENTS_IN_STANDARD: La, Pb_L\nWEIGHT: 1, 2") == {
        "La_K": 1,
        "Pb_L": 2,
    }


@pytest.mark.parametrize("symbol", ["K", "Fe", "Zn"])
def test_the_step_of_maps_follows_the_sensors_attenuation(load, symbol):
    text = MAPS.replace("Si, K, Au_L", f"{symbol}_Ka1") + "STEP_OFFSET: 2e-4\nSTEP_LINEAR: 1e-5\n"
    model, (warning,) = load(text)
    assert "STEP" not in warning
    energy, values = column(model, f"{symbol}_Ka1")
    z = xraylib.SymbolToAtomicNumber(symbol)
    line = xraylib.LineEnergy(z, xraylib.KL3_LINE)
    # As in XRF-Maps: from silicon's f2, for a gram of the emitting element.
    wavelength = 12.398e-8 / line
    attenuation = 2 * 2.818e-13 * wavelength * abs(xraylib.Fii(14, line))
    attenuation *= 6.022e23 / xraylib.AtomicWeight(z)
    level = values[np.searchsorted(energy, 1.5)]
    gaussian = (values - level * (energy < line)).sum()
    expected = attenuation * (2e-4 + 1e-5 * line) * 0.0095 / line
    assert level / gaussian == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "old", "new", "named"),
    [
        ("maps", "MIN_E", "CUSTOM_ELEMENT_REGION: bragg 5.6 0.1\nMIN_E", "CUSTOM_ELEMENT_REGION"),
        ("maps", "MIN_E", "WIDTH_MULTIPLIER: Si, 1.5\nMIN_E", "WIDTH_MULTIPLIER"),
        ("maps", "MIN_E", "A_NEW_KEY: Si, 1.5\nMIN_E", "A_NEW_KEY"),
        ("maps", "MIN_E", "FIT_SNIP_WIDTH: 1\nMIN_E", "FIT_SNIP_WIDTH"),
        ("maps", "MIN_E", "F_TAIL_LINEAR: 0.001\nMIN_E", "F_TAIL_LINEAR"),
        ("pymca", "xmin", "fitweight = 0\nxmin", "fitweight"),
        ("pymca", "xmin", "linearfitflag = 0\nxmin", "linearfitflag"),
        ("pymca", "detele", "nthreshold = 1\ndetele", "nthreshold"),
        ("pymca", "60.0, 30.0", "60.0, -30.0", "seen from behind"),
        ("pyxrf", '"value": 0.0101,', '"value": 0.0101, "bound_type": "hi",', "of e_linear"),
    ],
)
def test_a_setting_that_changes_their_fit_but_not_ours_is_named(load, kind, old, new, named):
    assert named not in "".join(load(TEXTS[kind])[1])
    assert named in load(TEXTS[kind].replace(old, new))[1][0]


def test_settings_that_change_no_fit_are_not_named(load):
    idle = "VERSION: 5.0\nUS_IC: 26idc:3820:scaler1\nUS_AMP_SENS_NUM: 5\nGAMMA_LINEAR: 0.0\n"
    assert load(MAPS + idle)[1] == load(MAPS)[1]


@pytest.mark.parametrize("kind", TEXTS)
def test_the_way_a_file_was_saved_does_not_matter(load, kind):
    text = TEXTS[kind]
    expected = load(text)[0]
    padded = "\n\n" + "".join(f" \t{line}  \n" for line in text.splitlines())
    in_ev = text.replace("12.0", "12000").replace("16.0", "16000").replace("13.0", "13000")
    for variant in (text.replace("\n", "\r\n"), text.replace("\n", "\r"), padded, in_ev):
        assert load(variant)[0] == expected
    for encoding in ("utf-8-sig", "utf-16"):
        assert load(text, encoding)[0] == expected
    for case in (str.upper, str.lower):
        # Letter case is part of a chemical formula.
        recased = load(case(text).replace(case("Fe2O3"), "Fe2O3"))[0]
        np.testing.assert_array_equal(design(recased, 2048).matrix, design(expected, 2048).matrix)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "message"),
    [
        ("pyxrf", '"e_linear"', '"linear"', "'e_linear' is required"),
        ("pyxrf", "0.0101", '"fast"', "e_linear: 'fast' is not a number"),
        ("pyxrf", "0.0101,", "0.0101", r"line \d+: not valid JSON"),
        ("pyxrf", "Au_L", "Ua_L", "unknown element 'Ua'"),
        ("pymca", "gain = 0.012", "gain = 0,012", "gain in .detector. must be one number"),
        ("pymca", "gain = 0.012", "", "'gain' is required"),
        ("pymca", "xmin = 200", "xmin 200", r"line \d+: expected"),
        ("pymca", "CompoundList = Ar1", "CompoundList = Gas", "defined by itself"),
        ("maps", "0.0095", "0,0095", "'0,0095' is not a number"),
        ("maps", "COHERENT_SCT_ENERGY: 13.0", "", "COHERENT_SCT_ENERGY is required"),
    ],
)
def test_faults_are_named(load, kind, good, bad, message):
    with pytest.raises(InputError, match=message):
        load(TEXTS[kind].replace(good, bad))


@pytest.mark.parametrize(
    ("name", "groups", "channels"),
    [
        ("pyxrf/root.json", 6, (150, 1351)),
        ("pyxrf/xrf_parameter.json", 12, (100, 1281)),
        ("pyxrf/film_25000ev_all.json", 22, (139, 2650)),
        ("pymca/Steel.cfg", 13, (200, 1433)),
        ("chess/citrus_leaves_17p2keV_epics_1us_blc.cfg", 28, (240, 1651)),
        ("diamond/test_config.cfg", 3, (0, 1001)),
        ("aps/maps_fit_parameters_override.txt", 15, (105, 1156)),
    ],
)
def test_files_as_their_programs_saved_them(real_data, name, groups, channels):
    model, warnings = load_model(real_data / name)
    found = design(model, 4096)
    # The offset in root.json lies outside its bounds.
    assert len(warnings) == (not name.endswith(".json") or name == "pyxrf/root.json")
    assert (len(found.sensitivity), found.channels, found.warnings) == (groups, channels, ())
