"""Many maps at once: finding them, naming their stores, sharing them out and running them."""

from xrfmap.api.batch.listing import Batch, BatchJob, list_batch

__all__ = ["Batch", "BatchJob", "list_batch"]
