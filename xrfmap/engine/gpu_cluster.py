"""Run a LocalCUDACluster until standard input closes, as it does when the caller dies.

Usage: python -m xrfmap.engine.gpu_cluster GPUS THREADS_A_GPU [DASHBOARD_PORT]
Prints a line of JSON with the scheduler's address and the temporary TLS credentials of a client.
"""

import contextlib
import json
import os
import sys


def main(gpus: int, threads: int, dashboard_port: int | None = None) -> None:
    # Whatever else is printed, here or by a user's function, must not fill the caller's pipe.
    with contextlib.ExitStack() as stack, os.fdopen(os.dup(sys.stdout.fileno()), "w") as to_caller:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        import dask.config
        from dask_cuda import LocalCUDACluster
        from distributed.security import Security

        from xrfmap.engine.capacity import first_gpus
        from xrfmap.engine.cluster import (
            GPU_WORKER_CONFIG,
            LOOPBACK,
            local_cluster_options,
            private_scratch,
        )
        from xrfmap.engine.dashboard import NO_PAGES, WorkerWithoutPages

        dask.config.set(GPU_WORKER_CONFIG | NO_PAGES | stack.enter_context(private_scratch()))
        # Every account on the machine can reach loopback.
        security = Security.temporary()
        cluster = LocalCUDACluster(
            # Given only their number, dask-cuda takes the GPUs whose names sort first.
            CUDA_VISIBLE_DEVICES=first_gpus(gpus),
            threads_per_worker=threads,
            host=LOOPBACK,
            protocol="tls",
            security=security,
            worker_class=WorkerWithoutPages,
            **local_cluster_options(dashboard_port),
        )
        with cluster:
            names = ("tls_ca_file", "tls_client_cert", "tls_client_key")
            credentials = {name: getattr(security, name) for name in names}
            found = {"address": cluster.scheduler_address, "credentials": credentials}
            print(json.dumps(found), file=to_caller, flush=True)
            sys.stdin.read()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
