"""The jobs page and the job metrics, inside the Dask dashboard."""
