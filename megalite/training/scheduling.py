"""Which learning-rate schedule a job follows: its flags', its checkpoint's, or a cool-down from the checkpoint's."""

import dataclasses

from megalite.checkpoint.resume import ResolvedJob
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.core.train_state import TrainState
from megalite.errors import Report, UserError
from megalite.training.restore import resumes_optimizer
from megalite.training.schedule_check import RemainingSchedule, check_schedule


def scheduler_of(job: ResolvedJob) -> LRScheduler:
    flags = job.config.checkpoint
    scheduler = LRScheduler.of(job.config)
    if job.config.schedule.cooldown_iters:
        return _cooldown_of(job, scheduler)
    stored = job.resumed.schedule if job.resumed and resumes_optimizer(job) else {}
    if flags.use_checkpoint_opt_param_scheduler:
        return dataclasses.replace(scheduler, **stored)
    changes = scheduler.changes_from(stored)
    if changes and not _follows_flags(job):
        if stored.get("cooldown_iters"):
            steps = stored["cooldown_iters"]
            raise UserError(
                f"the checkpoint is of a cool-down; give --cooldown-iters {steps} to go on with it, "
                "or --override-opt_param-scheduler to follow the flags' schedule"
            )
        raise UserError(
            f"the learning-rate schedule differs from the checkpoint's ({', '.join(changes)}); "
            "add --override-opt_param-scheduler or --use-checkpoint-opt_param-scheduler"
        )
    return scheduler


def _follows_flags(job: ResolvedJob) -> bool:
    flags = job.config.checkpoint
    return flags.override_opt_param_scheduler or (job.branches and not flags.use_checkpoint_opt_param_scheduler)


def _cooldown_of(job: ResolvedJob, of_flags: LRScheduler) -> LRScheduler:
    run = job.resumed
    steps = job.config.schedule.cooldown_iters
    assert run and steps
    earlier = dataclasses.replace(of_flags, **run.schedule)
    start = job.config.train_iters - steps
    scheduler = of_flags.cooldown(earlier, run.progress.scheduled_samples, start, steps)
    if earlier.cooldown_iters and not job.branches:  # a requeue
        scheduler = dataclasses.replace(scheduler, lr=earlier.lr, decoupled_lr=earlier.decoupled_lr)
        changes = scheduler.changes_from(run.schedule)
        if changes and not _follows_flags(job):
            raise UserError(
                f"the cool-down differs from the one that the checkpoint is in ({', '.join(changes)}); "
                "add --override-opt_param-scheduler, or begin another with --branch-from"
            )
    if scheduler.lr <= scheduler.min_lr:
        raise UserError(
            f"--cooldown-iters: the learning rate after step {start:,} is {scheduler.lr:.3e}, which is not above "
            f"--min-lr {scheduler.min_lr:g}; branch from another step, or lower --min-lr"
        )
    return scheduler


def check_remaining_schedule(job: ResolvedJob, report: Report) -> None:
    if job.config.run.skip_train:
        return
    scheduler = scheduler_of(job)
    progress = job.resumed.progress if job.resumed else TrainState()
    last_iteration = job.config.last_iteration(progress.iteration, progress.consumed_train_samples)
    if job.branches and last_iteration <= progress.iteration:
        raise UserError(
            f"the branch has no step to take: its parent is at step {progress.iteration:,}, and lengths count "
            "from step 0; raise --train-iters or --train-samples, or give --cooldown-iters"
        )
    earlier = None
    cools_down = bool(job.config.schedule.cooldown_iters)
    if cools_down:
        report(
            f"cool-down: from {scheduler.lr:.3e}, the rate after step {scheduler.cooldown_start:,}, "
            f"to --min-lr {scheduler.min_lr:g}, with --lr-wsd-decay-style {scheduler.lr_wsd_decay_style}; "
            "--lr and the flags of its warm-up and decay have no effect"
        )
    if not (job.resumed and resumes_optimizer(job)):
        progress = dataclasses.replace(progress, scheduled_samples=0)
    elif not cools_down and (changes := LRScheduler.of(job.config).changes_from(job.resumed.schedule)):
        earlier = dataclasses.replace(scheduler, **job.resumed.schedule)
        winner = "flags'" if _follows_flags(job) else "checkpoint's"
        report(f"warning: the flags' schedule differs from the checkpoint's ({', '.join(changes)}); the {winner} holds")
    check_schedule(RemainingSchedule(job.config, scheduler, progress, earlier, _follows_flags(job)), report)
