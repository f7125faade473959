"""Numerical kernels: arrays in, arrays out.

`cpu` (numba) and `gpu` (CuPy) have modules and functions of the same names.
"""
