"""xrfmap info"""

import json

from xrfmap.cli import options


def info(
    input: options.Input,
    as_json: options.AsJson = False,
    dataset: options.Dataset = None,
    axes: options.Axes = None,
    shape: options.MapShape = None,
    snake: options.Snake = None,
    detectors: options.Detectors = None,
) -> None:
    """Show what xrfmap finds in a file."""
    from xrfmap.io.opening import open_source
    from xrfmap.io.options import ReadOptions

    keys = options.input_keys(dataset, axes, shape, snake, detectors)
    found = open_source(input, ReadOptions(**keys)).describe()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    for key, value in found.items():
        print(f"{key}: {value}")
