import numpy as np
import pytest

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats.spectrum_file import holds_spectrum, read_spectrum


@pytest.mark.parametrize(
    ("text", "gain"),
    [
        ("$SPEC_ID:\nsteel\n$DATA:\n 1 3\n 5. 70.\n 9.\n", None),
        ("$DATA:\r\n0 3\r\n0\r\n5\r\n70\r\n9\r\n$ENER_FIT:\r\n0.0 0.02\r\n", 0.02),
        ("#S 1\n#@CHANN 3 1 3 1\n#@CALIB 0 0.02 0\n@A 5 70\\\n 9\n", 0.02),
        ("counts\n0\n5\n70\n9\n", None),
        ("\ufeffchannel;counts\n1;5\n2;70\n3;9\n", None),
        ("# eV, counts\n0,0\n20,5\n40,70\n60,9\n", 0.02),
    ],
)
def test_layouts(tmp_path, text, gain):
    path = tmp_path / "one.SPE"
    path.write_bytes(text.encode())
    counts, calibration = read_spectrum(path)
    assert holds_spectrum(path)
    assert counts.tolist() == [0, 5, 70, 9]
    assert (calibration is None) == (gain is None)
    if gain:
        assert vars(calibration) == pytest.approx(vars(Calibration(0, gain)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("$DATA:\n0 9\n1 2 3\n", "a count for each"),
        ("$DATA:\n0 1\n1 x\n", "'x' is not a number"),
        ("@A 1 2\n@A 3 4\n", "2 spectra"),
        ("1 2 3\n4 5 6\n", "a column of counts"),
        ("", "a column of counts"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "one.txt").write_text(text)
    with pytest.raises(InputError, match=f"one.txt: .*{message}"):
        read_spectrum(tmp_path / "one.txt")


def test_a_map_with_such_a_name_is_still_a_map(tmp_path):
    with (tmp_path / "scan.dat").open("wb") as file:
        np.save(file, np.ones((2, 2, 8)))
    assert not holds_spectrum(tmp_path / "scan.dat")


def test_numbers_in_quotes_are_read(tmp_path):
    (path := tmp_path / "a.csv").write_text('"channel","counts"\n"1","5"\n"2","7"\n')
    assert read_spectrum(path)[0].tolist() == [0, 5, 7]
