"""Replace a finished store only once its successor is complete.

The successor is a store of its own, inside the checkpoint folder of the old one.
"""

from xrfmap.store.checkpoint import FOLDER
from xrfmap.store.damage import is_step
from xrfmap.store.record import METADATA, record_in, write_record
from xrfmap.store.storage import Storage

SUCCESSOR = f"{FOLDER}/new"


def finish_replacement(storage: Storage, successor: Storage) -> None:
    """Put a complete successor in the old store's place. After a kill, this can be repeated."""
    new, root = record_in(successor), successor.get(METADATA)
    if not (new and new.get("complete") and root):
        return
    if (old := record_in(storage)) and "workflow" in old:
        # Meanwhile nobody must take the mixture for a result.
        write_record(storage, old | {"complete": False})
        storage.flush([METADATA])
        outdated = old["workflow"]["steps"].keys()
    else:
        outdated = {name for name in storage.names() if is_step(storage, name)}
    steps = new["workflow"]["steps"].keys()
    for name in outdated - steps:
        storage.delete(name)
    for name in successor.names() & steps:
        storage.move(f"{SUCCESSOR}/{name}", name)
    storage.flush([METADATA])
    storage.put(METADATA, root, flush=True)
    storage.flush([METADATA])
    storage.delete(SUCCESSOR)
