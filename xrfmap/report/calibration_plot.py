"""The picture by which a calibration is judged."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from xrfmap.physics import shapes
from xrfmap.physics.model import EnergyScale, Resolution

if TYPE_CHECKING:
    from xrfmap.physics.calibration.procedure import Calibrated

_MN_KA = 5.899  # where a detector's resolution is quoted
_SIZE, _DPI = (1200, 640), 144


def describe_scale(scale: EnergyScale | None, resolution: Resolution | None) -> str:
    words = []
    if scale is not None:
        words.append(f"{scale.gain * 1000:.5g} eV a channel, offset {scale.offset * 1000:.1f} eV")
    if resolution is not None:
        fwhm = shapes.FWHM_PER_SIGMA * shapes.sigma(resolution, _MN_KA)
        words.append(f"FWHM {fwhm * 1000:.0f} eV at Mn Ka")
    return ", ".join(words)


def save_plot(fit: "Calibrated", origin: str, path: Path) -> None:
    """Data, fit, each group's peaks, the lines' names and the residual, as PNG."""
    from xrfmap.report import style
    from xrfmap.report.spectrum import Curves, draw_fit

    design = fit.design
    energy = design.calibration.energy(np.arange(*design.channels))
    with style.styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = style.new_figure(*_SIZE)
        top, _ = draw_fit(
            figure, Curves(energy, fit.measured, fit.fitted, fit.continuum, design.lines)
        )
        for peaks in (design.matrix * fit.areas).T:
            showing = peaks > 0.05 * fit.continuum
            curve = np.where(showing, fit.continuum + peaks, np.nan)
            top.plot(energy, curve, linewidth=0.6, alpha=0.55, zorder=1.5, scaley=False)
        scale = describe_scale(fit.model.calibration, fit.model.resolution)
        figure.suptitle(f"{origin}: {scale}, reduced χ² {fit.reduced_chi2:.3g}", fontsize=10)
        figure.savefig(path, format="png", dpi=_DPI)
