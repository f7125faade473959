"""Find scalers and positions in an HDF5 file that holds no spectra."""

from collections import Counter

from xrfmap.errors import InputError
from xrfmap.formats.description import ScanDescription
from xrfmap.formats.layouts.neighbours import with_metadata
from xrfmap.formats.layouts.tree import Tree, join, leaf, parent
from xrfmap.formats.roles import plain, role_named
from xrfmap.readers.views import Constant


def find(tree: Tree) -> ScanDescription:
    """Describe the scalers as those of a map of one channel, with the shape that most have."""
    root = tree.wanted or "/"
    if not tree.is_group(root):
        raise InputError(f"{tree.path}::{root} is a dataset; name the group that holds the scalers")
    shapes = {name: shape for name in tree.walk(root) if (shape := tree.shape(name))}
    shapes = {name: shape for name, shape in shapes.items() if len(shape) < 3 and max(shape) > 1}
    if not shapes:
        raise InputError(f"{tree.path} holds no scalers under {root}")
    keys = {n: plain(leaf(parent(n) if leaf(n) in ("data", "value") else n)) for n in shapes}
    first: dict[str, str] = {}
    for name, key in keys.items():
        if (other := first.setdefault(key, name)) != name:
            raise InputError(
                f"{tree.path} has both {other} and {name}; name the scan's group, as in "
                f"{tree.path.name}::{parent(other)}"
            )
    known = [name for name in shapes if role_named(keys[name])] or list(shapes)
    pixels = Counter(shapes[name] for name in known).most_common(1)[0][0]
    blank = Constant(0, (*pixels, 1), tree.array(known[0], direct=False))
    blank.name = join(root, "spectra")
    axes = ("y", "x", "channel") if len(pixels) == 2 else ("point", "channel")
    return with_metadata(tree, ScanDescription("HDF5", (blank,), axes), root)
