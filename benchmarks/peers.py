"""PyXRF's and PyMca's fits of a map, as their users run them: the sum spectrum, then the pixels.

    pip install --no-deps pyxrf progress scikit-beam lmfit asteval uncertainties dill PyMca5 fisx

Each takes spectra (y, x, channel), names such as `Fe_K`, the keV a channel to start from and the
beam's keV. It returns the counts of each group (line, y, x), and their errors if it gives any.
"""

import importlib.resources
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

# Below the scatter peaks, as PyMca has no shape for a Compton peak.
RANGE_KEV = (2.0, 10.5)


def installed() -> dict[str, Callable]:
    fits = {
        "pyxrf": {"PyXRF": pyxrf},
        "PyMca5": {
            "PyMca, mean weights": partial(pymca, weight=1),
            "PyMca, pixel weights": partial(pymca, weight=2),
        },
    }
    found = {}
    for package, programs in fits.items():
        if importlib.util.find_spec(package):
            found |= programs
        else:
            print(f"{package} is left out; benchmarks/peers.py says how to get it", file=sys.stderr)
    return found


def pyxrf(spectra: np.ndarray, lines: Sequence[str], gain: float, beam: float) -> tuple:
    """The calls that its window makes, from its default parameters. Its continuum is SNIP."""
    from pyxrf.core.map_processing import _fit_xrf_block, snip_method_numba
    from skbeam.core.fitting import xrf_model

    keys = json.loads(
        importlib.resources.files("configs").joinpath("xrf_parameter.json").read_text()
    )
    keys["e_linear"]["value"] = gain
    # Its default bounds allow no detector as sharp as today's.
    keys["fwhm_offset"].update(value=0.12, min=0.05, max=0.3)
    keys["fwhm_fanoprime"].update(value=1.2e-4, min=1e-6, max=1e-3)
    keys["coherent_sct_energy"].update(value=beam, min=beam - 1, max=beam + 1)
    keys["non_fitting_values"]["element_list"] = ", ".join(lines)
    keys = xrf_model.ParamController(keys, list(lines)).params
    for name, entry in keys.items():
        free = name.startswith(("e_offset", "e_linear", "fwhm_"))
        entry["bound_type"] = "none" if name.endswith("_area") else "lohi" if free else "fixed"

    ends = tuple(round(kev / gain) for kev in RANGE_KEV)
    channels, total = np.arange(*ends), spectra.sum(axis=(0, 1))[slice(*ends)]
    net = total - snip_method_numba(total, 0, gain, 0, width=0.5)
    model = xrf_model.ModelSpectrum(keys, list(lines))
    model.assemble_models()
    fit = model.model_fit(channels, net, weights=1 / np.sqrt(1 + np.abs(net)), max_nfev=2000)
    xrf_model.update_parameter_dict(keys, fit)

    names, matrix, _ = xrf_model.construct_linear_model(channels, keys, list(lines))
    matrix = matrix[:, [names.index(name) for name in lines]]
    snip = {name: keys[name]["value"] for name in ("e_offset", "e_linear", "e_quadratic")}
    maps = _fit_xrf_block(spectra, ends, matrix / matrix.sum(axis=0), snip | {"b_width": 0.5}, True)
    return np.moveaxis(maps[..., : len(lines)], -1, 0), None


def pymca(
    spectra: np.ndarray, lines: Sequence[str], gain: float, beam: float, weight: int
) -> tuple:
    """Its full fit of the sum, with a tail, and then its fast fit of a stack.

    The continuum is a polynomial and areas may be negative, which is far less biased than SNIP and
    a refit. A `weight` of 1 takes the weights from the sum spectrum, and 2 from each pixel.
    """
    from PyMca5.PyMcaPhysics.xrf.ClassMcaTheory import McaTheory
    from PyMca5.PyMcaPhysics.xrf.FastXRFLinearFit import FastXRFLinearFit

    theory = McaTheory()
    config = theory.getConfiguration()
    first, last = (round(kev / gain) for kev in RANGE_KEV)
    config["peaks"] = dict(name.split("_") for name in lines)
    config["detector"].update(zero=0, gain=gain)
    config["peakshape"].update(
        st_arearatio=0.05, deltast_arearatio=0.05, st_sloperatio=0.2, deltast_sloperatio=0.15
    )
    config["fit"].update(
        energy=beam,
        use_limit=1,
        xmin=first,
        xmax=last,
        escapeflag=0,
        hypermetflag=3,
        fitweight=1,
        maxiter=50,
    )
    config["fit"].update(stripflag=0, continuum=4, linpolorder=5)
    theory.configure(config)
    channels = np.arange(spectra.shape[2], dtype=float)
    theory.setData(channels, spectra.sum(axis=(0, 1)))
    theory.estimate()
    fit = theory.startfit(digest=1)[1]
    refined = dict(zip(fit["parameters"], fit["fittedpar"], strict=True))
    config["detector"].update(
        {key: refined[key.title()] for key in ("zero", "gain", "noise", "fano")}
    )
    config["peakshape"].update(st_arearatio=refined["ST AreaR"], st_sloperatio=refined["ST SlopeR"])

    maps = FastXRFLinearFit().fitMultipleSpectra(
        channels, spectra, configuration=config, weight=weight, refit=False, save=False
    )
    order = [maps.labels("parameters").index(name.replace("_", " ")) for name in lines]
    # Its areas are those of the Gaussians alone.
    whole = 1 + refined["ST AreaR"]
    return whole * maps["parameters"][order], whole * maps["uncertainties"][order]
