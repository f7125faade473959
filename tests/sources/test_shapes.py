"""Stored axes, lists of points and snakes, against numpy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.reading import by_detector, counts, opened, snaked, summed, write
from xrfmap.errors import InputError
from xrfmap.formats.options import ReadOptions


def test_any_order_of_axes_in_any_storage(tmp_path):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        detectors, ny, nx, depth = rng.integers(1, 6, 4).tolist()
        truth = counts(ny, nx, detectors, depth, seed=seed)
        snake, flat = rng.random(2) < 0.5
        stored = snaked(truth) if snake else truth.reshape(ny * nx, detectors, depth)
        points = int(rng.integers(1, ny * nx + 1)) if flat else ny * nx
        stored = stored[:points] if flat else stored.reshape(truth.shape)
        last = str(rng.choice(["channel", "component"]))
        axes = [*(["point"] if flat else ["y", "x"]), "detector", last]
        order = rng.permutation(len(axes))
        stored = stored.transpose(order)
        path = tmp_path / f"{seed}.npy"
        if seed % 3 == 0:
            np.save(path, np.array(stored, order="CF"[seed % 2]))
        else:
            chunks = tuple(int(rng.integers(1, size + 1)) for size in stored.shape)
            write(path, {"data": {"data": stored, "chunks": chunks, "compression": "gzip"}})
        chosen = rng.permutation(detectors)[: rng.integers(1, detectors + 1)].tolist()
        source = opened(
            path, axes=[axes[i] for i in order], shape=(ny, nx), snake=bool(snake), detectors=chosen
        )
        taken = np.arange(ny * nx).reshape(ny, nx)
        taken = snaked(taken).reshape(ny, nx) if snake else taken
        expected = np.where(taken[..., None, None] < points, truth, np.nan)[:, :, chosen]
        expected = expected.transpose((2, 0, 1, 3) if last == "channel" else (2, 3, 0, 1))
        for block in ((ny, nx), tuple(rng.integers(1, 4, 2).tolist())):
            assert_array_equal(by_detector(source, block), expected, f"seed {seed}")


def test_a_raster_is_told_from_its_positions(tmp_path):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        ny, nx = rng.integers(2, 9, 2).tolist()
        steps = rng.choice([-3, -0.01, 0.2, 5], 2)
        y, x = (np.indices((ny, nx)) + rng.uniform(-0.1, 0.1, (2, ny, nx))) * steps[:, None, None]
        cube = counts(ny, nx, 4)
        listed = snaked if seed % 2 else lambda grid: grid.reshape(-1, *grid.shape[2:])
        names = ("y", "x") if seed % 4 < 2 else ("x", "y")
        contents = {"data": listed(cube), names[0]: listed(y), names[1]: listed(x)}
        source = opened(write(tmp_path / f"{seed}.h5", contents), axes="point,channel")
        assert_array_equal(summed(source), cube, f"seed {seed}")
        assert_allclose(source.field.coords["x"].values / steps[1], np.arange(nx), atol=0.1)
        assert_array_equal(summed(source.scaler("position_y")), y)


def test_a_spiral_is_one_row_with_its_positions(tmp_path):
    turn = np.sqrt(np.arange(50)) * 3
    y, x = turn * np.sin(turn), turn * np.cos(turn)
    source = opened(
        write(tmp_path / "f.h5", {"data": counts(50, 8), "x": x, "y": y}), axes="point,channel"
    )
    assert source.field.shape == (1, 50, 8)
    assert "regrid" in source.warnings[0]
    assert_array_equal(summed(source.scaler("position_x")), [x])
    assert_array_equal(summed(source.scaler("position_y")), [y])


def test_a_shape_that_the_positions_contradict(tmp_path):
    y, x = np.indices((4, 5)).reshape(2, 20)
    path = write(tmp_path / "f.h5", {"data": counts(20, 8), "x": x, "y": y})
    assert "rows of 5 points, but the shape is 5x4" in opened(path, shape=(5, 4)).warnings[0]


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        ((2048, 11, 9), {}, "channels may be the first axis.*--axes channel,y,x"),
        ((3, 4, 5, 64), {}, "4 dimensions.*--axes y,x,detector,channel"),
        ((64,), {}, "1 dimension"),
        ((), {}, "0 dimensions"),
        ((0, 5, 64), {}, "is empty"),
        ((21, 64), {"shape": (4, 5)}, "21 points, more than the 20"),
        ((20, 64), {"axes": "point,channel"}, "--shape"),
        ((4, 5, 64), {"axes": "y,x"}, "names 2 axes, but .* has 3"),
        ((4, 5, 64), {"shape": (5, 4)}, "axes are not known"),
        ((4, 5, 64), {"shape": (5, 4), "axes": "y,x,channel"}, "already a map of 4x5"),
        ((4, 5, 64), {"detectors": [1]}, "only one, numbered 0"),
    ],
)
def test_doubt_is_refused_with_the_option_to_set(tmp_path, stored, options, message):
    np.save(tmp_path / "f.npy", np.zeros(stored, "u1"))
    for path in (
        tmp_path / "f.npy",
        f"{write(tmp_path / 'f.h5', {'data': np.zeros(stored, 'u1')})}::/data",
    ):
        with pytest.raises(InputError, match=message):
            opened(path, **options)


def test_options_as_people_type_them():
    clean = ReadOptions(axes=["point", "channel"], shape=[4, 5], detectors=[0, 2])
    assert ReadOptions(Axes=" Point, CHANNEL", shape="4 X 5", detectors="0, 2") == clean
    assert ReadOptions(detectors=["ALL"]).detectors == "all"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": ["y", "x", "chanel"]}, "did you mean 'channel'"),
        ({"axes": ["y", "y", "channel"]}, "twice"),
        ({"axes": ["y", "channel"]}, "both y and x"),
        ({"axes": ["y", "x", "channel", "component"]}, "not both"),
        ({"detectors": [0, 0]}, "only once"),
        ({"detectors": []}, "at least one"),
        ({"shape": [0, 4]}, "greater than 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        ReadOptions(**options)
