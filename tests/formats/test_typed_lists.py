"""Masks, lists and numbers as people save and type them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import xrfmap
from xrfmap.cli.options import listed
from xrfmap.engine.workflow import as_workflow
from xrfmap.errors import InputError

KEEP = np.array([[1, 0, 1], [0, 0, 1]], bool)


def kept(mask):
    return xrfmap.open_scan(np.ones((2, 3)), mask=mask).to_xarray().notnull()


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_a_mask_that_was_drawn(tmp_path, mode):
    Image.fromarray(KEEP).convert(mode).save(tmp_path / "m.PNG")
    assert_array_equal(kept(tmp_path / "m.PNG"), KEEP)


@pytest.mark.parametrize(
    "text",
    [
        "1,0,1\r\n0,0,1\r\n,,\r\n",
        "0,5;0;1\n0;0,0;1",
        '"1", "0", "1"\n"0", "0", "1"',
        "255\t0\t1\n0\t0\t1",
        " 1  0 1\n\n0 0 1 ",
        "1,0,1,\n0,0,1,",
        "TRUE,FALSE,TRUE\nFALSE,FALSE,TRUE",
        "# from savetxt\n1.0e+00 0 1\n0 0 1",
        "1,0 0,0 1,0\n0,0 0,0 1,0",
    ],
)
def test_a_mask_that_was_typed(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode("utf-8-sig"))
    assert_array_equal(kept(tmp_path / "m.csv"), KEEP)


def test_masks_that_leave_doubt(tmp_path):
    Image.new("RGB", (3, 2), "red").save(tmp_path / "m.png")
    (tmp_path / "m.csv").write_text("1,,1\n0,0,1")
    for name, cause in (("m.png", "colours"), ("m.csv", "a number for each pixel")):
        with pytest.raises(InputError, match=cause):
            kept(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Fe K, Pb La; Cu", ["Fe_K", "Pb_La", "Cu"]),
        ("Fe K Ca", ["Fe", "K", "Ca"]),
        ("Fe, K, Ca Ti,", ["Fe", "K", "Ca", "Ti"]),
        ("['Fe', \"Cu\"]", ["Fe", "Cu"]),
    ],
)
def test_a_list_of_lines(text, lines):
    assert listed(text) == lines


def workflow(tmp_path, keys="", step="{op: top}"):
    (tmp_path / "w.yaml").write_text(f"input:\n  {keys}\nsteps:\n  a: {step}\n")
    return as_workflow(tmp_path / "w.yaml")


def test_input_keys_as_they_are_typed(tmp_path):
    assert workflow(tmp_path, "dataset: 1.10").input.dataset == "1.10"
    assert workflow(tmp_path, "detectors: 0-2; 5").input.detectors == (0, 1, 2, 5)
    with pytest.raises(InputError, match="in quotes"):
        workflow(tmp_path, "scalers: {scan}.mda")


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        ("", "\n    op: smooth\n    sigma: 1,5"),
        ("", "\n    op: regrid\n    pixel_size: 2,5"),
        ("pixel_size: 1,5 um", "{op: top}"),
    ],
)
def test_a_decimal_comma_is_not_taken_for_y_and_x(tmp_path, keys, step):
    with pytest.raises(InputError, match=r"decimal|write one length"):
        workflow(tmp_path, keys, step)
