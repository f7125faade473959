"""Files with one spectrum: each format, and tables as people and spreadsheets save them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xrfmap
from tests.formats.spectrum_files import ABSORPTION, FORMATS
from xrfmap.cli import main
from xrfmap.errors import InputError
from xrfmap.formats import xdi
from xrfmap.formats.spectra import holds_spectrum, read_measurement

CHANNELS = np.arange(400)
COUNTS = np.random.default_rng(0).poisson(60 + 3e4 * np.exp(-(((CHANNELS - 200) / 30) ** 2)))


@pytest.fixture
def read(tmp_path):
    def read(text, column=None):
        (path := tmp_path / "one.TXT").write_text(text, encoding="utf-8")
        assert holds_spectrum(path)
        return read_measurement(path, column)[0]

    return read


def typed(row, head="", channels=CHANNELS, marks=""):
    """A table with the format `row` of the channel `i`, energy `e` and count `c`."""
    rows = (row.format(i=i, e=0.01 * i, ev=10 * i, c=COUNTS[i]) for i in channels)
    return head + "\n".join(rows).translate(str.maketrans(*marks or ["", ""])) + "\n"


def terms(scale):
    return scale and pytest.approx((scale.offset, scale.gain, scale.quadratic), abs=1e-9)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_counts_scale_and_times(read, name):
    found = read(FORMATS[name])
    first = int(found.first_channel)
    assert found.counts[0].tolist() == [0, 5, 70, 9][first:]
    assert terms(found.calibrations[0].shifted(-first)) == (-0.01, 0.02, 0)
    assert (found.live_times[0], found.real_times[0]) == (9.5, 10)


@pytest.mark.parametrize("name", ["gsecars", "pixl"])
def test_each_detector_has_its_own_column_scale_and_times(tmp_path, name):
    (path := tmp_path / "two.mca").write_text(FORMATS[name])
    scan = xrfmap.open_scan(path, detectors=[1])
    spectrum = scan.spectrum(y=0, x=0)
    assert spectrum.values.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(spectrum["energy"], 0.03 * np.arange(4), atol=1e-9)
    assert spectrum.attrs["live_time"] == 8


def test_the_beam_is_read(read):
    assert read(FORMATS["gsecars"]).incident_energy == 11.8
    assert read(FORMATS["spx"]).tube == {"anode": "Mo", "voltage": 50}
    assert read(FORMATS["pixl"]).tube == {"anode": "Rh", "voltage": 28}
    assert read(FORMATS["pixl"].replace(": 45", ": Rh")).tube == {"anode": "Rh", "voltage": 28}


def test_pixl_live_time_counts_the_events_that_were_rejected(read):
    rates = "##TRIGGERS : 1000, 1000\n##EVENTS : 790, 500\n##OVERFLOWS : 10, 0\n#SPECTRUM"
    assert read(FORMATS["pixl"].replace("#SPECTRUM", rates)).live_times == pytest.approx([7.6, 4])


def test_spec_channels_that_were_binned(read):
    found = read("#@CHANN 16 4 9 2\n#@CALIB 0.1 0.01 0\n@A 1 2 3\n")
    assert found.counts.tolist() == [[1, 2, 3]]
    assert found.calibrations[0].energy([0, 2]) == pytest.approx([0.145, 0.185])


@pytest.mark.parametrize(
    "text",
    [
        typed("{e:.2f} {c}"),
        typed("{e:.2f} {c}", marks=".,"),
        typed("{e:.2f};{c}", "Energie;Impulse\n", marks=".,"),
        typed("{e:.3f};{c:,}", marks=(".,", ",.")),
        typed('"{e:.2f}","{c}"', '"keV","counts"\n'),
        typed('{e:.2f},"{c:,}"', "Sample 7, spot 2\n\nkeV,counts\n"),
        typed("{e:.2f}\t{c:_}", marks=("_", "\N{NARROW NO-BREAK SPACE}")),
        typed("{e:.2f};{c:_}", marks="_'"),
        typed("{ev:,}\t{c:,}", "Energy (eV)\tCounts\n"),
        typed("{ev} {c:.6e}"),
        typed("{e:.2f},{c}", "energy,counts\n-,-\n"),
        typed("{e:.2f},{c}", marks=("0.", "\uff10\uff0e")),
        typed(",{e:.2f},{c},,a note\n,,"),
        typed("{e:.2f},{c}", channels=CHANNELS[::-1]),
        typed("{e:.2f},{c}") + "Total,12345\n",
        typed("{c},{e:.2f}", "counts,energy\n"),
        typed("{i},{e:.2f},{c}"),
        typed("{i}  {c}  {e:.2f}  7", "#S 1\n#N 4\n#L channel  counts  energy  fit\n"),
    ],
    ids=lambda text: repr(text[-24:]),
)
def test_a_table_with_energies_however_it_was_typed(read, text):
    found = read(text)
    assert found.counts.tolist() == [COUNTS.tolist()]
    assert terms(found.calibrations[0]) == (0, 0.01, 0)


@pytest.mark.parametrize(
    "text",
    [
        typed("{c}", "counts\n"),
        typed("{c}\n"),
        typed("{c:,}"),
        typed("{c:,}", marks=",."),
        typed("{c:_}", marks="_ "),
        typed("{c:.1f}", "Impulse\n", marks=".,"),
        typed("{i},{c}"),
        typed("{i};{c:,}", marks=",."),
    ],
    ids=lambda text: repr(text[800:824]),
)
def test_a_table_without_energies_however_it_was_typed(read, text):
    found = read(text)
    assert found.counts.tolist() == [COUNTS.tolist()]
    assert not any(found.calibrations)


def test_counts_stay_in_their_channels_if_the_first_is_above_0(read):
    for row in ("{i},{c}", "{i},{e:.2f},{c}"):
        found = read(typed(row, channels=CHANNELS[150:]))
        assert (found.first_channel, found.counts.tolist()) == (150, [COUNTS[150:].tolist()])
    assert terms(found.calibrations[0]) == (1.5, 0.01, 0)


def test_rounded_and_curved_energies(read):
    for energies, digits in ((0.01193 * CHANNELS, 2), (0.01 * CHANNELS + 1e-6 * CHANNELS**2, 5)):
        found = read("\n".join(f"{e:.{digits}f} 7" for e in energies))
        np.testing.assert_allclose(found.calibrations[0].energy(CHANNELS), energies, atol=1e-3)


def test_several_columns_of_counts_are_detectors_or_must_be_chosen(read):
    assert len(read(typed("{e:.2f},{c},{c}", "keV,det1,det2\n")).counts) == 2
    text = typed("{e:.2f},7,{c}", "keV,glass,steel\n")
    with pytest.raises(InputError, match=r"several \(glass, steel\).*--dataset"):
        read(text)
    assert read(text, "Steel").counts.tolist() == read(text, "3").counts.tolist() == [[*COUNTS]]


@pytest.mark.parametrize("row", ["{c}", "{i},{c}", "{e:.2f},{c}", "{e:.2f};{c}", "{ev} {c}"])
@pytest.mark.parametrize("count", ["", "n/a", "#DIV/0!", "NaN", "17l"])
@pytest.mark.parametrize("line", [1, 120, 400])
def test_a_row_without_a_count_is_named(read, row, count, line):
    lines = typed(row).split("\n")
    lines[line - 1] = row.format(i=line - 1, e=(line - 1) / 100, ev=10 * (line - 1), c=count)
    if not lines[line - 1] and line != 120:
        lines[line - 1] = "-"
    with pytest.raises(InputError, match=rf"line {line}\b"):
        read("\n".join(lines))


@pytest.mark.parametrize("row", ["{i},{c}", "{e:.2f},{c}", "{e:.4f} {c}", "{ev};{c}"])
@pytest.mark.parametrize("channels", [np.delete(CHANNELS, 200), np.insert(CHANNELS, 200, 199)])
def test_a_lost_or_repeated_row_is_named(read, row, channels):
    with pytest.raises(InputError, match=r"line 201: .* even steps"):
        read(typed(row, channels=channels))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a column of counts"),
        (typed("{e:.2f},"), "it has no counts"),
        (typed("{i},{c}", "channel,counts\nca. "), "line 2: 'ca. 0,.*' is not a row"),
        ("0;1,234\n1;2,345\n2;1,100\n", "line 1: '1,234' may be 1234 or 1.234"),
        ("0;1.5\n1;2,5\n2;3.5\n", "line 2: '2,5' has another decimal mark"),
        ("$DATA:\n0 9\n1 2 3\n", "a count for each"),
        ("$DATA:\n0 1\n1 x\n", "line 3: 'x' is not a number"),
        ("@A 1 2\n@A 3 4\n", "2 spectra"),
        ("@A 1 2\n3 4\\\n5 6\n", "must end in a backslash"),
        (FORMATS["spec"].replace("70", ""), "calls for 3 counts, but there are 2"),
        (FORMATS["emsa"].replace("70.0,", ""), "call for 4 numbers .* but there are 3"),
        (FORMATS["emsa"].replace(": EDS", ": ELS"), "no spectrum of X-rays"),
        (FORMATS["gsecars"].replace("70 3\n", ""), "3 rows of counts, but CHANNELS is 4"),
        (FORMATS["gsecars"].replace("70 3", "70"), "line 13 has 1 counts, but ELEMENTS is 2"),
        (FORMATS["amptek"].partition("9\n<<END")[0], "no counts between"),
        (FORMATS["spx"][:-20], "damaged or cut short"),
        (FORMATS["spx"].replace("?>", '?><!DOCTYPE a [<!ENTITY b "1">]>'), "DOCTYPE"),
    ],
    ids=lambda value: value[-20:],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(InputError, match=f"one.TXT: .*{message}"):
        read(text)


def test_columns_under_a_spec_header_are_one_spectrum(tmp_path):
    (path := tmp_path / "a.dat").write_text(typed("{i} {c}", "#F a\n#S 1\n#L Channel  Counts\n"))
    assert xrfmap.open_scan(path).spectrum(y=0, x=0).values.tolist() == COUNTS.tolist()


def test_a_map_with_such_a_name_is_still_a_map(tmp_path):
    with (tmp_path / "scan.dat").open("wb") as file:
        np.save(file, np.ones((2, 2, 8)))
    assert not holds_spectrum(tmp_path / "scan.dat")


def test_mu_is_computed_from_the_intensities(tmp_path):
    (path := tmp_path / "a.xdi").write_text(ABSORPTION)
    found = xdi.read_absorption(path)
    assert (found.element, found.edge, list(found.mu)) == ("Fe", "K", ["mutrans", "mufluor"])
    np.testing.assert_allclose(found.energies, [7.1, 7.11, 7.12])
    np.testing.assert_allclose(found.mu["mutrans"], np.log([2, 4, 5]))
    np.testing.assert_allclose(found.mu["mufluor"], [0.01, 0.02, 0.03])


@pytest.mark.parametrize("name", ["a.xdi", "a.dat"])
def test_an_absorption_spectrum_is_described_but_not_fitted(tmp_path, capsys, name):
    (path := tmp_path / name).write_text(ABSORPTION)
    for call in (xrfmap.calibrate, lambda path: xrfmap.fit(path, tmp_path / "out.zarr")):
        with pytest.raises(InputError, match="is an absorption spectrum"):
            call(path)
    with pytest.raises(SystemExit, match="0"):
        main(["info", str(path)])
    assert "3 from 7.1 to 7.12 keV" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "shape", "gain", "live_time"),
    [
        ("bruker/steel.msa", (1, 4096), 0.009999, 119.973),
        ("bruker/acrylic.spx", (1, 4096), 0.010001, 300.294),
        ("glasses/BCR-2G.msa", (1, 4096), 0.0100493, 13958),
        ("larch/srm1832.mca", (4, 2048), 0.01463264, 77.401505),
        ("larch/xrf_spectra.mca", (1, 2048), 0.013900329, 1.7931432),
    ],
)
def test_measured_files(real_data, name, shape, gain, live_time):
    found = read_measurement(real_data / name)[0]
    assert found.counts.shape == shape
    assert (found.calibrations[-1].gain, found.live_times[-1]) == pytest.approx((gain, live_time))


def test_measured_references_have_their_edge_at_that_of_iron(real_data):
    paths = [*real_data.glob("xanes/*.xdi"), real_data / "xanes/fe_references.nor"]
    references = [xdi.read_absorption(path) for path in paths]
    assert [len(found.mu) for found in references] == [1, 1, 1, 9]
    for found in references:
        for mu in found.mu.values():
            assert 7.109 < found.energies[np.gradient(mu, found.energies).argmax()] < 7.131


def test_mutated_files_give_values_or_a_refusal(tmp_path):
    command = [sys.executable, "-m", "tests.formats.fuzz_spectra", tmp_path, "400"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr


def test_the_number_of_channels_on_the_first_line_is_no_count(read):
    found = read(typed("{c}", "256\n", range(256)))
    assert found.counts[0].tolist() == COUNTS[:256].tolist()


def test_a_first_zero_that_may_be_a_heading_is_refused_until_there_is_one(read):
    with pytest.raises(InputError, match="heading that pandas writes"):
        read(typed("{c}", "0\n", range(256)))
    found = read(typed("{c}", "counts\n0\n", range(256)))
    assert found.counts[0].tolist() == [0, *COUNTS[:256]]
