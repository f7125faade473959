"""HDF5 files, and reading their datasets from many threads at once."""
