"""What a result holds, in a few lines of text or HTML."""

from pathlib import Path

from xrfmap.report.stored import StoredResult, StoredStep
from xrfmap.report.wording import printable, shortened

_COMPONENTS_LISTED = 6


def as_text(store: Path) -> str:
    result = StoredResult.open(store)
    rows = [_row(step) for step in result.steps.values()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"<xrfmap.Result {store}>"]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines + [f"  Warning: {printable(w)}" for w in result.record["warnings"]])


def as_html(store: Path) -> str:
    from xrfmap.report.templating import render

    result = StoredResult.open(store)
    rows = [_row(step) for step in result.steps.values()]
    return render("contents.html", path=str(store), rows=rows, warnings=result.record["warnings"])


def _row(step: StoredStep) -> tuple[str, ...]:
    field, names = step.data.field, step.data.components
    shape = ", ".join(f"{dim}: {size}" for dim, size in field.sizes.items())
    listed = [shortened(name, 20) for name in names[:_COMPONENTS_LISTED]]
    holds = [", ".join(listed + ["…"] * (len(names) > len(listed)))] if names else []
    if beside := list(step.arrays)[1:]:
        holds.append(f"with {', '.join(beside)}")
    return step.name, step.op, f"({shape})", field.dtype.name, "; ".join(holds)
