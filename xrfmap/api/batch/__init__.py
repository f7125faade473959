"""Batches: find many maps, name their stores, split them into shards and run them."""

from xrfmap.api.batch.listing import Batch, BatchJob, list_batch

__all__ = ["Batch", "BatchJob", "list_batch"]
