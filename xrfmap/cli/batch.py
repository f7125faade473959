"""Print what a batch holds and how its jobs ended."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

from xrfmap.api.terminal import say
from xrfmap.cli import FAILED, REFUSED

if TYPE_CHECKING:
    from xrfmap.api.batch import Batch, BatchJob

_MOST_NAMES_LISTED = 10
_BAD = ("refused", "failed")


def describe(batch: "Batch") -> None:
    """Say how many maps there are, and which files are not among them."""
    share = f"{len(batch.jobs):,} of " if len(batch.jobs) != batch.total else ""
    if share or not batch.single:
        say(f"Batch: {share}{_counted(batch.total, 'map')}")
    for reason, names in batch.passed_over.items():
        listed = ", ".join(names[:_MOST_NAMES_LISTED])
        if rest := names[_MOST_NAMES_LISTED:]:
            # Scans in a format that is not read must show, among however many logs.
            kinds = Counter(Path(name).suffix or "no extension" for name in rest)
            commonest = ", ".join(f"{k}: {n:,}" for k, n in kinds.most_common(_MOST_NAMES_LISTED))
            listed += f" and {len(rest):,} more ({commonest})"
        say(f"Passed over ({reason}): {listed}")


def batch_overwrite(overwrite: bool) -> Literal[False, "others"]:
    """Say what --overwrite means for a batch, which must be able to resume, and return that."""
    if overwrite:
        say("--overwrite skips the stores that this release has already made by this very job")
    return "others" if overwrite else False


class Summary:
    """Prints a line for each job as it ends, and then the totals."""

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self._states: Counter[str] = Counter()
        self._errors: list[str] = []

    def add(self, job: "BatchJob", state: str, error: str = "") -> None:
        """Print how a job ended. Any `state` but "refused" and "failed" is a success."""
        self._states[state] += 1
        total = str(len(self._batch.jobs))
        what = f"{job.name}: {error}" if error else job.name
        say(f"[{self._states.total():{len(total)}}/{total}] {state:7} {what}")
        if state in _BAD:
            self._errors.append(what)

    def show(self) -> None:
        counts = {state: n for state, n in sorted(self._states.items()) if state not in _BAD}
        if "skipped" in counts:
            counts["skipped (already done)"] = counts.pop("skipped")
        counts["failed"] = len(self._errors)
        if left := len(self._batch.jobs) - self._states.total():
            counts["unfinished"] = left
        totals = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        if others := sum(map(len, self._batch.passed_over.values())):
            totals += f"; {_counted(others, 'other file')} passed over"
        say(f"{_counted(len(self._batch.jobs), 'map')}: {totals}")
        for error in sorted(self._errors):
            say(f"Failed: {error}")

    def exit_on_failure(self) -> None:
        """Exit with status 2 if every job was refused, or with 1 if any other went wrong."""
        if self._errors:
            raise typer.Exit(REFUSED if set(self._states) == {"refused"} else FAILED)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
