"""Which row of the map each row file becomes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.reading import counts, opened, summed, write
from xrfmap.errors import InputError

CUBE = counts(5, 4, 8)
STAMPS = [101500, 101507, 101513, 101520, 101528]


def rows(folder, numbers, lost, snake=False, positions=False):
    for y, number in enumerate(numbers):
        step = -1 if snake and y % 2 else 1
        motors = {"x": np.arange(4.0)[::step], "y": np.full(4, 0.1 * y)} if positions else {}
        if y not in lost:
            write(folder / f"r_{number}.h5", {"data": CUBE[y, ::step]} | motors)
    return folder / "r_{row}.h5"


def without(lost):
    return np.where(np.isin(range(5), lost)[:, None, None], np.nan, CUBE)


@pytest.mark.parametrize(
    ("numbers", "lost", "snake", "positions", "shape"),
    [
        (range(10, 60, 10), [2], False, False, None),
        (range(10, 60, 10), [1, 2], False, False, (5, 4)),
        (range(5, 55, 10), [3], True, False, None),
        (range(10, 60, 10), [0], False, False, None),
        (range(1, 6), [0], True, False, None),
        (range(1, 6), [0, 1], False, False, (5, 4)),
        (range(1, 6), [0], True, True, None),
        (range(1, 6), [2], True, True, None),
        (range(1, 6), [4], True, True, (5, 4)),
        (range(1, 6), [3, 4], False, False, (5, 4)),
        (range(5), [0], True, True, (5, 4)),
        (range(5), [0, 1], True, True, (5, 4)),
        (range(5), [4], True, False, (5, 4)),
        (range(40, 45), [0], True, True, (5, 4)),
        (range(40, 45), [], True, True, None),
        (range(2, 7), [], False, False, (5, 4)),
        (range(2, 7), [], True, True, None),
        (range(200, 700, 100), [], False, False, None),
        (range(4, 14, 2), [], False, False, None),
        ([5, 6, 8, 9, 10], [], True, True, None),
        (STAMPS, [], False, False, None),
        (STAMPS, [2], True, True, None),
        (STAMPS, [0], True, True, (5, 4)),
    ],
)
def test_a_lost_row_shifts_and_mirrors_no_other(tmp_path, numbers, lost, snake, positions, shape):
    pattern = rows(tmp_path, numbers, lost, snake, positions)
    source = opened(pattern, shape=shape, snake=None if positions else snake)
    assert_array_equal(summed(source), without(lost))
    assert bool(source.warnings) == bool(lost)


@pytest.mark.parametrize(("numbers", "lost"), [(range(5), 0), (range(1, 6), 4)])
def test_an_empty_file_settles_whether_the_first_or_the_last_is_lost(tmp_path, numbers, lost):
    pattern = rows(tmp_path, numbers, [lost], snake=True)
    with pytest.raises(InputError, match="an empty file under a lost row's name"):
        opened(pattern, shape=(5, 4), snake=True)
    (tmp_path / f"r_{numbers[lost]}.h5").touch()
    assert_array_equal(summed(opened(pattern, shape=(5, 4), snake=True)), without([lost]))


def test_every_other_row_lost_looks_like_a_larger_step(tmp_path):
    with pytest.raises(InputError, match="steps of 20, or in steps of 10"):
        opened(rows(tmp_path, range(10, 60, 10), [1, 3]), shape=(5, 4))


def test_a_snake_that_misses_a_turn_is_refused(tmp_path):
    with pytest.raises(InputError, match="not by turns"):
        opened(rows(tmp_path, [0, 1, None, 2, 3], [2], snake=True, positions=True))
