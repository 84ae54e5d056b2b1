"""A script's callbacks: what they are told after a step, an evaluation and a save, and what they can ask for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

import torch

from megalite.checkpoint.folder import checkpoint_path
from megalite.cluster.signals import ControlRequest
from megalite.core.train_state import TrainState
from megalite.errors import UserError
from megalite.training.metrics import Metrics
from megalite.training.startup import Session


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a callback is given. All fields but `rank` are the same on every rank."""

    step: int
    samples: int  # consumed by training so far
    tokens: int
    rank: int
    metrics: Mapping[str, float]  # under their tags in the dashboards
    skipped: bool = False  # after a step: whether it made no update
    checkpoint: Path | None = None  # after a save
    _logged: dict[str, float] = field(default_factory=dict, repr=False)
    _requests: set[ControlRequest] = field(default_factory=set, repr=False)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Record values in the log and the dashboards. Of a name that several ranks give, the mean is recorded."""
        for name, value in values.items():
            try:
                self._logged[str(name)] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise UserError(f"event.log takes single numbers, and {name!r} is a {type(value).__name__}") from None

    def request_save(self) -> None:
        """Save before the next step. One rank's request is enough."""
        self._requests.add(ControlRequest.SAVE)

    def request_stop(self) -> None:
        """Save and end the job before the next step. One rank's request is enough."""
        self._requests.add(ControlRequest.CALLBACK)


class Callback:
    """Override any of these. Every rank calls them, at the same points and in the same order."""

    def after_step(self, event: Event) -> None:
        """Called after each step, also one that was skipped."""

    def after_evaluation(self, event: Event) -> None:
        """Called after each validation, with the losses of all its sets, and after the test."""

    def after_save(self, event: Event) -> None:
        """Called once a checkpoint is committed. With --async-save, that may be some steps after `event.step`."""


def check_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError("callbacks must be a list of instances of megalite.Callback's subclasses")


class CallbackRunner:
    """Calls a job's callbacks, and has the ranks agree on their requests. With no callback it costs nothing."""

    def __init__(self, callbacks: Sequence[Callback], session: Session, metrics: Metrics) -> None:
        self._callbacks = callbacks
        self._session = session
        self._metrics = metrics
        self._requests: set[ControlRequest] = set()

    def after_step(self, values: Mapping[str, float], *, skipped: bool) -> None:
        progress = self._session.trainer.progress
        prints = progress.iteration % self._session.job.config.logging.log_interval == 0
        self._call("after_step", progress, prints=prints, metrics=values, skipped=skipped)

    def after_evaluation(self, values: Mapping[str, float]) -> None:
        self._call("after_evaluation", self._session.trainer.progress, metrics=values)

    def after_saves(self) -> None:
        """Report the checkpoints that have been committed since the last call."""
        for progress in self._session.saver.take_committed():
            if self._callbacks:  # the path takes a look at the file system
                path = checkpoint_path(Path(str(self._session.job.config.checkpoint.save)), progress.iteration)
                self._call("after_save", progress, metrics={}, checkpoint=path)

    def take_requests(self) -> frozenset[ControlRequest]:
        requests = frozenset(self._requests)
        self._requests.clear()
        return requests

    def _call(self, hook: str, progress: TrainState, *, prints: bool = True, **fields: Any) -> None:
        """`fields` are the event's, beside those of `progress`."""
        methods = [getattr(callback, hook) for callback in self._callbacks]
        if all(getattr(method, "__func__", None) is getattr(Callback, hook) for method in methods):
            return  # none overrides it, so the step is spared a host sync
        event = Event(
            step=progress.iteration,
            samples=progress.consumed_train_samples,
            tokens=progress.consumed_train_tokens,
            rank=self._session.trainer.mpu.rank,
            **fields,
        )
        for method in methods:
            method(event)

        world = self._session.trainer.mpu.world
        requests = (ControlRequest.SAVE, ControlRequest.CALLBACK)
        local = [bool(event._logged), *(request in event._requests for request in requests)]
        counts = world.all_reduce(torch.tensor(local, dtype=torch.float32, device=world.device)).wait()
        ranks_with_values, *ranks_requesting = counts.tolist()
        self._requests |= {request for request, ranks in zip(requests, ranks_requesting, strict=True) if ranks}
        if ranks_with_values:
            by_name = defaultdict(list)
            for logged in world.gather_json(event._logged):
                for name, value in logged.items():
                    by_name[name].append(value)
            self._metrics.callback_logged(
                {name: sum(each) / len(each) for name, each in by_name.items()}, prints=prints
            )
