import re
from pathlib import PurePosixPath, PureWindowsPath

from hypothesis import given
from hypothesis import strategies as st

from xrfmap.report.exports.names import cell_text, distinct, file_name, nexus_name

texts = st.lists(st.sampled_from([*"=+-@;,\"' \t\r\n\0./\\:*a1é\u2028", "鉄" * 90])).map("".join)


@given(texts)
def test_any_text_is_safe_as_a_file_a_dataset_and_a_cell(text):
    name = file_name(text)
    assert PurePosixPath(name).parts == PureWindowsPath(name).parts == (name,)
    assert name[0] not in ".-"
    assert len(name.encode()) < 240
    assert re.fullmatch(r"[A-Za-z_]\w{0,62}", nexus_name(text), re.ASCII)
    for cell in re.split(r"[;,\t\r\n]", cell_text(text)):
        assert not cell.lstrip(' "').startswith(("=", "+", "-", "@"))


def test_ordinary_names_stay_as_they_are():
    for name in ("Fe_K", "Fe_K+Cr_K", "garnet (rim)", "Kα 1.5"):
        assert file_name(name) == cell_text(name) == name


@given(st.lists(st.sampled_from(["a", "A", "a_2", "A_3", "b"])))
def test_only_repeats_are_renamed(names):
    given_names = distinct(names, any_case=True)
    assert len({name.casefold() for name in given_names}) == len(names)
    for index, name in enumerate(names):
        if name.casefold() not in map(str.casefold, names[:index]):
            assert given_names[index] == name
