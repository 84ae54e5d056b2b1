"""Runs a function as all ranks of a layout on this machine, with no launcher."""

import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from megalite.cluster.device import open_gpu
from megalite.cluster.rendezvous import file_store
from megalite.core.layout import Layout
from megalite.core.mpu import MPU, connect
from megalite.errors import PeerError, UserError


@dataclass(frozen=True, kw_only=True)
class LocalRanks:
    start_method: str = "fork"  # so the function need not be picklable, and no rank imports torch again
    strict: bool = False
    on_gpus: bool = False
    first_gpu: int = 0
    timeout: timedelta = timedelta(minutes=10)

    def run(self, layout: Layout, function: Callable[[MPU], Any]) -> list[Any]:
        """Return each rank's result, or raise the error that came first."""
        context: Any = multiprocessing.get_context(self.start_method)
        sys.stdout.flush()
        with tempfile.TemporaryDirectory(prefix="megalite-") as directory:
            folder, ranks = Path(directory), range(layout.size())
            processes = [context.Process(target=self._rank, args=(folder, layout, rank, function)) for rank in ranks]
            try:
                for process in processes:
                    process.start()
                _wait_for_all_or_a_failure(processes)
                statuses = [process.exitcode for process in processes]
            finally:
                for process in processes:
                    if process.pid is not None:
                        process.kill()
                        process.join()
            errors = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.error"))]
            for error in errors:
                if not isinstance(error, PeerError):
                    raise error
            for rank, status in enumerate(statuses):
                if status and (status < 0 or not errors):
                    hint = "; gloo aborts when ranks make different collective calls" * (status == -signal.SIGABRT)
                    raise UserError(f"rank {rank} ended with status {status}{hint}")
            if errors:
                raise errors[0]
            return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in ranks]

    def _rank(self, folder: Path, layout: Layout, rank: int, function: Callable[[MPU], Any]) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(
            GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(self.first_gpu + rank)
        )
        threading.Thread(target=_end_with_parent, daemon=True).start()
        torch.set_num_threads(1)
        try:
            device = open_gpu(self.first_gpu + rank) if self.on_gpus else torch.device("cpu")
            store = file_store(f"{folder}/store", layout.size())
            with connect(layout, rank, device, self.timeout, store, self.strict) as mpu:
                result = function(mpu)
            (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        except KeyboardInterrupt:
            os._exit(130)
        except BaseException as error:
            (folder / f"{rank}.partial").write_bytes(_pickled(error, f"on rank {rank}:\n{traceback.format_exc()}"))
            (folder / f"{rank}.partial").rename(folder / f"{rank}.error")
            os._exit(1)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _wait_for_all_or_a_failure(processes: Sequence[Any]) -> None:
    while not any(process.exitcode for process in processes):
        if not (running := [process.sentinel for process in processes if process.exitcode is None]):
            return
        multiprocessing.connection.wait(running)


def _pickled(error: BaseException, origin: str) -> bytes:
    error.add_note(origin)
    try:
        pickle.loads(content := pickle.dumps(error))
    except Exception:  # not every exception survives the trip
        return pickle.dumps(RuntimeError(origin))
    return content
