"""The ways in which facilities lay out HDF5 files.

A layout is a module with `find(tree) -> list[Scan]`, which is empty for a file of another kind.
The first to find something wins; `generic` takes what is left.
"""

from xrfmap.formats.layouts import bliss, gda, larch, maps, nexus, praxes, pyxrf, xspress3

LAYOUTS = (larch, pyxrf, maps, bliss, xspress3, praxes, nexus, gda)
