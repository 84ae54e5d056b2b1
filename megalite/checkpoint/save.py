"""A save in flight. Each rank writes the elements that it owns, in a thread that makes no collective call.

A rank leaves a receipt once its file is synced, and the first rank's thread publishes when it has them all. They go
through files so that publishing needs nothing of the training threads, which may be busy or may have failed.
"""

import functools
import json
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint import faults
from megalite.checkpoint.claim import Claim
from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.shard import Part, Receipt, write_shard
from megalite.checkpoint.tokenizer import write_tokenizer
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.zero.offload import pinned_zeros
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError
from megalite.fs import refresh, retrying


def owned_parts(store: ParameterStore, states: Sequence[str]) -> list[Part]:
    """Views of the live state."""
    boxes = zip(*(store.local_shards(state, owned_only=True) for state in states), strict=True)
    return [Part(pieces[0].spec.name, pieces[0].box, [piece.values for piece in pieces]) for pieces in boxes]


class Snapshot:
    """Host memory for a copy of the parts. It is kept between saves, since pinning takes longer than copying."""

    def __init__(self, parts: Sequence[Part]) -> None:
        on_gpu = [x for part in parts for x in part.values if x.is_cuda]
        sizes = [x.numel() for x in on_gpu]
        pinned = iter(pinned_zeros(sum(sizes), on_gpu[0].dtype).split(sizes) if on_gpu else ())

        def room_for(x: Tensor) -> Tensor:
            return next(pinned).view(x.shape) if x.is_cuda else torch.empty(x.shape, dtype=x.dtype)

        self._copies = [part._replace(values=[room_for(x) for x in part.values]) for part in parts]

    def take(self, parts: Sequence[Part], device: torch.device) -> list[Part]:
        for copy, part in zip(self._copies, parts, strict=True):
            for target, source in zip(copy.values, part.values, strict=True):
                target.copy_(source, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return self._copies


class Save:
    """Nobody may change `run` or `parts` until it has finished. `after` runs on the first rank, once published."""

    def __init__(
        self,
        claim: Claim,
        run: RunMetadata,
        states: Sequence[str],
        shapes: Mapping[str, tuple[int, ...]],
        parts: Sequence[Part],
        tokenizer_files: Mapping[str, bytes],
        world: Group,
        after: Callable[[], None],
    ) -> None:
        self.iteration, self._claim, self._world = run.progress.iteration, claim, world
        self._draft = claim.draft(self.iteration)
        self._error: BaseException | None = None
        self._written, self._wake = threading.Event(), threading.Event()
        self._deadline = math.inf  # for the receipts

        def work() -> None:
            try:
                self._write(states, parts)
                self._written.set()
                if world.index == 0:
                    write_tokenizer(self._draft, tokenizer_files)
                    claim.publish(run, states, shapes, self._receipts())
                    after()
            except BaseException as error:
                self._error = error
            finally:
                self._written.set()

        self._thread = threading.Thread(target=work, name="megalite-save", daemon=True)
        self._thread.start()

    def is_over(self) -> bool:
        """Collective: whether `finish` would return or fail without waiting."""
        own = [not self._written.is_set(), self._thread.is_alive(), self._error is not None]
        counts = torch.tensor(own, dtype=torch.float32, device=self._world.device)
        writing, busy, failed = self._world.all_reduce(counts).wait().tolist()
        if not writing:
            self._limit(faults.PATIENCE)
        return bool(failed) or not busy

    def finish(self) -> None:
        """Collective: return once it is published, or fail on all ranks."""
        self._written.wait()
        try:
            all_ranks_or_raise(self._world, self._raise_error)
            self._limit(faults.PATIENCE)
            self._thread.join()
            all_ranks_or_raise(self._world, self._raise_error)
        except UserError:
            self._limit(-1)
            self._thread.join()
            if self._world.index == 0:
                shutil.rmtree(self._draft, ignore_errors=True)  # the disk may be full
            raise

    def drain(self, seconds: float) -> None:
        """For a job that is failing: wait for this rank's file, and up to `seconds` for the others. No collective."""
        self._written.wait()
        self._limit(seconds)
        self._thread.join()
        # Every rank stays, since a launcher ends them all when one exits.
        while self._error is None and self._claim.is_publishing(self.iteration) and time.monotonic() < self._deadline:
            time.sleep(0.05)

    def _limit(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._wake.set()

    def _raise_error(self) -> None:
        if not isinstance(error := self._error, UserError | OSError):
            if error:
                raise error
            return
        self._claim.check()
        cause = f"{self._claim.root}: {error.strerror}" if isinstance(error, OSError) else error
        raise UserError(f"cannot save iteration {self.iteration}: {cause}; earlier checkpoints are whole") from error

    def _write(self, states: Sequence[str], parts: Sequence[Part]) -> None:
        try:
            # Never its parent, whose loss is what stops a job that was taken over.
            retrying(self._draft.mkdir, self._draft)
        except FileExistsError:
            faults.patiently(self._draft.stat, self._draft)
        path = self._receipt_path(self._world.index)
        receipt = write_shard(path.with_suffix(".safetensors"), states, parts) if parts else None
        retrying(lambda: path.write_text(json.dumps(receipt)), path)

    def _receipt_path(self, rank: int) -> Path:
        return self._draft / f"rank_{rank:05d}.json"

    def _receipts(self) -> Iterator[Receipt]:
        for rank in range(self._world.size):
            path = self._receipt_path(rank)
            fields = self._await(path)
            retrying(functools.partial(path.unlink, missing_ok=True), path)
            if fields:
                yield Receipt(*fields)

    def _await(self, path: Path) -> list | None:
        """A receipt, once this node sees all of it and of its file."""
        shard, pause = path.with_suffix(".safetensors"), 0.002
        while True:
            with suppress(FileNotFoundError, ValueError):
                fields = json.loads(retrying(path.read_bytes, path))
                if not fields or retrying(shard.stat, shard).st_size == Receipt(*fields).size:
                    return fields
            self._claim.check()
            if time.monotonic() > self._deadline:
                raise UserError(f"the first rank does not see {path}; all ranks must share --save")
            self._wake.wait(pause := min(2 * pause, 0.25))
            self._wake.clear()
            refresh(self._draft)
