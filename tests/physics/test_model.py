import subprocess
import sys

import pytest
import xraylib
from hypothesis import given
from hypothesis import strategies as st

from xrfmap.errors import InputError
from xrfmap.physics.groups import FAMILIES, SIEGBAHN, SYMBOLS
from xrfmap.physics.model import Model
from xrfmap.physics.reading import load_model, save_model

PLAIN = """\
calibration: {offset: 0.013, gain: 0.010168, quadratic: 0}
resolution: {noise: 0.12, fano: 0.114}
incident_energy: 12.0
range: [1.5, 12.8]
lines: [Si_K, Cr_K, Cu_K, Au_L]
"""


def loaded(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "any name"
    path.write_bytes(text.encode(encoding))
    return load_model(path)[0]


def test_names_agree_with_xraylib():
    assert [xraylib.AtomicNumberToSymbol(z) for z in range(1, 99)] == SYMBOLS
    for name, iupac in SIEGBAHN.items():
        theirs = "LH" if name == "Ln" else name.upper()
        assert getattr(xraylib, f"{theirs}_LINE") == getattr(xraylib, f"{iupac}_LINE")


def test_checking_a_model_loads_no_heavy_library():
    code = "import sys, xrfmap.physics.model as m; m.Model(lines='Fe'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "xraylib"} & set(modules)


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        ("incident_energy: 12.0", "Incident Energy: 12000"),
        ("12.0", "12 keV"),
        ("12.0", "'12000eV'"),
        ("[1.5, 12.8]", "[1500, 12800]"),
        ("offset: 0.013, gain: 0.010168", "OFFSET: 13, Gain: 10.168"),
        ("gain: 0.010168", "gain: 10.168 eV"),
        ("gain: 0.010168", "gain: 10168e-6"),
        ("noise: 0.12", "noise: 120"),
        ("[Si_K, Cr_K, Cu_K, Au_L]", "[si, CR_k, Cu-K, au l, Si_K]"),
        ("[Si_K, Cr_K, Cu_K, Au_L]", "Si, Cr, Cu, Au"),
        ("\n", "  \r\n"),
    ],
)
def test_ordinary_spellings_give_the_same_model(tmp_path, plain, typed):
    assert loaded(tmp_path, PLAIN.replace(plain, typed)) == loaded(tmp_path, PLAIN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks(tmp_path, encoding):
    assert loaded(tmp_path, PLAIN, encoding) == loaded(tmp_path, PLAIN)


@pytest.mark.parametrize(
    ("plain", "typed", "message"),
    [
        ("resolution", "resolutoin", "did you mean 'resolution'"),
        ("Cr_K", "Xx_K", "unknown element 'Xx'"),
        ("Cr_K", "Cr_Q", "unknown family of lines 'Q'"),
        ("gain: 0.010168", "gain: 0", "calibration: gain: it should be greater than 0"),
        ("gain: 0.010168", "gain: .nan", "gain"),
        ("[1.5, 12.8]", "[12.8, 1.5]", "from low to high"),
        ("12.0", "12 MeV", "unknown unit 'MeV'"),
        ("range:", "channels: [1, 90]\nrange:", "'range' or 'channels', not both"),
        ("range:", "tube: {anode: Rh, voltage: 40}\nrange:", "'incident_energy' or 'tube'"),
        ("range:", "pileup: [Fe]\nrange:", "not a sum"),
        ("range:", "adjust: {Fe: {ratio: 2}}\nrange:", "whole shell"),
        ("range:", "peaks: {elastic: 3}\nrange:", "taken by another column"),
        ("lines: [Si_K, Cr_K, Cu_K, Au_L]", "", "'lines' is required"),
    ],
)
def test_mistakes_are_named(tmp_path, plain, typed, message):
    with pytest.raises(InputError, match=f"any name: .*{message}"):
        loaded(tmp_path, PLAIN.replace(plain, typed))


groups = st.builds("{}_{}".format, st.sampled_from(SYMBOLS), st.sampled_from(list(FAMILIES)))


@given(
    lines=st.lists(groups, max_size=5),
    pileup=st.lists(st.builds("{}+{}".format, groups, groups), max_size=2),
    gain=st.floats(1e-4, 0.9),
    energy=st.floats(1, 200),
    escape=st.booleans() | st.floats(1e-3, 0.1),
    name=st.text("01aN o:#", min_size=1).map(str.strip).filter(bool),
)
def test_a_saved_model_reads_back_equal(
    tmp_path_factory, lines, pileup, gain, energy, escape, name
):
    model = Model(
        lines=lines,
        pileup=pileup,
        calibration={"gain": gain},
        incident_energy=energy,
        escape=escape,
        detectors={name: {"resolution": {"noise": 0.2}}},
        absorbers=[{"material": {"N": 0.8, "O": 0.2}, "thickness": "5 mm", "density": 1e-3}],
    )
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    save_model(model, path, comment="from a\nfile: named [oddly]")
    assert load_model(path) == (model, ())
    assert model.absorbers[0].thickness == 0.5
