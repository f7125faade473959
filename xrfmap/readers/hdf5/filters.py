"""A dataset's filters: their names, whether HDF5 can undo them, and whether xrfmap can."""

import h5py

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
MAX_DIRECT_RANK = 4

_NAMES = {
    GZIP: "gzip",
    SHUFFLE: "shuffle",
    FLETCHER32: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    307: "bzip2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4",
    32008: "bitshuffle",
    32015: "zstd",
    32026: "blosc2",
}


def _pipeline(dataset: h5py.Dataset) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(index) for index in range(properties.get_nfilters())]


def _name(code: int, stored_name: bytes) -> str:
    return _NAMES.get(code) or f"{code} {stored_name.decode(errors='replace')}".strip()


def filter_names(dataset: h5py.Dataset) -> str | None:
    return "+".join(_name(code, name) for code, _, _, name in _pipeline(dataset)) or None


def load_filters(dataset: h5py.Dataset) -> None:
    """Make the dataset's filters available to HDF5. Raises OSError naming one that is not."""
    for code, _, _, name in _pipeline(dataset):
        if h5py.h5z.filter_avail(code):
            continue
        advice = "set HDF5_PLUGIN_PATH to a folder that holds its plugin"
        try:
            import hdf5plugin  # noqa: F401 - importing it registers its filters
        except ImportError:
            advice = "install hdf5plugin"
        if not h5py.h5z.filter_avail(code):
            raise OSError(f"the HDF5 filter {_name(code, name)} is not available: {advice}")


def can_list_chunks(dataset: h5py.Dataset) -> bool:
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    # HDF5 lists wrong origins for the chunks of an extensible array along a later axis.
    return hasattr(dataset.id, "chunk_iter") and (len(unlimited) != 1 or unlimited == [0])


def direct_filters(dataset: h5py.Dataset) -> tuple[int, ...] | None:
    """The filters in the order applied, if the chunks can be read without HDF5."""
    pipeline = _pipeline(dataset)
    codes = tuple(code for code, *_ in pipeline)
    understood = (
        set(codes) <= {GZIP, SHUFFLE, FLETCHER32}
        and len(set(codes)) == len(codes)
        and all(v == (dataset.dtype.itemsize,) for code, _, v, _ in pipeline if code == SHUFFLE)
        # A writer may leave edge chunks unfiltered, which shuffle alone would not reveal.
        and codes != (SHUFFLE,)
        and dataset.ndim <= MAX_DIRECT_RANK
        and can_list_chunks(dataset)
    )
    return codes if understood else None
