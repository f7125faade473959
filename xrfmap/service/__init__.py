"""The job service: a Dask scheduler with a job queue, job records and a jobs page."""
