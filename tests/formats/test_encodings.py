"""Short text files, in the encodings that people save them in."""

import numpy as np
import pytest

from tests.reading import opened
from xrfmap.errors import InputError
from xrfmap.formats.spectra import read_measurement
from xrfmap.physics.reading import load_model
from xrfmap.settings import load_yaml, read_text

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
WESTERN = ("25 µm", "5 Å", "café.h5", "données/Müller", "11×11", "45°")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_lone_letter_beyond_ascii_is_read(tmp_path, encoding, ending):
    others = ("Fe Kα,Fe Kβ", "試料.h5", "образец.h5") if encoding in UNICODE else ()
    for value in (*WESTERN, *others):
        (path := tmp_path / "a.txt").write_bytes(f"key: {value}{ending}".encode(encoding))
        assert read_text(path, "model") == f"key: {value}\n"


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("René's 5 Å", "mac_roman"),
        ("Müller", "cp850"),
        ("試料、鉄", "shift_jis"),
        ("проба", "cp1251"),
    ],
)
def test_a_comment_in_another_encoding_does_no_harm(tmp_path, comment, encoding):
    (path := tmp_path / "a.yaml").write_bytes(f"# {comment}\nlines: [Fe_K]\n".encode(encoding))
    assert load_yaml(path, "model") == {"lines": ["Fe_K"]}


@pytest.mark.parametrize(
    ("unit", "encoding"), [("µm", "cp1252"), ("µm", "mac_roman"), ("Å", "cp1252")]
)
def test_the_unit_of_a_lispix_file(tmp_path, unit, encoding):
    header = "width 2\nheight 1\ndepth 1\ndata-length 1\ndata-type unsigned\nwidth-scale 2\n"
    (tmp_path / "map.raw").write_bytes(b"ab")
    (tmp_path / "map.rpl").write_bytes(f"{header}width-units {unit}\n".encode(encoding))
    assert opened(tmp_path / "map.rpl").field.coords["x"].units == unit


@pytest.mark.parametrize("read", [load_model, read_measurement, opened])
def test_a_binary_file_is_refused(tmp_path, read):
    (tmp_path / "map.raw").write_bytes(b"ab")
    (path := tmp_path / "map.rpl").write_bytes(np.random.default_rng(0).bytes(1000))
    with pytest.raises(InputError, match="it is a binary file, not text"):
        read(path)
