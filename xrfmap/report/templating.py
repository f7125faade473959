"""Render the HTML templates, with every value escaped."""

from typing import Any

import jinja2

from xrfmap.report.wording import printable


def _as_text(value: Any) -> Any:
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("xrfmap.report"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
