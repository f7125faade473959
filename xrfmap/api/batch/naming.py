"""Name each map's store in a batch's output folder."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from xrfmap.api.batch.finding import Found
from xrfmap.formats.row_files import PLACEHOLDER

_LONGEST_NAME_BYTES = 255


def store_names(maps: Sequence[Found], root: Path) -> list[Path]:
    """Relative paths that mirror the tree under `root`, all different and none inside another.

    A name follows from the map's own, so it stays the same when other files arrive. That is why
    every extension but .h5 is kept.
    """
    datasets = Counter(found.path for found in maps)
    names = [
        found.path.relative_to(root).with_name(_name(found, datasets[found.path] > 1))
        for found in maps
    ]
    # The output may be on a file system that ignores case.
    uses = Counter(str(name).casefold() for name in names)
    uses.update({str(folder).casefold() for name in names for folder in name.parents})
    return [
        name
        if uses[str(name).casefold()] == 1 and len(os.fsencode(name.name)) <= _LONGEST_NAME_BYTES
        else _made_unique(name, found)
        for name, found in zip(names, maps, strict=True)
    ]


def _name(found: Found, with_dataset: bool) -> str:
    name = found.path.name.replace(PLACEHOLDER, "rows").removesuffix(".h5")
    if with_dataset and found.dataset:
        name += "_" + re.sub(r"[^\w.-]+", "_", found.dataset).strip("_")
    return f"{name}.zarr"


def _made_unique(name: Path, found: Found) -> Path:
    own = Path(*found.path.parts[-len(name.parts) :])
    digest = hashlib.sha256(os.fsencode(f"{own}::{found.dataset}")).hexdigest()[:8]
    return name.with_name(f"{name.stem[:60]}-{digest}.zarr")
