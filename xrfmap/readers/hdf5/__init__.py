"""Read HDF5 datasets from many threads at once."""
