"""The layouts in which facilities write HDF5 files, one module each.

A layout is a module with `find(tree) -> list[ScanDescription]`, which is empty for other files.
The first to find something wins; `generic` takes what is left.
"""

from xrfmap.formats.layouts import bliss, gda, larch, maps, nexus, praxes, pymca, pyxrf, xspress3

LAYOUTS = (larch, pyxrf, maps, bliss, xspress3, praxes, pymca, nexus, gda)
