"""A simulated sample with known contents: a thin section of rock."""

from functools import cached_property

import numpy as np

from xrfmap.errors import InputError
from xrfmap.grid import Shape, Window
from xrfmap.physics import texture
from xrfmap.physics.columns import design
from xrfmap.physics.emission import emissions
from xrfmap.physics.excitation import beam_of
from xrfmap.physics.model import EnergyScale, Model, Resolution

CONTINUUM_SHARE = 0.3
FEWEST_CHANNELS = 64

# In the order in which they are kept when channels are too coarse for all.
_LINES = (
    "Fe_K Ca_K Si_K Ti_K Zn_K Sr_K Cu_K K_K S_K Pb_L Rb_K Mn_K Ni_K Cr_K Au_L As_K "
    "Ar_K P_K Al_K Cl_K V_K Co_K Ga_K Ba_L"
)
_BEAM_KEV = 16.2
# Relative counts of each group. Cobalt is in none, to show what a fit makes of an absent element.
_MINERALS = {
    "quartz": "Si 150, Ti 2",
    "albite": "Si 110, Al 26, Ca 90, K 14, Sr 40, Ga 5",
    "anorthite": "Si 80, Al 40, Ca 560, Sr 170, Fe 25, Ga 7",
    "orthoclase": "Si 105, Al 24, K 430, Rb 120, Sr 25, Ba 30, Pb 10",
    "biotite": "Si 55, Al 14, K 220, Ti 170, Fe 1000, Mn 22, Rb 90, Zn 22, Cl 14, V 14, Ba 16",
    "pyroxene core": "Si 75, Ca 380, Fe 380, Cr 130, Ni 55, Ti 25, Mn 12, V 10",
    "pyroxene rim": "Si 70, Ca 280, Fe 900, Cr 8, Ni 8, Ti 70, Mn 50, V 20, Zn 12",
    "garnet core": "Si 55, Al 24, Ca 140, Mn 620, Fe 750",
    "garnet rim": "Si 55, Al 24, Ca 60, Mn 50, Fe 1400, Cr 10",
    "ilmenite": "Ti 1100, Fe 1300, Mn 70, V 50",
    "apatite": "Ca 1150, P 130, Cl 28, Sr 110",
    "calcite": "Ca 1100, Mn 70, Sr 70, Zn 25",
    "chalcopyrite": "S 190, Fe 800, Cu 950, Zn 70, As 40",
    "sphalerite": "S 170, Zn 1500, Fe 160, Pb 200, Ga 25",
    "gold": "Au 900, As 420, S 80, Cu 60",
    "air and scatter": "Ar 14, elastic 22, compton 48",
}
# The phases of a grain's core and rim, and the share of the grains that are of this kind.
_GRAINS = (
    ("quartz", "quartz", 0.17),
    ("anorthite", "albite", 0.27),
    ("orthoclase", "orthoclase", 0.15),
    ("biotite", "biotite", 0.11),
    ("pyroxene core", "pyroxene rim", 0.15),
    ("garnet core", "garnet rim", 0.09),
    ("ilmenite", "ilmenite", 0.03),
    ("apatite", "apatite", 0.03),
)
_GRAINS_IN_VIEW = 130
_SURVEYED_SIDE = 160
_PIXELS_AT_ONCE = 1 << 15


def standard_model(n_channels: int) -> Model:
    """The model of the phantom: 24 line groups and scatter, from 1 to 16.36 keV.

    Channels are 10 eV wide, or wider if there are fewer than 2048. Below 512 channels, only the
    groups that such channels can separate are kept.
    """
    if n_channels < FEWEST_CHANNELS:
        raise InputError(f"a simulated spectrum needs {FEWEST_CHANNELS} channels or more")
    gain = max(0.01, round(20.48 / n_channels, 6))
    model = Model(
        calibration=EnergyScale(gain=gain),
        resolution=Resolution(noise=max(0.1, round(2 * gain, 6))),
        incident_energy=_BEAM_KEV,
        range=(1.005, 16.355),
        lines=tuple(_LINES.split()),
    )
    kept: dict[str, float] = {}
    for group in emissions(model, beam_of(model, None))[: len(model.lines)]:
        if n_channels >= 512 or all(abs(group.main_energy - e) > 2.5 * gain for e in kept.values()):
            kept[group.name] = group.main_energy
    return model.changed(lines=sorted(kept, key=lambda name: kept[name]))


class Phantom:
    """A simulated rock: zoned mineral grains, cut by veins of ore with specks of gold.

    The expected spectra of a window are ``abundance(window) @ spectra``. Over the whole map they
    average `counts` a pixel, 30 % of it continuum.

    Attributes
    ----------
    model
        The model that describes the peaks exactly.
    names
        The model's columns, in the order of `truth`.
    spectra
        The spectrum of each phase, as (phase, channel). The last is the continuum.
    """

    def __init__(self, shape: Shape, n_channels: int, counts: float, seed: int = 0) -> None:
        if min(shape) < 1 or not 0 < counts < np.inf:
            raise InputError("a simulated map needs at least one pixel, and counts above 0")
        self.shape, self.counts, self.seed = shape, counts, seed
        self.model = standard_model(n_channels)
        fitted = slice(*design(self.model, n_channels).channels)
        columns = design(self.model.changed(range=None, channels=(0, n_channels)), n_channels)
        self.names = columns.names
        self._contents = np.array([self._counts_of(recipe) for recipe in _MINERALS.values()])
        self.spectra = np.zeros((len(_MINERALS) + 1, n_channels))
        self.spectra[:-1] = self._contents @ (columns.matrix / columns.matrix[fitted].sum(axis=0)).T
        self.spectra[-1] = _continuum(columns.calibration.energy(np.arange(n_channels)))

    def abundance(self, window: Window) -> np.ndarray:
        """The factor on each of `spectra`, as (y, x, phase). It depends on position alone."""
        amounts = np.empty((*window.shape, len(self.spectra)))
        rows, x = max(1, _PIXELS_AT_ONCE // window.shape[1]), np.arange(window.x0, window.x1)
        for top in range(0, window.shape[0], rows):
            y = np.arange(window.y0 + top, min(window.y0 + top + rows, window.y1))
            amounts[top : top + rows] = self._amounts(y, x) * self._scale
        return amounts

    def truth(self, window: Window) -> np.ndarray:
        """The expected counts of each of `names` in the fit range, as (component, y, x)."""
        return np.moveaxis(self.abundance(window)[..., :-1] @ self._contents, -1, 0)

    def _counts_of(self, recipe: str) -> list[float]:
        listed = {name: float(count) for name, count in map(str.split, recipe.split(","))}
        return [listed.get(name.split("_")[0], 0.0) for name in self.names]

    @cached_property
    def _scale(self) -> np.ndarray:
        """Factors that give the map its mean counts, from a grid of its pixels."""
        y, x = (np.linspace(0, n - 1, min(n, _SURVEYED_SIDE)).round() for n in self.shape)
        mean = self._amounts(y, x).mean(axis=(0, 1)) * self.spectra.sum(axis=1)
        peaks = np.full(len(_MINERALS), (1 - CONTINUUM_SHARE) / mean[:-1].sum())
        return self.counts * np.append(peaks, CONTINUUM_SHARE / mean[-1])

    def _amounts(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Unscaled abundances on a grid of pixels."""
        ny, nx = self.shape
        grain_size = max(np.sqrt(ny * nx / _GRAINS_IN_VIEW), 4.0)
        y, x = np.meshgrid(rows / grain_size, columns / grain_size, indexing="ij")
        phases = list(_MINERALS)
        amounts = np.zeros((*y.shape, len(phases) + 1))

        def noise(wavelength: float, salt: int) -> np.ndarray:
            return texture.waves(y[:, 0] / wavelength, x[0] / wavelength, (self.seed, salt))

        grain = texture.grains(y + 0.07 * noise(1, 1), x + 0.07 * noise(1, 2), self.seed)
        cores, rims, shares = zip(*_GRAINS, strict=True)
        kind = np.searchsorted(np.cumsum(shares)[:-1], grain.label)
        growth_rings = 0.11 * np.sin(grain.depth * 24 + 40 * grain.label)
        core = np.clip(1.5 * grain.depth - 0.1 + growth_rings, 0, 1)
        solid = (1 - 0.65 * np.exp(-((grain.margin / 0.018) ** 2))) * (1 + 0.04 * noise(0.3, 3))
        pixel = tuple(np.indices(y.shape))
        for names, share in ((cores, core), (rims, 1 - core)):
            amounts[(*pixel, np.array([phases.index(n) for n in names])[kind])] += share * solid

        def fill(phase: str, share: np.ndarray) -> None:
            amounts[...] *= 1 - share[..., None]
            amounts[..., phases.index(phase)] += share

        down, across = y - ny / grain_size / 2, x - nx / grain_size / 2
        ragged = 0.04 * noise(0.5, 4)
        ore = np.abs(0.9 * down - 0.36 * across + 0.5 * noise(7, 5) + ragged)
        branch = np.abs(0.5 * down + 0.85 * across - 2.2 + 0.45 * noise(6, 6) + ragged)
        thickness, patches = 0.17 + 0.04 * noise(2.5, 7), noise(1.1, 8)
        fill("calcite", texture.inside(branch, 0.06, 0.02))
        fill("sphalerite", texture.inside(branch, 0.045, 0.02) * texture.inside(-patches, 0, 0.5))
        fill("calcite", texture.inside(ore, thickness + 0.05, 0.02))
        fill("chalcopyrite", texture.inside(ore, thickness * (0.7 + 0.25 * patches), 0.03))
        fill(
            "sphalerite", texture.inside(ore, thickness, 0.03) * texture.inside(patches, -0.9, 0.2)
        )
        fill("gold", texture.specks(y, x, 0.03 + 0.5 * np.exp(-(ore**2)), self.seed))
        amounts[..., phases.index("air and scatter")] = 1
        amounts[..., -1] = 0.8 + 0.2 * solid
        return amounts


def _continuum(energy: np.ndarray) -> np.ndarray:
    """A smooth background of unit sum that ends above the beam's energy."""
    shape = np.exp(-energy / 7) + 0.35 * np.exp(-0.5 * ((energy - 14) / 3) ** 2) + 0.1
    shape *= -np.expm1(-((energy / 0.4) ** 2)) * texture.inside(energy, _BEAM_KEV + 0.9, 0.5)
    return shape / shape.sum()
