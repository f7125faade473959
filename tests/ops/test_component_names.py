import numpy as np
import pytest

from xrfmap.errors import InputError
from xrfmap.fields import find_component

NAMES = np.array(
    ["Fe_K+Fe_K", "Fe_Ka1-Fe_Ka1", "Fe_K", "F_K", "Cu", "Cu_K", "Pb_L", "Pb_M", "W_La1", "compton"]
)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Fe_K", "Fe_K"),
        ("Fe", "Fe_K"),
        (" fe", "Fe_K"),
        ("F", "F_K"),
        ("W", "W_La1"),
        ("Cu", "Cu"),
        ("pb_m", "Pb_M"),
        ("Fe_K+Fe_K", "Fe_K+Fe_K"),
    ],
)
def test_a_name_or_a_bare_symbol_finds_its_component(typed, meant):
    assert find_component(typed, NAMES) == meant


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("Pb", "'Pb' is ambiguous; choose from Pb_L, Pb_M"),
        ("comptn", "did you mean 'compton'"),
        ("Co", "unknown component 'Co'"),
        ("", "unknown component ''"),
    ],
)
def test_a_name_that_fits_several_components_or_none_is_refused(typed, message):
    with pytest.raises(InputError, match=message):
        find_component(typed, NAMES)


def test_a_symbol_does_not_name_a_sum_peak():
    with pytest.raises(InputError, match="unknown component"):
        find_component("Fe", ["Fe_K+Fe_K", "Ca_K"])
