"""The layouts in which facilities write HDF5 files, one module each.

A layout is a module with `find(tree) -> list[ScanDescription]`, which is empty for other files.
The first to find something wins; `generic` takes what is left.
"""

from xrfmap.formats.layouts import (
    bliss,
    gda,
    hyperspy,
    larch,
    maps,
    nexus,
    oxford,
    praxes,
    pymca,
    pyxrf,
    xspress3,
)

LAYOUTS = (larch, pyxrf, maps, bliss, xspress3, praxes, pymca, hyperspy, oxford, nexus, gda)
