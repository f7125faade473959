"""xrfmap demo"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from xrfmap.cli import options

_SHAPE = (192, 288)
_CHANNELS = 2048
_COUNTS = 5000
_WORKFLOW = """\
steps:
  counts:   {op: reduce, stat: sum, over: channel}
  spectrum: {op: reduce, stat: sum, over: pixels}
  elements: {op: fit, model: scan.model.yaml}
"""


def demo(
    folder: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Where to put the files.")
    ] = Path("xrfmap-demo"),
    device: options.Device = "auto",
) -> None:
    """Simulate a map, and fit it."""
    from xrfmap.api.running import run
    from xrfmap.api.simulation import simulate
    from xrfmap.engine.capacity import local_capacity
    from xrfmap.errors import InputError

    scan, workflow, store = folder / "scan.h5", folder / "workflow.yaml", folder / "result.zarr"
    if device != "auto":
        local_capacity(device)
    # Only an earlier demo's files are replaced.
    repeated = workflow.is_file() and workflow.read_bytes() == _WORKFLOW.encode()
    if not repeated and (found := [path for path in (scan, workflow, store) if path.exists()]):
        raise InputError(f"{found[0]} is not the demo's own; choose another folder with -o")
    print(f"Simulating {scan}", file=sys.stderr)
    simulate(scan, _SHAPE, _CHANNELS, _COUNTS, gzip=True, overwrite=repeated)
    workflow.write_bytes(_WORKFLOW.encode())
    print(f"xrfmap run {workflow} {scan} -o {store}", file=sys.stderr)
    print(run(scan, workflow, store, device=device, overwrite=True))
