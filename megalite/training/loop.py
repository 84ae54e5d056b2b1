"""The training loop: steps, with logs, validations and saves between them."""

import time
from contextlib import closing, nullcontext
from datetime import datetime
from functools import partial
from pathlib import Path

from megalite.cluster.device import peak_flops
from megalite.cluster.signals import ControlRequest, RequestMonitor, compilers_shielded_from
from megalite.config.job import Config
from megalite.config.model import flops_per_token
from megalite.core.mpu import MPU
from megalite.data.dataloader import BatchLoader
from megalite.fs import retrying
from megalite.launcher_env import under_launcher
from megalite.training.metrics import Metrics
from megalite.training.profiling import Collector, Profiler, Timers
from megalite.training.recipe import Recipe
from megalite.training.schedule_check import RemainingSchedule, check_final_rate
from megalite.training.startup import Session, start


def train(config: Config, mpu: MPU, recipe: Recipe, requests: RequestMonitor | None = None) -> None:
    """Run a job to its end, or until it is to stop."""
    requests = requests or RequestMonitor(config, first=mpu.rank == 0)
    requests.write_status("running")  # first, or a failed start-up would leave an earlier job's status standing
    session = start(config, mpu, recipe)
    config = session.job.config  # as its checkpoint completes it
    peak = peak_flops(mpu.device, session.kernels.dtype)
    metrics = Metrics(session.trainer, _last_iteration(session), _flops_per_token(session), peak)
    try:
        with (
            requests.catching_terminal_signals(),
            compilers_shielded_from(requests.caught_signals) if session.kernels.compiled else nullcontext(),
            closing(Profiler(config, mpu)) as profiler,
            closing(Collector(config)) as collector,
        ):
            reason = None if config.run.skip_train else _run_steps(session, metrics, requests, profiler, collector)
        if reason is None:
            _evaluate_finally(session, metrics)
        requests.write_status(f"stopped: {reason}" if reason else "finished")
    except BaseException as error:
        session.saver.drain(error)
        metrics.close(failed=True)
        raise
    metrics.close(failed=False)
    session.close()
    if mpu.world.size == 1 and not under_launcher():  # a shell script that runs this should end too
        if reason == ControlRequest.INTERRUPT.value:
            raise KeyboardInterrupt
        if reason == ControlRequest.HANGUP.value:
            raise BrokenPipeError


def _flops_per_token(session: Session) -> int | None:
    """None for a script's own model or objective."""
    config = session.job.config
    if not session.trainer.modifications:
        return flops_per_token(config.model, session.job.vocab_size, config.data.seq_length)
    if config.logging.log_throughput:
        session.report("--log-throughput has no effect: only the stock GPT's FLOPs are known")
    return None


def _run_steps(
    session: Session, metrics: Metrics, requests: RequestMonitor, profiler: Profiler, collector: Collector
) -> str | None:
    """Return why the run stopped early, if it did."""
    trainer, config, progress = session.trainer, session.trainer.config, session.trainer.progress
    last_iteration, timers = _last_iteration(session), Timers(config, trainer.mpu)

    def due(interval: int | None) -> bool:
        return bool(interval and progress.iteration % interval == 0)

    def announce(event: str) -> None:
        session.report(f"[{event}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S}")

    announce("before the start of training step")
    while progress.iteration < last_iteration:
        profiler.before_step(progress.iteration + 1)
        agreed = _step(session, metrics, requests, timers)
        session.poll_save()
        if progress.iteration == last_iteration:
            check_final_rate(RemainingSchedule(config, trainer.scheduler, progress), session.report)
        stop = next((request for request in ControlRequest if request in agreed - {ControlRequest.SAVE}), None)

        if due(config.parallel.check_weight_hash_across_dp_replicas_interval):
            trainer.check_weights()
        if due(config.run.eval_interval) and session.data.valid is not None:
            if stop in (None, ControlRequest.DURATION):  # after the others, the job may have only seconds left
                _validate(session, metrics)
            progress.consumed_valid_samples += config.run.eval_iters * config.global_batch_size
        collector.after_step(progress.iteration, validated=due(config.run.eval_interval))
        reason = stop.value if stop else "interval" if due(config.run.exit_interval) else None
        waits = agreed or reason or progress.iteration == last_iteration
        if config.checkpoint.save and (waits or due(config.checkpoint.save_interval)):
            session.save()
        elif agreed:
            session.report("warning: nothing is saved, because there is no --save folder")
        if waits:
            session.finish_saves()
            retrying(partial(requests.remove_triggers, agreed), Path(config.checkpoint.save or "."))
        if reason:
            announce(f"exiting program {requests.wording(stop) or f'at iteration {progress.iteration}'}")
            return reason
    announce("after training is done")
    return None


def _step(session: Session, metrics: Metrics, requests: RequestMonitor, timers: Timers) -> frozenset[ControlRequest]:
    """Return the requests that all ranks now know of."""
    trainer, progress = session.trainer, session.trainer.progress
    if progress.iteration + 1 in trainer.config.run.iterations_to_skip:
        progress.iteration += 1
        progress.consumed_train_samples += trainer.config.batch_sizes.at(progress.consumed_train_samples)
        session.report(f"step {progress.iteration} is in --iterations-to-skip and was skipped")
        return frozenset()
    started = time.perf_counter()
    with timers.step(progress.iteration + 1):
        with trainer.mpu.timer.range("data"):
            microbatches = session.data.train.load(progress.consumed_train_samples)
        result = trainer.step(microbatches, requests.pending)
    metrics.step_done(result, time.perf_counter() - started)
    timers.log(progress.iteration)
    return result.requests


def _validate(session: Session, metrics: Metrics, split: str | None = None) -> None:
    consumed = session.trainer.progress.consumed_valid_samples
    for corpus, loader in [(None, session.data.valid), *session.data.valid_by_corpus.items()]:
        if loader is not None:
            metrics.evaluation_done(_evaluate(session, loader, consumed), split, corpus)


def _evaluate_finally(session: Session, metrics: Metrics) -> None:
    _validate(session, metrics, "validation")
    if session.data.test is not None:
        metrics.evaluation_done(_evaluate(session, session.data.test, 0), "test")


def _evaluate(session: Session, loader: BatchLoader, consumed: int) -> dict[str, float]:
    config = session.trainer.config
    starts = (consumed + number * config.global_batch_size for number in range(config.run.eval_iters))
    return session.trainer.evaluate(map(loader.load, starts))


def _last_iteration(session: Session) -> int:
    progress = session.trainer.progress
    return session.trainer.config.last_iteration(progress.iteration, progress.consumed_train_samples)
