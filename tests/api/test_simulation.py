import subprocess
import sys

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


def test_a_write_that_fails_leaves_nothing_and_does_not_crash(tmp_path):
    command = 'ulimit -f 64; "$0" -m xrfmap simulate a.h5 --shape 20x20 --compression gzip'
    done = subprocess.run(
        ["sh", "-c", command, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (2, "Error: cannot write a.h5: File too large\n")
    assert not list(tmp_path.iterdir())
