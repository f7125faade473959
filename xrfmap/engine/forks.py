"""Let Dask work in a forked process, such as a worker of `multiprocessing`.

A fork copies Dask's thread pools without their threads, so that work given to them waits for ever.
This module imports no Dask: it only renews what the parent had loaded.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

is_child = False
# The parent's Dask clients. Their event loops do not run here.
inherited_clients: list[Any] = []


def _renew_pools() -> None:
    global is_child
    is_child = True
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None)
        threaded.pools.clear()
    if utils := sys.modules.get("distributed.utils"):
        vars(utils).update(_offload_executor=ThreadPoolExecutor(1, "Dask-Offload"))
    if client := sys.modules.get("distributed.client"):
        inherited_clients[:] = client.Client._instances
        # Or lazy arrays would be sent to the parent's default client.
        client._global_clients.clear()
        client._current_client.set(None)
        if (config := sys.modules["dask.config"]).get("scheduler", None) == "dask.distributed":
            config.set(scheduler=None)


os.register_at_fork(after_in_child=_renew_pools)
