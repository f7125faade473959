"""The steps that a workflow is made of. An op is registered by being imported here."""

from xrfmap.ops.base import Op as Op
from xrfmap.ops.median import Median as Median
from xrfmap.ops.reduce import Reduce as Reduce
