import pytest
from numpy.testing import assert_array_equal

from tests.reading import opened, summed
from xrfmap.api.simulation import simulate
from xrfmap.errors import InputError


def test_the_map_has_the_scalers_that_recipes_divide_by(tmp_path):
    simulate(tmp_path / "a.h5", (2, 3), 256, 100)
    source = opened(tmp_path / "a.h5")
    assert_array_equal(summed(source.scaler("i0")) * summed(source.scaler("live_time")), 1000)


def test_a_map_larger_than_the_disk_is_refused(tmp_path):
    with pytest.raises(InputError, match="would take at least"):
        simulate(tmp_path / "a.h5", (10**6, 10**6), 4096, 100)
    assert not list(tmp_path.iterdir())
