"""The CPU's kernels, compiled by numba. They release the GIL, so threads run them in parallel."""
