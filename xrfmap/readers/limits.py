"""The limits on the size of an input, since a few bytes of header can declare any size."""

from xrfmap.errors import InputError

MAX_CHANNELS = 2**16
MAX_DETECTORS = 2**10
MAX_SIDE = 2**24
MAX_PIXELS = 2**36
MAX_VALUES = 2**44
MAX_ROW_FILES = 2**15
# Of what is read whole: lists of names, energy axes, attributes.
MAX_METADATA_BYTES = 2**27
# Of a chunk that its library can only decode whole.
MAX_CHUNK_BYTES = 2**30
# Of a map that its library can only decode whole, and of the text that silx parses.
MAX_WHOLE_MAP_BYTES = 2**33
MAX_SPEC_BYTES = 2**31
# The place of each is kept in memory.
MAX_MDA_PIXELS = 2**26
MAX_HDF5_OBJECTS = 50_000


def refuse_beyond(limit: int, count: int, what: str, label: str) -> None:
    if count > limit:
        raise InputError(f"{label} declares {count:,} {what}; the limit is {limit:,}")
