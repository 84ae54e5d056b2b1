"""The training loop: steps, with logs, validations and checkpoints between them."""

import time
from collections.abc import Collection
from contextlib import closing, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

from megalite.cluster.signals import ControlRequest, RequestMonitor, compilers_shielded_from
from megalite.config.job import Config
from megalite.core.mpu import MPU
from megalite.data.dataloader import BatchLoader
from megalite.fs import retry_io
from megalite.launcher_env import under_launcher
from megalite.training.metrics import Metrics
from megalite.training.profiling import ManualGC, Profiler, Timers
from megalite.training.recipe import Recipe
from megalite.training.schedule_check import RemainingSchedule, check_final_rate
from megalite.training.startup import Session, start


def train(config: Config, mpu: MPU, recipe: Recipe, requests: RequestMonitor | None = None) -> None:
    """Run a job to its end, or until it is asked to stop."""
    requests = requests or RequestMonitor(config, first=mpu.rank == 0)
    requests.write_status("running")  # first, or a failed start-up would leave an earlier job's status standing
    session = start(config, mpu, recipe)
    config = session.job.config  # as its checkpoint completes it
    metrics = Metrics(session)
    try:
        with (
            requests.catching_terminal_signals(),
            compilers_shielded_from(requests.caught_signals) if session.kernels.compiled else nullcontext(),
            closing(Profiler(config, mpu)) as profiler,
            closing(ManualGC(config)) as manual_gc,
        ):
            stop_reason = None if config.run.skip_train else _run_steps(session, metrics, requests, profiler, manual_gc)
        if stop_reason is None:
            _validate(session, metrics, "validation")
            if session.data.test is not None:
                metrics.evaluation_done(_evaluate(session, session.data.test, 0), "test")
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


def _run_steps(
    session: Session, metrics: Metrics, monitor: RequestMonitor, profiler: Profiler, manual_gc: ManualGC
) -> str | None:
    """Return why the run stopped early, if it did."""
    trainer = session.trainer
    config = trainer.config
    progress = trainer.progress
    timers = Timers(config, trainer.mpu)
    last_iteration = config.last_iteration(progress.iteration, progress.consumed_train_samples)

    def due(interval: int | None) -> bool:
        return bool(interval and progress.iteration % interval == 0)

    def announce(event: str) -> None:
        session.report(f"[{event}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S}")

    if config.checkpoint.save and session.job.branches_from_latest:
        session.save()  # or a requeue before the first save might find a later checkpoint there
    announce("before the start of training step")
    while progress.iteration < last_iteration:
        profiler.before_step(progress.iteration + 1)
        requests = _step(session, metrics, monitor, timers)
        session.saver.poll()
        is_last = progress.iteration == last_iteration
        if is_last:
            check_final_rate(RemainingSchedule(config, trainer.scheduler, progress), session.report)
        if due(config.parallel.check_weight_hash_across_dp_replicas_interval):
            trainer.store.check_replicas(progress.iteration)

        stop = _first_stop_request(requests)
        if due(config.run.eval_interval) and session.data.valid is not None:
            if stop in (None, ControlRequest.DURATION):  # after the others, the job may have only seconds left
                _validate(session, metrics)
            progress.consumed_valid_samples += config.run.eval_iters * config.global_batch_size
        manual_gc.after_step(progress.iteration, validated=due(config.run.eval_interval))

        exits = stop is not None or due(config.run.exit_interval)
        waits_for_save = bool(requests) or exits or is_last
        if config.checkpoint.save and (waits_for_save or due(config.checkpoint.save_interval)):
            session.save()
        elif requests:
            session.report("warning: nothing is saved, because there is no --save folder")
        if waits_for_save:
            session.saver.finish()
            retry_io(partial(monitor.remove_triggers, requests), Path(config.checkpoint.save or "."))
        if exits:
            announce(f"exiting program {monitor.wording(stop) or f'at iteration {progress.iteration}'}")
            return stop.value if stop else "interval"
    announce("after training is done")
    return None


def _step(session: Session, metrics: Metrics, monitor: RequestMonitor, timers: Timers) -> frozenset[ControlRequest]:
    """Return the requests to save or to stop that all ranks now know of."""
    trainer = session.trainer
    progress = trainer.progress
    if progress.iteration + 1 in trainer.config.run.iterations_to_skip:
        progress.advance(trainer.config.batch_sizes.at(progress.consumed_train_samples), trainer.config.data.seq_length)
        session.report(f"step {progress.iteration} is in --iterations-to-skip and was skipped")
        return frozenset()
    started = time.perf_counter()
    with timers.step(progress.iteration + 1):
        result = trainer.train_step(session.data.train.load, monitor.pending)
    metrics.step_done(result, time.perf_counter() - started)
    timers.log(progress.iteration)
    return result.requests


def _first_stop_request(requests: Collection[ControlRequest]) -> ControlRequest | None:
    stops = [request for request in ControlRequest if request in requests and request is not ControlRequest.SAVE]
    return stops[0] if stops else None


def _validate(session: Session, metrics: Metrics, final_split: str | None = None) -> None:
    consumed = session.trainer.progress.consumed_valid_samples
    for corpus, loader in [(None, session.data.valid), *session.data.valid_by_corpus.items()]:
        if loader is not None:
            metrics.evaluation_done(_evaluate(session, loader, consumed), final_split, corpus)


def _evaluate(session: Session, loader: BatchLoader, consumed: int) -> dict[str, float]:
    config = session.trainer.config
    starts = (consumed + index * config.global_batch_size for index in range(config.run.eval_iters))
    return session.trainer.evaluate(map(loader.load, starts))
