"""What the report shows of one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from xrfmap.fields import STACK
from xrfmap.report import spectrum, style
from xrfmap.report.cards import ChartCard, MapCard, histogram_card, plane_card
from xrfmap.report.overview import Overview
from xrfmap.report.stored import StoredArray, StoredStep
from xrfmap.report.wording import counted, number

MOST_CARDS = 400
_TABLE_ROWS = 20
# A chart is drawn at several sizes, and the browser takes the one that keeps its text legible.
_FIT_SIZES = ((1100, 470), (640, 430), (340, 400))
_SPECTRUM_SIZES = ((520, 330), (340, 250))
_QUALITY_TITLES = {"chi2": "Reduced χ²", "r_factor": "R factor", "background": "Background"}
_FIT_FACTS = {
    "method": "Method",
    "pixels": "Pixels fitted",
    "mean_chi2": "Mean reduced χ²",
    "mean_r_factor": "Mean R factor",
    "unconverged": "Pixels not converged",
}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


@dataclass
class Section:
    """`chart` holds (width, height, picture), widest first. `others` are the maps beside `data`."""

    name: str
    about: str
    notes: list[str] = field(default_factory=list)
    cards: list[MapCard | ChartCard] = field(default_factory=list)
    statistics: Table | None = None
    chart: list[tuple[int, int, str]] = field(default_factory=list)
    table: Table | None = None
    facts: dict[str, str] = field(default_factory=dict)
    others: list[MapCard | ChartCard] = field(default_factory=list)
    agrees: bool | None = None


def section(step: StoredStep, views: Mapping[str, Overview]) -> Section:
    """`views` holds an overview of each of the step's maps."""
    made = Section(step.name, _about(step), facts=_facts(step))
    if "data" in views:
        _add_maps(made, views)
    elif "edges" in step.arrays:
        counts, edges = (np.atleast_2d(step.arrays[name].read()) for name in ("data", "edges"))
        lines = zip(step.data.components or ["Histogram"], counts, edges, strict=True)
        made.cards = [histogram_card(*line) for line in list(lines)[:MOST_CARDS]]
    elif step.data.field.dims == ("channel",):
        label = str(step.settings.get("stat", "value")).capitalize()
        made.chart = _spectrum_chart(step.data, step.data.read(), f"{label} over pixels")
    elif step.data.field.dims:
        made.table = _table(step.summaries[0], made.notes)
    else:
        values = {_title(a, step): number(a.read()[()], 7) for a in step.arrays.values()}
        made.facts = values | made.facts
    if len(made.cards) == MOST_CARDS < len(step.data.components):
        made.notes.append(f"The first {MOST_CARDS} of {len(step.data.components):,} are shown.")
    if "agrees" in step.attrs:
        curves = spectrum.stored_fit(step)
        made.chart = _chart(lambda figure: spectrum.draw_fit(figure, curves), _FIT_SIZES)
        made.agrees = bool(step.attrs["agrees"] and curves.measured.any())
    return made


def _about(step: StoredStep) -> str:
    keys = step.settings
    words = f"{keys['stat']} over {keys['over']}" if step.op == "reduce" else step.op
    if by := keys.get("by"):
        words += f" by {', '.join(map(str, by)) if isinstance(by, list) else by}"
    words += f" of {keys['input']}" if keys.get("input") else ""
    return words + (f", within {keys['mask']}" if keys.get("mask") else "")


def _facts(step: StoredStep) -> dict[str, str]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else number(value)

    attrs = step.attrs
    if "agrees" in attrs:
        facts = {
            t: shown(attrs[key]) for key, t in _FIT_FACTS.items() if attrs.get(key) is not None
        }
        return facts | {"Peak counts unexplained": f"{attrs['unexplained']:.1%}"}
    return {
        key.replace("_", " ").capitalize(): shown(value)
        for key, value in (attrs | dict(step.data.field.attrs)).items()
        if isinstance(value, str | int | float) and value and key not in ("units", "coordinates")
    }


def _add_maps(made: Section, views: Mapping[str, Overview]) -> None:
    view, sigma = views["data"], views.get("sigma")
    array = view.array
    for index, name in enumerate(view.names[:MOST_CARDS]):
        note = _mean(view, index)
        if sigma and view.known[index]:
            note += f" · σ {number(sigma.mean[index], 2)}"
        title = name if array.components else "Map" if view.spectrum is None else "Sum of channels"
        made.cards.append(plane_card(view, index, title, note, style.MAP_COLOURS))
    for name, other in views.items():
        if name != "data" and other.array.field.dims != STACK and other is not sigma:
            title = _QUALITY_TITLES.get(name, name)
            made.others.append(plane_card(other, 0, title, _mean(other, 0), style.QUALITY_COLOURS))
    if view.spectrum is not None:
        made.chart = _spectrum_chart(array, view.spectrum, "Sum over pixels")
    made.statistics = _statistics(view, sigma)
    ny, nx = array.field.map_shape
    units = f", in {array.units}" if array.units not in ("", "1") else ""
    made.notes.append(f"{counted(ny, 'row')} × {counted(nx, 'column')}{units}.")
    if sigma:
        made.notes.append("σ is the mean uncertainty of one pixel.")
    if view.binned != (1, 1):
        fy, fx = min(view.binned[0], ny), min(view.binned[1], nx)
        made.notes.append(f"Shown as means of {fy} × {fx} pixels.")
    if view.coarse > 1:
        made.notes.append(f"Statistics are of means of {view.coarse} × {view.coarse} pixels.")
    if not view.is_line and view.aspect != view.true_aspect:
        made.notes.append("Stretched to be visible: the scale bar holds along x only.")
    if (view.known < 1).any():
        made.notes.append(f"{'Gaps' if view.is_line else 'Grey pixels'} have no value.")


def _mean(view: Overview, index: int) -> str:
    return f"mean {number(view.mean[index])}" if view.known[index] else "no values"


def _statistics(view: Overview, sigma: Overview | None) -> Table:
    columns = {"Min": view.low, "Mean": view.mean, "Max": view.high}
    columns |= {"σ": sigma.mean} if sigma else {}
    texts = {title: [number(value, 4) for value in values] for title, values in columns.items()}
    if (view.known < 1).any():
        texts["Missing"] = [f"{number(100 * (1 - share))} %" for share in view.known]
    return Table(["", *texts], [list(row) for row in zip(view.names, *texts.values(), strict=True)])


def _title(array: StoredArray, step: StoredStep | None = None) -> str:
    if array.name == "data":
        return str(step.settings.get("stat", "value") if step else "value").capitalize()
    title = array.name.replace("_index", "").replace("_position", "")
    return f"{title} ({array.units})" if array.units else title


def _table(arrays: list[StoredArray], notes: list[str]) -> Table:
    """A row for each component, or for the first few ranks of each."""
    data = arrays[0]
    names, sizes = data.components, data.field.sizes
    labels = {"Component": names} if names else {}
    shown: Any = ...
    if ranks := sizes.get("rank"):
        kept = min(max(_TABLE_ROWS // len(names or [""]), 1), ranks)
        labels = {title: np.repeat(texts, kept).tolist() for title, texts in labels.items()}
        labels["Rank"] = [str(rank + 1) for rank in range(kept)] * len(names or [""])
        shown = (..., slice(kept))
        if kept < ranks:
            notes.append(f"The first {kept} of {ranks:,} ranks; the store holds all.")
    arrays = sorted(arrays, key=lambda a: (a is not data, "position" in a.name, a.name[0] != "y"))
    columns = [[number(value, 6) for value in array.read(shown).ravel()] for array in arrays]
    rows = [list(row) for row in zip(*labels.values(), *columns, strict=True)]
    return Table([*labels, *map(_title, arrays)], rows)


def _spectrum_chart(
    array: StoredArray, values: np.ndarray, unit: str
) -> list[tuple[int, int, str]]:
    x, label = spectrum.spectrum_axis(array)

    def draw(figure: Figure) -> None:
        spectrum.draw_spectrum(figure.subplots(), x, values, label, unit)

    return _chart(draw, _SPECTRUM_SIZES)


def _chart(
    draw: Callable[[Figure], object], sizes: tuple[tuple[int, int], ...]
) -> list[tuple[int, int, str]]:
    pictures = []
    with style.styled():
        for width, height in sizes:
            draw(figure := style.new_figure(width, height))
            pictures.append((width, height, style.svg_url(figure)))
    return pictures
