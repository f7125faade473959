"""Random patterns that are functions of position, so that any window can be drawn by itself."""

from dataclasses import dataclass

import numpy as np

_PERIOD = 64  # cells after which a pattern repeats
_WAVES = 12


@dataclass(frozen=True)
class Grains:
    """The grain that each point lies in.

    `label` is a number in [0, 1) that the whole grain shares, `margin` the distance from the
    grain's boundary, and `depth` runs from 0 at the boundary to 1 at the centre.
    """

    label: np.ndarray
    margin: np.ndarray
    depth: np.ndarray


def inside(value: np.ndarray, limit: np.ndarray | float, softness: float) -> np.ndarray:
    """A soft mask: 1 where `value` is well below `limit`, 0 well above it, smooth in between."""
    ramp = np.clip(0.5 + (limit - value) / (2 * softness), 0, 1)
    return ramp**2 * (3 - 2 * ramp)


def waves(y: np.ndarray, x: np.ndarray, seed: tuple[int, ...]) -> np.ndarray:
    """Smooth noise on the grid of `y` and `x`, of unit variance and wavelengths around 1."""
    direction, length, phase = np.random.default_rng(seed).random((3, _WAVES))
    number = 2 * np.pi * 2 ** (2 * length - 1) * np.exp(2j * np.pi * direction)
    along_y = np.exp(1j * (np.outer(y, number.imag) + 2 * np.pi * phase))
    along_x = np.exp(1j * np.outer(x, number.real))
    return (along_y @ along_x.T).real * np.sqrt(2 / _WAVES)


def grains(y: np.ndarray, x: np.ndarray, seed: int) -> Grains:
    """A Voronoi mosaic with about one grain to the unit square."""
    centre_y, centre_x, label = np.random.default_rng((seed, 100)).random((3, _PERIOD**2))
    step_y, step_x = np.indices((3, 3)).reshape(2, 9, 1, 1) - 1
    row, column = np.floor(y).astype(int) + step_y, np.floor(x).astype(int) + step_x
    cell = row % _PERIOD * _PERIOD + column % _PERIOD
    to_y = row + 0.1 + 0.8 * centre_y[cell] - y
    to_x = column + 0.1 + 0.8 * centre_x[cell] - x
    squared = to_y**2 + to_x**2
    nearest = squared.argmin(axis=0)[None]
    own_y, own_x, own_squared, own_cell = (
        np.take_along_axis(values, nearest, 0) for values in (to_y, to_x, squared, cell)
    )
    apart = np.sqrt((to_y - own_y) ** 2 + (to_x - own_x) ** 2)
    np.put_along_axis(squared, nearest, np.inf, 0)
    np.put_along_axis(apart, nearest, 1, 0)
    to_walls = (squared - own_squared) / (2 * apart)
    # Against each wall's distance from the centre, so that zones run parallel to the walls.
    depth = np.minimum((to_walls / (apart / 2)).min(axis=0), 1)
    return Grains(label[own_cell[0]], to_walls.min(axis=0), depth)


def specks(y: np.ndarray, x: np.ndarray, chance: np.ndarray, seed: int) -> np.ndarray:
    """Small round spots, between 0 and 1, that are as common as `chance` is high."""
    centre_y, centre_x, luck, size = np.random.default_rng((seed, 101)).random((4, _PERIOD**2))
    (row, in_y), (column, in_x) = np.divmod(y * 1.5, 1), np.divmod(x * 1.5, 1)
    cell = (row % _PERIOD * _PERIOD + column % _PERIOD).astype(int)
    squared = (in_y - 0.3 - 0.4 * centre_y[cell]) ** 2 + (in_x - 0.3 - 0.4 * centre_x[cell]) ** 2
    return np.exp(-squared / (0.05 + 0.06 * size[cell]) ** 2) * inside(luck[cell], chance, 0.01)
