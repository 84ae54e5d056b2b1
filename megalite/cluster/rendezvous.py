"""The key-value store at which ranks meet."""

import socket
import time
from datetime import timedelta

import torch.distributed as dist

from megalite.errors import PeerError, UserError

Store = dist.Store

# A rank that times out in NCCL writes this key, outside every prefix. Whoever finds it aborts eight minutes later.
_NCCL_TIMEOUT_KEY = "exception_dump"


def file_store(path: str, size: int) -> Store:
    return dist.FileStore(path, size)


def meet(rank: int, size: int, device_type: str, timeout: timedelta) -> Store:
    """Wait for all ranks at MASTER_ADDR:MASTER_PORT, and return a store with no keys of an earlier attempt in it.

    torchrun keeps its store through restarts, with the addresses of dead ranks in it, and its nodes count restarts
    differently. So rank 0 numbers the attempt, and tells it to each rank that takes a new ticket.
    """
    try:
        shared, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        if rank:
            attempt = int(shared.get(f"megalite/ticket/{shared.add('megalite/tickets', 1)}"))
        else:
            attempt = shared.add("megalite/attempts", 1)
        store = dist.PrefixStore(f"megalite/{attempt}", shared)
        store.set(f"device/{device_type}", f"rank {rank} on {socket.gethostname()}")
        store.set(f"came/{rank}", "")
        store.add("came", 1)
        if rank == 0:
            _serve_tickets(shared, store, attempt, size, timeout)
            # Only now is no rank of an earlier attempt left to write it again.
            shared.delete_key(_NCCL_TIMEOUT_KEY)
            store.set("verdict", _device_problem(store))
        problem = store.get("verdict").decode()
    except dist.DistError as error:
        raise PeerError(
            f"rank {rank} of {size} did not meet the others: {str(error).splitlines()[0]}\n"
            "Check that all ranks were started, that they reach MASTER_ADDR, and that MASTER_PORT is free"
        ) from error
    if problem:
        raise UserError(problem)
    return store


def _serve_tickets(shared: Store, store: Store, attempt: int, size: int, timeout: timedelta) -> None:
    """Return when all ranks have come."""
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add("came", 0) < size:
        for _ in range(shared.add("megalite/tickets", 0) - shared.add("megalite/served", 0)):
            shared.set(f"megalite/ticket/{shared.add('megalite/served', 1)}", str(attempt))
        if time.monotonic() > deadline:
            absent = [other for other in range(size) if not store.check([f"came/{other}"])]
            raise PeerError(f"these ranks did not start within --distributed-timeout-minutes: {absent}")
        time.sleep(0.01)


def _device_problem(store: Store) -> str:
    """Ranks on gloo and ranks on NCCL would wait for each other until the timeout."""
    if not store.check(["device/cpu", "device/cuda"]):
        return ""
    on_cpu, on_gpu = store.get("device/cpu").decode(), store.get("device/cuda").decode()
    return (
        f"the ranks disagree on the device: {on_cpu} has no GPU, but {on_gpu} has one. "
        'Give every rank a GPU, or set CUDA_VISIBLE_DEVICES="" on all to run on the CPU'
    )
