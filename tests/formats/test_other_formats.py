"""Maps in EPICS .mda, SPEC, Bruker and EDAX files."""

import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.formats.mda_files import fly_scan, scan, step_scan, write_mda
from tests.reading import by_detector, counts, opened, snaked, summed
from xrfmap.api.batch import list_batch
from xrfmap.errors import InputError, RunError
from xrfmap.fields import Calibration

SPECTRA, I0, LIVE = counts(2, 3, 4, 20), counts(3, 4, seed=1), counts(2, 3, 4, seed=2) / 128


def first(values, measured):
    """A copy with NaN after the first `measured` pixels."""
    kept = (np.arange(12) < measured).reshape(3, 4, *[1] * (values.ndim - 3 > 0))
    return np.where(kept, values, np.nan)


@pytest.mark.parametrize("measured", [12, 8, 6])
def test_a_step_scan(tmp_path, measured):
    source = opened(step_scan(tmp_path / "a.mda", SPECTRA, I0, LIVE, measured))
    assert_array_equal(by_detector(source), first(SPECTRA, measured))
    assert_array_equal(summed(source.scaler("i0")), first(I0, measured))
    assert_array_equal(by_detector(source.scaler("live_time")), first(LIVE, measured))
    field = source.field
    assert [d.calibration for d in field.detectors] == [
        Calibration(0, 0.01),
        Calibration(0.1, 0.01),
    ]
    assert field.incident_energy == 12.5
    assert (field.coords["x"].values.tolist(), field.coords["x"].units) == ([0, 0.5, 1, 1.5], "mm")
    if measured >= 8:
        assert_allclose(field.coords["y"].values, [2, 2.25, 2.5])


def test_a_line_of_spectra_in_an_mda_file(tmp_path):
    pixels = [scan(1, 20, (), {"mca1.VAL": spectrum}) for spectrum in SPECTRA[0, 0]]
    path = write_mda(tmp_path / "a.mda", (4, 20), scan(2, 4, {"m1": range(4)}, (), pixels))
    assert_array_equal(summed(opened(path)), SPECTRA[0, :1])


def test_mda_files_that_are_no_maps(tmp_path):
    with pytest.raises(InputError, match=r"fly scan.*--scalers"):
        opened(fly_scan(tmp_path / "a.mda", I0, LIVE[0]))
    path = step_scan(tmp_path / "b.mda", SPECTRA, I0, LIVE)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(InputError, match="truncated"):
        opened(path)


def test_damaged_mda_files_give_values_or_an_error(tmp_path):
    files = [step_scan(tmp_path / "a", SPECTRA, I0, LIVE), fly_scan(tmp_path / "b", I0, LIVE[0])]
    fuzzer = Path(__file__).with_name("fuzz_mda.py")
    subprocess.run([sys.executable, fuzzer, tmp_path, "150", *files], check=True, timeout=120)


def mesh(number=1, points=12, snake=False, channels="20 0 19 1", spectra=SPECTRA):
    order = snaked(np.arange(12).reshape(3, 4)) if snake else np.arange(12)
    lines = [f"#S {number}  mesh  samx 0 1.5 3  samy 2 2.5 2  0.5", "#P0 0 2 12.5", "#@MCA %16C"]
    lines += [
        f"#@CHANN {channels}",
        "#@CALIB 0.1 0.01 0",
        "#N 4",
        "#L samx  samy  Monitor  Seconds",
    ]
    for y, x in (divmod(index, 4) for index in order[:points]):
        for spectrum in spectra[:, y, x].astype(str):
            lines += [f"@A {' '.join(spectrum[:16])}\\", f" {' '.join(spectrum[16:])}"]
        lines.append(f"{x / 2} {2 + y / 4} {I0[y, x]} {LIVE[0, y, x]}")
    return "\n".join(lines) + "\n\n"


def spec_file(path, *scans):
    path.write_text("#F a.dat\n#E 1\n#O0 samx  samy  Energy\n\n" + "".join(scans))
    return path


@pytest.mark.parametrize(("points", "snake"), [(12, False), (12, True), (7, False)])
def test_a_spec_mesh(tmp_path, points, snake):
    count = "#S 1  ascan  samx 0 1 1 1\n#N 2\n#L samx  Monitor\n0 5\n1 6\n\n"
    source = opened(spec_file(tmp_path / "a.dat", count, mesh(2, points, snake)))
    assert_array_equal(by_detector(source), first(SPECTRA, points))
    assert_array_equal(summed(source.scaler("i0")), first(I0, points))
    assert_array_equal(summed(source.scaler("real_time")), first(LIVE[0], points))
    assert (source.field.calibration, source.field.incident_energy) == (
        Calibration(0.1, 0.01),
        12.5,
    )
    assert_allclose(source.field.coords["y"].values, [2, 2.25, 2.5])


def test_spec_channels_count_from_zero(tmp_path):
    source = opened(spec_file(tmp_path / "a.dat", mesh(channels="64 11 50 2")))
    assert_array_equal(by_detector(source), SPECTRA)
    assert source.field.attrs["first_channel"] == 5
    # The first stored value is the sum of the channels 11 and 12.
    assert source.field.calibration.energy([0, 1]) == pytest.approx([0.215, 0.235])


def test_one_of_several_spec_scans(tmp_path):
    path = spec_file(tmp_path / "a.dat", mesh(1), mesh(2, spectra=SPECTRA[:1]))
    with pytest.raises(InputError, match=r"several scans(.|\n)*/2\.1"):
        opened(path)
    assert_array_equal(summed(opened(f"{path}::2")), SPECTRA[0])


@pytest.mark.parametrize("lost", [np.s_[22:24], np.s_[26:27], np.s_[22:27], np.s_[23:24]])
def test_a_spec_scan_that_has_lost_lines_is_never_shifted(tmp_path, lost):
    lines = mesh().splitlines(keepends=True)
    del lines[lost]
    with pytest.raises((InputError, RunError), match=r"lost|channels"):
        summed(opened(spec_file(tmp_path / "a.dat", *lines)))


def edax(path, cube):
    ny, nx, channels = cube.shape
    header = struct.pack("<16s8i", b"MAPSPECTRA_DATA", 1001, ny * nx, nx, ny, channels, 2, 1068, 1)
    path.write_bytes(header.ljust(1068, b"\0") + cube.astype("<u2").tobytes())
    return path


def test_an_edax_map(tmp_path):
    source = opened(edax(tmp_path / "a.spd", SPECTRA[0]))
    assert_array_equal(summed(source), SPECTRA[0])
    assert source.field.calibration is None


def test_a_bruker_map_whose_last_frame_was_cut_short(real_data):
    from rsciio.bruker import file_reader

    path = real_data / "bruker/electron_beam_map.bcf"
    source = opened(path)
    cube = by_detector(source, (40, 100))[0]
    assert_array_equal(cube, file_reader(path, select_type="spectrum_image")[0]["data"])
    assert source.field.dtype == np.uint16
    assert source.field.calibration == Calibration(-0.472397235, 0.010001)
    assert source.field.coords["x"].values[1] == pytest.approx(8.7368, rel=1e-4)
    seconds = by_detector(source.scaler("real_time"), (75, 100))[0]
    rate = cube.sum(axis=2) / seconds
    assert seconds.sum() == pytest.approx(1.088)
    assert rate[:20].mean() == pytest.approx(rate[21:].mean(), rel=0.03)


@pytest.mark.parametrize(
    ("module", "extra"), [("silx.io.specfile", "spec"), ("rsciio.edax", "vendors")]
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    path = (
        spec_file(tmp_path / "a", mesh()) if extra == "spec" else edax(tmp_path / "a", SPECTRA[0])
    )
    with pytest.raises(InputError, match=rf"pip install 'xrfmap\[{extra}\]'"):
        opened(path)


def test_a_batch_takes_the_maps_and_no_files_of_counters(tmp_path, run_cpu):
    (raw := tmp_path / "raw").mkdir()
    step_scan(raw / "step.mda", SPECTRA, I0, LIVE)
    fly_scan(raw / "fly.mda", I0, LIVE[0])
    spec_file(raw / "mesh.dat", mesh())
    spec_file(raw / "counters.dat", mesh(spectra=SPECTRA[:0]))
    edax(raw / "map.spd", SPECTRA.sum(axis=0))
    jobs = list_batch([str(raw)], tmp_path / "out").jobs
    assert [job.name for job in jobs] == ["map.spd", "mesh.dat", "step.mda"]
    for job in jobs:
        result = run_cpu(job.source, {"s": {"op": "reduce", "stat": "sum", "over": "channel"}})
        assert_array_equal(result["s"], SPECTRA.sum(axis=(0, 3)))


def test_a_bruker_map_that_crashes_its_library_gives_an_error(tmp_path, real_data):
    content = bytearray((real_data / "bruker/electron_beam_map.bcf").read_bytes())
    content[133818], content[460912], content[533124] = 213, 148, 175
    (tmp_path / "a.bcf").write_bytes(content)
    with pytest.raises((InputError, RunError), match="damaged"):
        summed(opened(tmp_path / "a.bcf"))
