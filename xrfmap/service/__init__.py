"""Detached jobs on a Dask scheduler: their queue, records and page, and their processes."""
