"""Saving checkpoints, synchronously or in the background (--async-save).

Each rank writes the boxes that it owns into a temporary folder, in a thread that makes no collective call, and then
leaves a done marker there. Rank 0's thread commits the checkpoint once it sees every marker. The markers are files, so
that the commit needs nothing of the training threads, which may be busy or may have failed.
"""

import copy
import functools
import json
import math
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.folder import Retention, WriterLease, check_file_system
from megalite.checkpoint.format import RunMetadata, ShardInfo, write_manifest
from megalite.checkpoint.reproduce import RunHistory, software
from megalite.checkpoint.resume import ResolvedJob
from megalite.checkpoint.shards import StateChunk, local_chunks, write_shard
from megalite.checkpoint.tokenizer import tokenizer_checksums, write_tokenizer
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.sharding import Box
from megalite.core.train_state import TrainState
from megalite.core.zero.offload import pinned_zeros
from megalite.core.zero.store import ParameterStore
from megalite.errors import PeerError, Report, UserError, error_message
from megalite.fs import VISIBILITY_SECONDS, refresh_folder, retry_io, retry_until_visible

_LOST_RANK_SECONDS = 5  # a rank that has died either has left its done marker already, or never will


class CheckpointSaver:
    """A job's saves, one at a time. All ranks make the same calls in the same order."""

    def __init__(self, job: ResolvedJob, store: ParameterStore, world: Group, report: Report) -> None:
        self._job = job
        self._flags = job.config.checkpoint
        self._store = store
        self._world = world
        self._report = report
        self._retention = Retention(self._flags, job.source.damaged if job.source else ())
        self._tokenizer_checksums = tokenizer_checksums(job.tokenizer_files)
        self._lease: WriterLease | None = None
        self._snapshot: Snapshot | None = None
        self._in_flight: _InFlightSave | None = None
        self._committed: list[TrainState] = []
        self._warnings: list[str] = []  # from the save's thread, which does not print
        self._history = RunHistory.of(job)

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def acquire_lease(self) -> WriterLease:
        """Acquire the writer lease of --save, unless this job has it, and check that all ranks see the folder."""
        if self._lease is None:
            assert self._flags.save is not None
            root = Path(self._flags.save)

            def acquire_on_rank_0() -> str:
                return WriterLease.acquire(root).path.name if self._world.index == 0 else ""

            path = root / all_ranks_or_raise(self._world, acquire_on_rank_0)[0]
            all_ranks_or_raise(self._world, lambda: bool(retry_until_visible(path.stat, root)))
            self._lease = WriterLease(path)
        return self._lease

    def start(
        self,
        progress: TrainState,
        *,
        optimizer_states: Sequence[str],
        schedule: dict[str, Any],
        modifications: list[str],
        update_rules: dict[str, str],
        data: dict[str, Any] | None,
    ) -> None:
        """Start a save; without --async-save, finish it too. The last four arguments are fields of `RunMetadata`."""
        self.finish()
        lease = self.acquire_lease()
        self._store.check_replicas(progress.iteration)
        job = self._job
        run = RunMetadata(
            flags=job.config.stored_flags(),
            script_flags=job.config.stored_script_flags(),
            modifications=modifications,
            update_rules=update_rules,
            vocab_size=job.vocab_size,
            tokenizer=job.tokenizer.identity if job.tokenizer else "",
            tokenizer_files=self._tokenizer_checksums,
            schedule=schedule,
            train_samples=job.config.run_samples(progress.iteration, progress.consumed_train_samples),
            progress=copy.deepcopy(progress),
            data=data,
            software=software() if self._world.index == 0 else {},
            script_arguments=list(job.config.script_arguments),
            **self._history._asdict(),
        )
        states = ["weight"] if self._flags.no_save_optim else ["weight", *optimizer_states]
        chunks = local_chunks(self._store, states, owned_only=True)
        if self._flags.async_save:
            self._snapshot = self._snapshot or Snapshot(chunks)
            chunks = self._snapshot.take(chunks, self._world.device)
        elif self._world.device.type == "cuda":  # the thread reads the device, from another stream perhaps
            torch.cuda.synchronize(self._world.device)
        commit = functools.partial(self._commit, lease, run, states)
        self._in_flight = _InFlightSave(lease, run.progress, chunks, self._world, commit)
        if not self._flags.async_save:
            self.finish()

    def poll(self) -> None:
        """Finish the save in flight, if that takes no waiting."""
        if self._in_flight and self._in_flight.is_done():
            self.finish()

    def finish(self) -> None:
        """Wait until the save in flight is committed, or fail on all ranks."""
        save = self._in_flight
        if save is None:
            return
        try:
            save.finish()
        except UserError:
            self._in_flight = None  # but after an interrupt, `drain` is still to wait for it
            raise
        self._in_flight = None
        self._committed.append(save.progress)
        iteration = save.progress.iteration
        self._report(f"  successfully saved checkpoint from iteration {iteration:7d} to {self._flags.save}")
        while self._warnings:
            self._report(self._warnings.pop(0))

    def take_committed(self) -> list[TrainState]:
        """Return the progress in each checkpoint that has been finished since the last call."""
        committed = self._committed
        self._committed = []
        return committed

    def close(self) -> None:
        self.finish()
        if self._lease and self._world.index == 0:
            self._lease.release()
        self._lease = None

    def drain(self, cause: BaseException) -> None:
        """Let the save in flight be committed although the job is failing. One rank may call this alone."""
        save = self._in_flight
        self._in_flight = None
        if save:
            save.drain(_LOST_RANK_SECONDS if isinstance(cause, PeerError) else VISIBILITY_SECONDS)

    def _commit(self, lease: WriterLease, run: RunMetadata, states: Sequence[str], shards: list[ShardInfo]) -> None:
        """Commit a save and remove the expired checkpoints. This runs in rank 0's thread, once all shards are there."""
        folder = lease.temporary_folder(run.progress.iteration)
        write_tokenizer(folder, self._job.tokenizer_files)
        write_manifest(folder, run, states, {name: spec.shape for name, spec in self._store.specs.items()}, shards)
        lease.commit(run.progress.iteration)
        for path in self._retention.expired(lease.root, run):
            try:
                lease.remove(path)
            except OSError as error:
                self._warnings.append(f"warning: cannot remove {path} ({error_message(error)})")


class Snapshot:
    """Host memory for a copy of a rank's chunks. It is kept between saves, since pinning takes longer than copying."""

    def __init__(self, chunks: Sequence[StateChunk]) -> None:
        sizes_by_dtype = defaultdict(list)
        for chunk in chunks:
            for x in chunk.values:
                if x.is_cuda:
                    sizes_by_dtype[x.dtype].append(x.numel())
        pinned = {dtype: iter(pinned_zeros(sum(sizes), dtype).split(sizes)) for dtype, sizes in sizes_by_dtype.items()}

        def host_buffer(x: Tensor) -> Tensor:
            return next(pinned[x.dtype]).view(x.shape) if x.is_cuda else torch.empty(x.shape, dtype=x.dtype)

        self._copies = [chunk._replace(values=[host_buffer(x) for x in chunk.values]) for chunk in chunks]

    def take(self, chunks: Sequence[StateChunk], device: torch.device) -> list[StateChunk]:
        for host_chunk, chunk in zip(self._copies, chunks, strict=True):
            for target, source in zip(host_chunk.values, chunk.values, strict=True):
                target.copy_(source, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return self._copies


class _InFlightSave:
    """A thread that writes this rank's chunks and, on rank 0, calls `commit`. The chunks must not change meanwhile."""

    def __init__(
        self,
        lease: WriterLease,
        progress: TrainState,
        chunks: Sequence[StateChunk],
        world: Group,
        commit: Callable[[list[ShardInfo]], None],
    ) -> None:
        self.progress = progress
        self._lease = lease
        self._world = world
        self._folder = lease.temporary_folder(progress.iteration)
        self._error: BaseException | None = None
        self._written = threading.Event()  # this rank has written its shard, or has failed to
        self._deadline = math.inf  # for the done markers; it is set once all ranks have written, or the job fails
        self._deadline_changed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(chunks, commit), name="megalite-save", daemon=True)
        self._thread.start()

    def is_done(self) -> bool:
        """Return whether `finish` would return or fail without waiting. This is a collective."""
        status = [not self._written.is_set(), self._thread.is_alive(), self._error is not None]
        counts = torch.tensor(status, dtype=torch.float32, device=self._world.device)
        writing, running, failed = self._world.all_reduce(counts).wait().tolist()
        if not writing:
            self._give_up_after(VISIBILITY_SECONDS)
        return failed > 0 or running == 0

    def finish(self) -> None:
        """Return once the checkpoint is committed, or fail on all ranks. This is a collective."""
        self._written.wait()
        try:
            all_ranks_or_raise(self._world, self._raise_error)  # of a write
            self._give_up_after(VISIBILITY_SECONDS)
            self._thread.join()
            all_ranks_or_raise(self._world, self._raise_error)  # of the commit
        except UserError:
            self._give_up_after(-1)
            self._thread.join()
            if self._world.index == 0:
                shutil.rmtree(self._folder, ignore_errors=True)  # the disk may be full
            raise

    def drain(self, seconds: float) -> None:
        """Wait for this rank's shard, and up to `seconds` for the others' and the commit, with no collective."""
        self._written.wait()
        self._give_up_after(seconds)
        self._thread.join()
        # Every rank stays, since a launcher ends them all when one exits.
        while (
            self._error is None
            and self._lease.is_uncommitted(self.progress.iteration)
            and time.monotonic() < self._deadline
        ):
            time.sleep(0.05)

    def _give_up_after(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._deadline_changed.set()

    def _raise_error(self) -> None:
        error = self._error
        if isinstance(error, UserError | OSError):
            self._lease.check()  # a takeover shows up as a missing folder
            cause = f"{self._lease.root}: {error.strerror}" if isinstance(error, OSError) else error
            message = f"cannot save iteration {self.progress.iteration}: {cause}; earlier checkpoints are intact"
            raise UserError(message) from error
        if error:
            raise error

    def _run(self, chunks: Sequence[StateChunk], commit: Callable[[list[ShardInfo]], None]) -> None:
        try:
            self._write(chunks)
            self._written.set()
            if self._world.index == 0:
                shards = [self._take_done_marker(rank) for rank in range(self._world.size)]
                commit([shard for shard in shards if shard])
        except BaseException as error:
            self._error = error
        finally:
            self._written.set()

    def _done_marker(self, rank: int) -> Path:
        """Return the path of a rank's marker. It holds the rank's `ShardInfo`, or null if the rank owns nothing."""
        return self._folder / f"rank_{rank:05d}.json"

    def _write(self, chunks: Sequence[StateChunk]) -> None:
        try:
            retry_io(self._folder.mkdir, self._folder)  # without parents: a revoked lease must not come back
        except FileExistsError:
            retry_until_visible(self._folder.stat, self._folder)
        marker = self._done_marker(self._world.index)
        shard = write_shard(marker.with_suffix(".safetensors"), chunks) if chunks else None
        retry_io(lambda: marker.write_text(json.dumps(shard)), marker)

    def _take_done_marker(self, rank: int) -> ShardInfo | None:
        """Wait until this node sees all of a rank's marker and shard file. Remove the marker and return its content."""
        marker = self._done_marker(rank)
        shard_file = marker.with_suffix(".safetensors")
        pause = 0.004
        while True:
            with suppress(FileNotFoundError, ValueError):  # not visible yet, or only in part
                fields = json.loads(retry_io(marker.read_bytes, marker))
                shard = ShardInfo(*fields) if fields else None
                if shard is None or retry_io(shard_file.stat, shard_file).st_size == shard.size:
                    retry_io(lambda: marker.unlink(missing_ok=True), marker)
                    return shard
            self._lease.check()
            if time.monotonic() > self._deadline:
                raise UserError(f"rank 0 does not see {marker}; all ranks must share --save")
            self._deadline_changed.wait(pause)
            self._deadline_changed.clear()
            pause = min(2 * pause, 0.25)
            refresh_folder(self._folder)


def save_full_tensors(
    root: Path,
    run: RunMetadata,
    shards: Sequence[Sequence[str]],
    make: Callable[[str], Tensor],
    tokenizer_files: Mapping[str, bytes],
) -> None:
    """Save weights from one process, one file at a time. `shards` lists each file's names; `make` gives a tensor."""
    check_file_system(root)
    lease = WriterLease.acquire(root)
    folder = lease.temporary_folder(run.progress.iteration)
    folder.mkdir()
    write_tokenizer(folder, tokenizer_files)
    shapes = {}

    def full_chunk(name: str) -> StateChunk:
        values = make(name)
        shapes[name] = tuple(values.shape)
        return StateChunk(name, Box((0,) * values.dim(), shapes[name]), ["weight"], [values])

    written = []
    for number, names in enumerate(shards):
        written.append(write_shard(folder / f"shard_{number:05d}.safetensors", [full_chunk(name) for name in names]))
    write_manifest(folder, run, ["weight"], shapes, written)
    lease.commit(run.progress.iteration)
    lease.release()
