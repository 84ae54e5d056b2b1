"""The training loop: steps, with logs, validations, checkpoints and callbacks between them."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

from megalite.cluster.signals import ControlRequest, RequestMonitor, compilers_shielded_from
from megalite.config.job import Config
from megalite.core.mpu import MPU
from megalite.fs import retry_io
from megalite.launcher_env import under_launcher
from megalite.training.callbacks import Callback, CallbackRunner
from megalite.training.evaluation import Evaluation, evaluate_test_data, validate
from megalite.training.metrics import Metrics
from megalite.training.profiling import ManualGC, Profiler, Timers
from megalite.training.recipe import Recipe
from megalite.training.schedule_check import RemainingSchedule, check_final_rate
from megalite.training.startup import Session, start


def train(
    config: Config, mpu: MPU, recipe: Recipe, requests: RequestMonitor | None = None, callbacks: Sequence[Callback] = ()
) -> None:
    """Run a job to its end, or until it is asked to stop."""
    requests = requests or RequestMonitor(config, first=mpu.rank == 0)
    requests.write_status("running")  # first, or a failed start-up would leave an earlier job's status standing
    session = start(config, mpu, recipe)
    config = session.job.config  # as its checkpoint completes it
    metrics = Metrics(session)
    loop = _Loop(session, metrics, requests, callbacks)
    try:
        with (
            requests.catching_terminal_signals(),
            compilers_shielded_from(requests.caught_signals) if session.kernels.compiled else nullcontext(),
            closing(Profiler(config, mpu)) as profiler,
            closing(ManualGC(config)) as manual_gc,
        ):
            stop_reason = None if config.run.skip_train else loop.run_steps(profiler, manual_gc)
        if stop_reason is None:
            loop.evaluate_at_end()
        requests.write_status(f"stopped: {stop_reason}" if stop_reason else "finished")
    except BaseException as error:
        session.saver.drain(error)
        metrics.close(failed=True)
        raise
    metrics.close(failed=False)
    session.close()
    if mpu.world.size == 1 and not under_launcher():  # a shell script that runs this should end too
        if stop_reason == ControlRequest.INTERRUPT.value:
            raise KeyboardInterrupt
        if stop_reason == ControlRequest.HANGUP.value:
            raise BrokenPipeError


class _Loop:
    def __init__(
        self, session: Session, metrics: Metrics, monitor: RequestMonitor, callbacks: Sequence[Callback]
    ) -> None:
        self._session = session
        self._config = session.trainer.config
        self._progress = session.trainer.progress
        self._metrics = metrics
        self._monitor = monitor
        self._callbacks = CallbackRunner(callbacks, session, metrics)
        self._timers = Timers(self._config, session.trainer.mpu)
        if self._config.logging.log_layer_stats_interval and not (callbacks or self._config.logging.has_dashboard):
            session.report(
                "warning: nothing records --log-layer-stats-interval; add --tensorboard-dir or --wandb-project"
            )

    def run_steps(self, profiler: Profiler, manual_gc: ManualGC) -> str | None:
        """Return why the run stopped early, if it did."""
        session = self._session
        config = self._config
        progress = self._progress
        last_iteration = config.last_iteration(progress.iteration, progress.consumed_train_samples)
        if config.checkpoint.save and session.job.branches_from_latest:
            session.save()  # or a requeue before the first save might find a later checkpoint there
        self._announce("before the start of training step")
        while progress.iteration < last_iteration:
            profiler.before_step(progress.iteration + 1)
            requests = self._step()
            session.saver.poll()
            self._callbacks.after_saves()
            is_last = progress.iteration == last_iteration
            if is_last:
                check_final_rate(RemainingSchedule(config, session.trainer.scheduler, progress), session.report)
            if self._is_due(config.parallel.check_weight_hash_across_dp_replicas_interval):
                session.trainer.store.check_replicas(progress.iteration)

            validates = config.run.validates_at(progress.iteration)
            if validates:
                self._validate(requests)
            manual_gc.after_step(progress.iteration, validated=validates)

            requests |= self._callbacks.take_requests()
            at_exit_interval = self._is_due(config.run.exit_interval)
            self._save(requests, waits=bool(requests) or at_exit_interval or is_last)
            requests |= self._callbacks.take_requests()  # from `after_save`, so this step is being saved already
            stop = _first_stop_request(requests)
            if stop or at_exit_interval:
                self._finish_save()
                self._announce(f"exiting program {self._monitor.wording(stop) or f'at iteration {progress.iteration}'}")
                return stop.value if stop else "interval"
        self._announce("after training is done")
        return None

    def evaluate_at_end(self) -> None:
        self._log_evaluation(validate(self._session), "validation")
        self._log_evaluation(evaluate_test_data(self._session), "test")

    def _step(self) -> frozenset[ControlRequest]:
        """Return the requests to save or to stop that all ranks now know of."""
        config = self._config
        progress = self._progress
        if progress.iteration + 1 in config.run.iterations_to_skip:
            progress.advance(config.batch_sizes.at(progress.consumed_train_samples), config.data.seq_length)
            self._session.report(f"step {progress.iteration} is in --iterations-to-skip and was skipped")
            self._callbacks.after_step({}, skipped=True)
            return frozenset()
        started = time.perf_counter()
        with self._timers.step(progress.iteration + 1):
            result = self._session.trainer.train_step(self._session.data.train.load, self._monitor.pending)
        values = self._metrics.step_done(result, time.perf_counter() - started)
        self._timers.log(progress.iteration)
        self._callbacks.after_step(values, skipped=result.skipped)
        return result.requests

    def _validate(self, requests: Collection[ControlRequest]) -> None:
        if _first_stop_request(requests) in (None, ControlRequest.DURATION):  # else the job may have only seconds left
            self._log_evaluation(validate(self._session))
        if self._session.data.validates and not self._config.run.full_validation:
            self._progress.consumed_valid_samples += self._config.eval_samples

    def _log_evaluation(self, results: Iterable[Evaluation], final_split: str | None = None) -> None:
        values = self._metrics.evaluation_done(results, final_split)
        if values:
            self._callbacks.after_evaluation(values)

    def _save(self, requests: Collection[ControlRequest], *, waits: bool) -> None:
        """Start a save if one is due. With `waits`, one is, and it is committed on return."""
        flags = self._config.checkpoint
        if flags.save and (waits or self._is_due(flags.save_interval)):
            self._session.save()
            self._callbacks.after_saves()
        elif requests:
            self._session.report("warning: nothing is saved, because there is no --save folder")
        if waits:
            self._finish_save()
            retry_io(partial(self._monitor.remove_triggers, requests), Path(flags.save or "."))

    def _finish_save(self) -> None:
        self._session.saver.finish()
        self._callbacks.after_saves()

    def _is_due(self, interval: int | None) -> bool:
        return bool(interval and self._progress.iteration % interval == 0)

    def _announce(self, event: str) -> None:
        self._session.report(f"[{event}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S}")


def _first_stop_request(requests: Collection[ControlRequest]) -> ControlRequest | None:
    stops = [request for request in ControlRequest if request in requests and request is not ControlRequest.SAVE]
    return stops[0] if stops else None
