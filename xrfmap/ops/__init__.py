"""The steps that a workflow is made of. An op is registered by being imported here."""

from xrfmap.ops.apply import Apply as Apply
from xrfmap.ops.bin import Bin as Bin
from xrfmap.ops.fit import Fit as Fit
from xrfmap.ops.flip import Flip as Flip
from xrfmap.ops.histogram import Histogram as Histogram
from xrfmap.ops.median import Median as Median
from xrfmap.ops.normalize import Normalize as Normalize
from xrfmap.ops.quantify import Quantify as Quantify
from xrfmap.ops.reduce import Reduce as Reduce
from xrfmap.ops.regrid import Regrid as Regrid
from xrfmap.ops.roi import Roi as Roi
from xrfmap.ops.smooth import Smooth as Smooth
from xrfmap.ops.threshold import Threshold as Threshold
from xrfmap.ops.top import Top as Top
