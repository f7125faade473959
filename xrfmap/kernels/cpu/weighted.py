"""Signed least squares with fixed weights: two matrix products a tile."""

import numpy as np

from xrfmap.kernels.cpu._tiles import aligned, fit_tiles, padded
from xrfmap.kernels.cpu._vectors import LANES, compiled, double, lane_sum, load
from xrfmap.kernels.problems import WeightedProblem


def fit(
    problem: WeightedProblem, spectra: np.ndarray, valid: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The maps and the sum spectrum that `xrfmap.kernels.problems` describes."""
    channels = len(problem.weights)
    rank, lines = problem.solution.shape
    weights = aligned(padded(channels))
    weights[:channels] = problem.weights

    def fit_tile(tile: np.ndarray, pixels: int, out: np.ndarray) -> None:
        projected = tile[:, :channels] @ problem.projection
        np.matmul(problem.solution.T, projected[:, :rank].T, out=out[:lines])
        _noise_and_misfit(tile, weights, projected, rank, lines, out)

    with np.errstate(over="ignore", invalid="ignore"):
        return fit_tiles(fit_tile, problem.channels, problem.rows, spectra, valid)


@compiled
def _noise_and_misfit(
    tile: np.ndarray,
    weights: np.ndarray,
    projected: np.ndarray,
    rank: int,
    lines: int,
    out: np.ndarray,
) -> None:
    for pixel in range(len(tile)):
        # The residual's squared length is the spectrum's less that of its fitted part.
        squares = double(0.0)
        for channel in range(0, len(weights), LANES):
            counts = load(tile, pixel * len(weights) + channel)
            squares += counts * load(weights, channel) * counts
        misfit = lane_sum(squares)
        for direction in range(rank):
            misfit -= np.float64(projected[pixel, direction]) ** 2
        for line in range(lines):
            out[lines + line, pixel] = projected[pixel, rank + line]
        out[2 * lines, pixel] = misfit
        out[2 * lines + 1, pixel] = projected[pixel, rank + lines]
