"""A job's saves, one at a time. All ranks make the same calls in the same order."""

import copy
import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megalite.checkpoint import faults
from megalite.checkpoint.claim import Claim
from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.origin import ResolvedJob
from megalite.checkpoint.retention import Retention
from megalite.checkpoint.save import Save, Snapshot, owned_parts
from megalite.checkpoint.tokenizer import tokenizer_checksums
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.train_state import TrainState
from megalite.core.zero.store import ParameterStore
from megalite.errors import PeerError, Report, UserError, describe

_SECONDS_FOR_A_LOST_RANK = 5  # it may have left its receipt, and it will not if it has not


class CheckpointSaver:
    def __init__(self, job: ResolvedJob, store: ParameterStore, world: Group, report: Report) -> None:
        self._job, self._store, self._report = job, store, report
        self._flags, self._world = job.config.checkpoint, world
        self._claim: Claim | None = None
        self._retention: Retention | None = None
        self._tokenizer_checksums = tokenizer_checksums(job.tokenizer_files)
        self._snapshot: Snapshot | None = None
        self._in_flight: Save | None = None
        self._warnings: list[str] = []  # from the thread, which does not print
        run = job.resumed  # only the first rank's record is published, so the ranks need not draw alike
        self._lineage = run.lineage if run and run.origin == "megalite" else secrets.token_hex(8)

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def claim(self) -> Claim:
        """Take --save from any earlier job, and check that all ranks see it."""
        if self._claim is None:
            assert self._flags.save is not None
            root, world = Path(self._flags.save), self._world
            path = root / all_ranks_or_raise(world, lambda: "" if world.index else Claim.take(root).path.name)[0]
            all_ranks_or_raise(world, lambda: bool(faults.patiently(path.stat, root)))
            self._claim = Claim(path)
        return self._claim

    def start(
        self,
        progress: TrainState,
        *,
        optimizer_states: Sequence[str],
        schedule: dict[str, Any],
        modifications: list[str],
        data: dict[str, Any] | None,
    ) -> None:
        """The last three go into the `RunMetadata` as they are."""
        self.finish()
        claim = self.claim()
        self._store.check_replicas(progress.iteration)
        states = ["weight", *(() if self._flags.no_save_optim else optimizer_states)]
        parts, run = owned_parts(self._store, states), self._record(progress, schedule, modifications, data)
        if self._flags.async_save:
            self._snapshot = self._snapshot or Snapshot(parts)
            parts = self._snapshot.take(parts, self._world.device)
        elif self._world.device.type == "cuda":  # the thread reads the device, from another stream perhaps
            torch.cuda.synchronize(self._world.device)
        shapes = {name: spec.shape for name, spec in self._store.specs.items()}
        after = functools.partial(self._thin_out, claim, run)
        self._in_flight = Save(claim, run, states, shapes, parts, self._job.tokenizer_files, self._world, after)
        if not self._flags.async_save:
            self.finish()

    def poll(self) -> None:
        if self._in_flight and self._in_flight.is_over():
            self.finish()

    def finish(self) -> None:
        if save := self._in_flight:
            try:
                save.finish()
            except UserError:
                self._in_flight = None  # but after an interrupt, it is still to be waited for
                raise
            self._in_flight = None
            self._report(f"  successfully saved checkpoint from iteration {save.iteration:7d} to {self._flags.save}")
            while self._warnings:
                self._report(self._warnings.pop(0))

    def close(self) -> None:
        self.finish()
        if self._claim and self._world.index == 0:
            self._claim.release()
        self._claim = None

    def drain(self, cause: BaseException) -> None:
        """Let a save in flight be published although the job is failing. One rank may call this alone."""
        if save := self._in_flight:
            self._in_flight = None
            save.drain(_SECONDS_FOR_A_LOST_RANK if isinstance(cause, PeerError) else faults.PATIENCE)

    def _record(
        self, progress: TrainState, schedule: dict[str, Any], modifications: list[str], data: dict[str, Any] | None
    ) -> RunMetadata:
        job, config = self._job, self._job.config
        return RunMetadata(
            flags=config.stored_flags(),
            script_flags=config.stored_script_flags(),
            modifications=modifications,
            vocab_size=job.vocab_size,
            tokenizer=job.tokenizer.identity if job.tokenizer else "",
            tokenizer_files=self._tokenizer_checksums,
            schedule=schedule,
            train_samples=config.train_samples,
            progress=copy.deepcopy(progress),
            data=data,
            lineage=self._lineage,
        )

    def _thin_out(self, claim: Claim, published: RunMetadata) -> None:
        if self._retention is None:
            damaged = [Path(path) for path in self._job.source.damaged] if self._job.source else []
            self._retention = Retention(claim.root, self._flags, damaged)
        for path in self._retention.expired(published):
            try:
                claim.remove(path)
            except OSError as error:
                self._warnings.append(f"warning: cannot remove {path} ({describe(error)})")
