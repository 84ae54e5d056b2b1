"""The learning rates of the steps that a run has left, and whether they are what a user can have meant."""

import bisect
import math
from dataclasses import dataclass

from megalite.config.job import Config
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.core.train_state import TrainState
from megalite.errors import Report, UserError


@dataclass(frozen=True)
class RemainingSchedule:
    """Steps are numbered as in the log. Only those of --iterations-to-skip are taken to be skipped."""

    config: Config
    scheduler: LRScheduler
    progress: TrainState
    earlier: LRScheduler | None = None  # the checkpoint's, if the run resumes one

    @property
    def steps(self) -> range:
        last = self.config.last_iteration(self.progress.iteration, self.progress.consumed_train_samples)
        return range(self.progress.iteration + 1, last + 1)

    def samples_before(self, step: int) -> int:
        """The scheduler's position when `step` makes its update."""
        first = self.progress.iteration + 1
        skipped = {number for number in self.config.run.iterations_to_skip if first <= number < step}
        lost = sum(self._consumed_before(number + 1) - self._consumed_before(number) for number in skipped)
        return self.progress.scheduled_samples + self._consumed_before(step) - self._consumed_before(first) - lost

    @property
    def final_samples(self) -> int:
        return self.samples_before(max(self.steps.stop, self.steps.start))

    def rate(self, step: int) -> float:
        return self.scheduler.at(self.samples_before(step)).lr

    def first_step_past(self, samples: float) -> int:
        """The first that begins beyond that position, or else the step after the last."""
        return self.steps.start + bisect.bisect_right(self.steps, samples, key=self.samples_before)

    @property
    def peak_step(self) -> int:
        """The rate rises through the warm-up, and never after it."""
        after_warmup = self.first_step_past(self.scheduler.lr_warmup_samples)
        return max((step for step in (after_warmup - 1, after_warmup) if step in self.steps), key=self.rate)

    @property
    def decay_steps(self) -> range:
        """Those whose samples lie in the decay."""
        start, end = self.scheduler.decay_span
        if start >= end or self.final_samples <= start:
            return range(0)
        return range(max(self.first_step_past(start) - 1, self.steps.start), self.first_step_past(end - 1))

    @property
    def warms_up_again(self) -> bool:
        """As when a larger batch has stretched --lr-warmup-iters past the run's position."""
        if self.earlier is None or not self.config.schedule.lr_warmup_iters:
            return False
        return self.earlier.lr_warmup_samples < self.progress.scheduled_samples <= self.scheduler.lr_warmup_samples

    def _consumed_before(self, step: int) -> int:
        steps = step - 1 - self.progress.iteration
        return self.config.batch_sizes.samples_after(steps, self.progress.consumed_train_samples)


def check_schedule(left: RemainingSchedule, report: Report) -> None:
    """At start-up: describe the schedule, refuse one that trains nothing, and warn of one that does not fit the run."""
    if not left.steps:
        return
    first, peak, last = left.steps[0], left.peak_step, left.steps[-1]
    if _trains_nothing(left):
        raise UserError(f"the learning rate is 0 in every step that is left, {first:,} to {last:,}: {_why_zero(left)}")

    decay = left.decay_steps
    report(
        f"schedule: the rate is {left.rate(first):.3e} at step {first:,}, peaks with {left.rate(peak):.3e} at step "
        f"{peak:,}, and is {left.rate(last):.3e} at step {last:,}; "
        + (f"it decays in steps {decay[0]:,} to {decay[-1]:,}" if decay else "no step of the decay is among them")
    )
    shortfall, idle_steps, jump = _describe_shortfall(left), _describe_idle_steps(left), _describe_jump(left)
    problems = [problem for problem in (jump, shortfall and f"the run will end {shortfall}", idle_steps) if problem]
    if not problems:
        return
    ends_early = left.scheduler.lr_decay_samples < left.final_samples and left.scheduler.lr_decay_style != "constant"
    outlasts_warmup = left.final_samples > left.scheduler.lr_warmup_samples or left.warms_up_again
    if (shortfall or ends_early) and outlasts_warmup:
        problems.append(f"for the decay to end with the run, give {_flags_to_end_with_the_run(left)}")
    report(f"warning: {'; '.join(problems)}")


def check_final_rate(left: RemainingSchedule, report: Report) -> None:
    """After the last step. Steps that were skipped have not moved the schedule."""
    if shortfall := _describe_shortfall(left):
        config, progress = left.config, left.progress
        missing = left.scheduler.lr_decay_samples - progress.scheduled_samples
        end = progress.consumed_train_samples + missing
        length = f"--train-samples {end}"
        if config.run.train_iters:
            steps = config.batch_sizes.steps_within(end, progress.consumed_train_samples)
            length = f"--train-iters {progress.iteration + steps}"
        report(
            f"warning: the run has ended {shortfall}; "
            f"to finish the decay, resume with {length} --use-checkpoint-opt_param-scheduler"
        )


def _trains_nothing(left: RemainingSchedule) -> bool:
    """With --lr 0, it is --decoupled-lr that was meant to train, if anything was."""
    flags, rates = left.config.schedule, left.scheduler.at(left.samples_before(left.peak_step))
    if flags.lr > 0:
        return rates.lr == 0
    return bool(flags.decoupled_lr) and rates.lr == rates.decoupled_lr == 0


def _describe_jump(left: RemainingSchedule) -> str | None:
    """None unless the next step's rate is off by more than 1% from what the checkpoint's schedule gives it."""
    if left.earlier is None:
        return None
    first = left.steps[0]
    expected = left.earlier.at(left.samples_before(first)).lr
    if math.isclose(left.rate(first), expected, rel_tol=0.01):
        return None
    return f"at step {first:,} the learning rate jumps from the checkpoint's {expected:.3e} to {left.rate(first):.3e}"


def _describe_idle_steps(left: RemainingSchedule) -> str | None:
    """Those after a decay to 0."""
    first, last = left.first_step_past(left.scheduler.lr_decay_samples - 1), left.steps[-1]
    if first > last or left.rate(last) > 0 or left.scheduler.lr == 0:
        return None
    return f"steps {first:,} to {last:,} have a learning rate of 0"


def _describe_shortfall(left: RemainingSchedule) -> str | None:
    """None unless the run ends a whole step or more before its decay does, and so at a higher rate."""
    scheduler = left.scheduler
    missing = scheduler.lr_decay_samples - left.final_samples
    final, floor = scheduler.at(left.final_samples).lr, scheduler.at(scheduler.lr_decay_samples).lr
    aims_at_an_end = scheduler.lr_decay_style != "inverse-square-root"
    if missing < left.config.global_batch_size or final <= floor or not aims_at_an_end:
        return None
    return f"at a learning rate of {final:.3e}, {missing:,} samples before its schedule ends at {floor:.3e}"


def _why_zero(left: RemainingSchedule) -> str:
    scheduler, position = left.scheduler, left.progress.scheduled_samples
    if position < scheduler.lr_decay_samples:
        return "the warm-up starts there; train for more steps, or give --lr-warmup-init. --lr 0 asks for that rate"
    return (
        f"the decay ends at {scheduler.lr_decay_samples:,} samples, and the run is at {position:,} "
        f"(flags in iterations are multiplied by the present global batch, {left.config.global_batch_size}). "
        f"To cool down over those steps, give {_flags_to_end_with_the_run(left)}. --lr 0 asks for a rate of 0"
    )


def _flags_to_end_with_the_run(left: RemainingSchedule) -> str:
    config, scheduler = left.config, left.scheduler
    words = [_length_flag(config, "lr_decay", left.final_samples)]
    samples_left = left.final_samples - left.progress.scheduled_samples
    if scheduler.lr_decay_style == "WSD" and not 0 < scheduler.lr_wsd_decay_samples <= samples_left:
        words.append(_length_flag(config, "lr_wsd_decay", samples_left))
    if left.earlier and left.warms_up_again:
        words.append(_length_flag(config, "lr_warmup", int(left.earlier.lr_warmup_samples)))
    if left.progress.scheduled_samples and not config.checkpoint.override_opt_param_scheduler:
        words.append("--override-opt_param-scheduler")
        if config.checkpoint.use_checkpoint_opt_param_scheduler:
            words.append("(in place of --use-checkpoint-opt_param-scheduler)")
    return " ".join(words)


def _length_flag(config: Config, stem: str, samples: int) -> str:
    """In the unit that the command line has, if the length can be said in it."""
    name, batch = "--" + stem.replace("_", "-"), config.global_batch_size
    if getattr(config.schedule, f"{stem}_iters") is None:
        return f"{name}-samples {samples}"
    if samples % batch == 0:
        return f"{name}-iters {samples // batch}"
    return f"{name}-samples {samples} (in place of {name}-iters)"
