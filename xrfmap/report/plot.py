"""Plot a step of a result with matplotlib."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from xrfmap.errors import InputError, unknown
from xrfmap.fields import Field, find_component
from xrfmap.report import spectrum, style
from xrfmap.report.composite import main_stack
from xrfmap.report.flags import flag_map
from xrfmap.report.map_scale import MapScale
from xrfmap.report.overview import Overview, overview
from xrfmap.report.panels import trimmed_histogram
from xrfmap.report.result_reader import StoredArray, StoredResult, StoredStep
from xrfmap.report.wording import number, shortened

_MOST_PANELS = 100
_PIXELS_IN_ALL = 4_000_000
_MOST_COLUMNS = 5


def plot(store: Path, name: str | None, components: Sequence[str] | str | None) -> Figure:
    """Plot the step or the `step/array` called `name`; by default, the main element maps."""
    result = StoredResult.open(store)
    if name is None:
        steps = list(result.steps.values())
        name = (main_stack(steps) or max(steps, key=lambda step: bool(step.maps))).name
    step_name, _, array_name = name.partition("/")
    (step,) = result.chosen(step_name)
    if (array_name or "data") not in step.arrays:
        raise InputError(unknown("array", name, (f"{step.name}/{other}" for other in step.arrays)))
    array = step.arrays[array_name or "data"]
    indices = _component_indices(array, [components] if isinstance(components, str) else components)
    with style.styled():
        if array.flags:
            return _flags(step, array)
        if array.field.is_map:
            return _maps(step, array, indices)
        if array.name in spectrum.FIT_SPECTRA:
            figure = pyplot.figure(figsize=(10, 5), layout="constrained")
            spectrum.draw_fit(figure, spectrum.stored_fit(step))
            return figure
        return _summary(step, array, indices)


def _component_indices(array: StoredArray, components: Sequence[str] | None) -> list[int]:
    names = array.components
    if components is None:
        if len(names) > _MOST_PANELS:
            raise InputError(f"{array.step} has {len(names):,} components; name those to plot")
        return list(range(len(names) or 1))
    if not names or not len(components):
        raise InputError(
            f"{array.step}/{array.name} has no components" if not names else "name a component"
        )
    return [names.index(find_component(name, names)) for name in components]


def _panels(
    array: StoredArray, titles: list[str], aspect: float = 1.5
) -> tuple[Figure, list[Axes]]:
    columns = min(math.ceil(math.sqrt(len(titles))) if titles[3:] else len(titles), _MOST_COLUMNS)
    rows, width = math.ceil(len(titles) / columns), min(6.0, 13 / columns)
    height = min(0.75 * width / aspect, 1.2 * width) + 0.5
    figure = pyplot.figure(figsize=(columns * width, rows * height), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        doubt = array.doubt(title)
        text = shortened(title, 30) + (f"\n{shortened(doubt, 34)}" if doubt else "")
        axes.set_title(text, loc="left", color=style.MUTED if doubt else style.INK)
    return figure, panels


def _maps(step: StoredStep, array: StoredArray, indices: list[int]) -> Figure:
    view = overview(step, array.name, _PIXELS_IN_ALL // max(len(array.components), 4))
    titles = [view.names[index] for index in indices]
    figure, panels = _panels(array, titles, 1.5 if view.is_line else view.scale.aspect)
    for axes, index in zip(panels, indices, strict=True):
        if view.is_line and view.planes[index].size > 1:
            places, label = view.profile_axis()
            axes.plot(places, view.planes[index].ravel(), color=style.BLUE)
            axes.set(xlabel=shortened(label, 40), ylabel=shortened(array.units, 30))
            if view.is_noise(index):
                reach = view.limits(index)[1]
                axes.update_datalim([(0, -reach), (0, reach)], updatex=False)
        else:
            _draw_plane(figure, axes, view, index)
    return figure


def _draw_plane(figure: Figure, axes: Axes, view: Overview, index: int) -> None:
    image = _draw_to_scale(axes, view.planes[index], view.array.field)
    name = style.MAP_COLOURS if view.is_data else style.QUALITY_COLOURS
    image.set_cmap(matplotlib.colormaps[name].with_extremes(bad=style.MISSING))
    image.set_clim(*view.limits(index))
    bar = figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(shortened(view.array.units, 30))


def _flags(step: StoredStep, array: StoredArray) -> Figure:
    flags = flag_map(step)
    title = "Flags" if flags.keys else "No pixel is flagged"
    figure, (axes,) = _panels(array, [title], MapScale.of(array.field).aspect)
    _draw_to_scale(axes, flags.colours, array.field).set_interpolation("nearest")
    keys = [Patch(color=colour, label=label) for colour, label in flags.keys]
    figure.legend(handles=keys, loc="outside lower center", ncols=2)
    return figure


def _draw_to_scale(axes: Axes, values: np.ndarray, field: Field) -> AxesImage:
    """Draw a map in its true shape, with a scale bar."""
    (ny, nx), scale = field.map_shape, MapScale.of(field)
    # The axes count the stored pixels, whatever the binning.
    extent = (-0.5, nx - 0.5, ny - 0.5, -0.5)
    image = axes.imshow(values, extent=extent, aspect=nx / ny / scale.aspect, origin="upper")
    axes.set_axis_off()
    length, font = scale.bar * nx, FontProperties(size=8)
    bar = AnchoredSizeBar(
        axes.transData, length, scale.label, "lower left", 0.3, 0.3, color="w", fontproperties=font
    )
    bar.patch.set(facecolor="k", alpha=0.55, linewidth=0)
    axes.add_artist(bar)
    return image


def _summary(step: StoredStep, array: StoredArray, indices: list[int]) -> Figure:
    """Plot an array that is not a map: a spectrum, a value a component, ranks or a histogram."""
    dims, values, names = array.field.dims, array.read(), array.components
    if not dims:
        raise InputError(f"{step.name} is one number, {number(values[()], 7)}; there is no plot")
    if dims == ("channel",):
        figure, (axes,) = _panels(array, [step.name], 1.3)
        x, label = spectrum.spectrum_axis(array)
        spectrum.draw_spectrum(axes, x, values, label, shortened(array.units, 30))
        return figure
    if dims == ("component",):
        figure, (axes,) = _panels(array, [step.name], 1.3)
        doubts = [array.doubt(names[index]) for index in indices]
        colours = [style.MISSING if doubt else style.BLUE for doubt in doubts]
        sigma = step.arrays.get("sigma") if array is step.data else None
        errors = sigma.read()[indices] if sigma else None
        axes.bar(range(len(indices)), values[indices], yerr=errors, color=colours)
        labels = [
            shortened(names[index], 20) + (f" ({doubt.partition(':')[0]})" if doubt else "")
            for index, doubt in zip(indices, doubts, strict=True)
        ]
        axes.set_xticks(range(len(indices)), labels, rotation=90, parse_math=False)
        return figure
    figure, panels = _panels(array, [names[index] if names else step.name for index in indices])
    edges = np.atleast_2d(step.arrays["edges"].read()) if dims[-1] == "bin" else None
    for axes, index in zip(panels, indices, strict=True):
        line = np.atleast_2d(values)[index]
        if edges is None:
            axes.plot(np.arange(1, len(line) + 1), line, ".-", color=style.BLUE)
            axes.set_xlabel(dims[-1].capitalize())
        else:
            axes.stairs(*trimmed_histogram(line, edges[index]), fill=True, color=style.BLUE)
            axes.set(xlabel="Value", ylabel="Count")
    return figure
