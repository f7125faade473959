"""Print what the OME readers find in zarr groups. Run by the Python that has those readers."""

import json
import sys
import warnings

import numpy as np
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models.v05.image import Image


def read(path):
    image = Image.from_zarr(zarr.open_group(path, mode="r"))
    (node,) = Reader(parse_url(path))()
    return {
        "axes": [
            [axis.name, axis.type, axis.unit] for axis in image.attributes.ome.multiscales[0].axes
        ],
        "names": node.metadata["channel_names"],
        "limits": node.metadata["contrast_limits"],
        "transforms": node.metadata["coordinateTransformations"],
        "shapes": [level.shape for level in node.data],
        "sums": [float(np.nansum(level.compute(), dtype=float)) for level in node.data],
    }


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    print(json.dumps([read(path) for path in sys.argv[1:]]))
