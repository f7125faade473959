"""Limit the folders that jobs may read and write. This stops mistakes, not attackers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xrfmap.errors import InputError


@dataclass(frozen=True)
class Roots:
    """The folders allowed for inputs and for outputs. An empty tuple allows every path."""

    inputs: tuple[Path, ...] = ()
    outputs: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        for root in (*self.inputs, *self.outputs):
            if not root.is_dir():
                raise InputError(f"the allowed root {root} is not a folder")

    def check_input(self, path: Path) -> None:
        _check("read", path, self.inputs)

    def check_output(self, path: Path) -> None:
        _check("write", path, self.outputs)

    def check_named_by_a_step(self, path: Path) -> None:
        """Check a file that a step reads. It may be an earlier result, so outputs count too."""
        _check("read", path, self.inputs and self.inputs + self.outputs)


def _check(verb: str, path: Path, roots: Iterable[Path]) -> None:
    real = path.resolve()
    if roots and not any(real.is_relative_to(root.resolve()) for root in roots):
        allowed = ", ".join(map(str, roots))
        raise InputError(f"{real} is outside the folders that this service may {verb}: {allowed}")
