"""The steps that a workflow is made of. A workflow can name any op that is imported here."""

from xrfmap.ops.apply import Apply
from xrfmap.ops.bin import Bin
from xrfmap.ops.fit import Fit
from xrfmap.ops.flip import Flip
from xrfmap.ops.histogram import Histogram
from xrfmap.ops.median import Median
from xrfmap.ops.normalize import Normalize
from xrfmap.ops.quantify import Quantify
from xrfmap.ops.reduce import Reduce
from xrfmap.ops.regrid import Regrid
from xrfmap.ops.roi import Roi
from xrfmap.ops.smooth import Smooth
from xrfmap.ops.threshold import Threshold
from xrfmap.ops.top import Top

__all__ = [
    "Apply",
    "Bin",
    "Fit",
    "Flip",
    "Histogram",
    "Median",
    "Normalize",
    "Quantify",
    "Reduce",
    "Regrid",
    "Roi",
    "Smooth",
    "Threshold",
    "Top",
]
