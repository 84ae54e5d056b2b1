"""The learning rates of the steps that a run has left, and whether they are what a user can have meant."""

import bisect
import math
from dataclasses import dataclass

from megalite.config.job import Config
from megalite.core.optimizer.lr_scheduler import LRScheduler, Rates
from megalite.core.train_state import TrainState
from megalite.errors import Report, UserError


@dataclass(frozen=True)
class RemainingSchedule:
    """Steps are numbered as in the log. Only those of --iterations-to-skip are taken to be skipped."""

    config: Config
    scheduler: LRScheduler
    progress: TrainState
    earlier: LRScheduler | None = None  # the checkpoint's, if the run resumes one
    follows_flags: bool = False  # even where they differ from the checkpoint's schedule

    @property
    def steps(self) -> range:
        last = self.config.last_iteration(self.progress.iteration, self.progress.consumed_train_samples)
        return range(self.progress.iteration + 1, last + 1)

    def samples_before(self, step: int) -> int:
        """Return the scheduler's position when `step` makes its update."""
        first = self.progress.iteration + 1
        skipped = {number for number in self.config.run.iterations_to_skip if first <= number < step}
        lost = sum(self._consumed_before(number + 1) - self._consumed_before(number) for number in skipped)
        return self.progress.scheduled_samples + self._consumed_before(step) - self._consumed_before(first) - lost

    @property
    def final_samples(self) -> int:
        return self.samples_before(max(self.steps.stop, self.steps.start))

    def rates(self, step: int) -> Rates:
        return self.scheduler.at(self.samples_before(step), step - 1)

    def rate(self, step: int) -> float:
        return self.rates(step).lr

    def first_step_past(self, samples: float) -> int:
        """Return the first step that begins beyond that position, or else the step after the last."""
        return self.steps.start + bisect.bisect_right(self.steps, samples, key=self.samples_before)

    @property
    def peak_step(self) -> int:
        """The rate rises through the warm-up, and never after it."""
        after_warmup = self.first_step_past(self.scheduler.lr_warmup_samples)
        return max(
            (step for step in (after_warmup - 1, after_warmup, self.steps.start) if step in self.steps), key=self.rate
        )

    @property
    def decay_steps(self) -> range:
        """The steps whose samples lie in the decay."""
        if self.scheduler.cooldown_iters:
            last = self.scheduler.cooldown_start + self.scheduler.cooldown_iters
            return range(self.steps.start, min(self.steps.stop, last + 1))
        start, end = self.scheduler.decay_span
        if start >= end or self.final_samples <= start:
            return range(0)
        return range(max(self.first_step_past(start) - 1, self.steps.start), self.first_step_past(end - 1))

    @property
    def warms_up_again(self) -> bool:
        """Whether a larger batch has stretched --lr-warmup-iters past the run's position."""
        if self.earlier is None or not self.config.schedule.lr_warmup_iters:
            return False
        return self.earlier.lr_warmup_samples < self.progress.scheduled_samples <= self.scheduler.lr_warmup_samples

    def _consumed_before(self, step: int) -> int:
        steps = step - 1 - self.progress.iteration
        return self.config.batch_sizes.samples_after(steps, self.progress.consumed_train_samples)


def check_schedule(remaining: RemainingSchedule, report: Report) -> None:
    """Describe the schedule at start-up, refuse one that trains nothing, and warn of one that does not fit the run."""
    if not remaining.steps:
        return
    first = remaining.steps[0]
    peak = remaining.peak_step
    last = remaining.steps[-1]
    if _trains_nothing(remaining):
        raise UserError(
            f"the learning rate is 0 in every step that is left, {first:,} to {last:,}: {_why_zero(remaining)}"
        )

    decay = remaining.decay_steps
    decay_text = f"it decays in steps {decay[0]:,} to {decay[-1]:,}" if decay else "no step of the decay is among them"
    report(
        f"schedule: the rate is {remaining.rate(first):.3e} at step {first:,}, "
        f"peaks with {remaining.rate(peak):.3e} at step {peak:,}, "
        f"and is {remaining.rate(last):.3e} at step {last:,}; {decay_text}"
    )
    shortfall = _describe_shortfall(remaining)
    zero_rate_steps = _describe_zero_rate_steps(remaining)
    jump = _describe_jump(remaining)
    problems = [
        problem for problem in (jump, shortfall and f"the run will end {shortfall}", zero_rate_steps) if problem
    ]
    if not problems:
        return
    ends_early = (
        remaining.scheduler.lr_decay_samples < remaining.final_samples
        and remaining.scheduler.lr_decay_style != "constant"
    )
    outlasts_warmup = remaining.final_samples > remaining.scheduler.lr_warmup_samples or remaining.warms_up_again
    if (shortfall or ends_early) and outlasts_warmup:
        problems.append(f"for the decay to end with the run, give {_flags_to_end_with_the_run(remaining)}")
    report(f"warning: {'; '.join(problems)}")


def check_final_rate(remaining: RemainingSchedule, report: Report) -> None:
    """Warn after the last step if skipped steps, which do not move the schedule, have left the decay unfinished."""
    shortfall = _describe_shortfall(remaining)
    if shortfall:
        config = remaining.config
        progress = remaining.progress
        missing = remaining.scheduler.lr_decay_samples - progress.scheduled_samples
        end = progress.consumed_train_samples + missing
        length = f"--train-samples {end}"
        if config.run.train_iters:
            steps = config.batch_sizes.steps_within(end, progress.consumed_train_samples)
            length = f"--train-iters {progress.iteration + steps}"
        report(
            f"warning: the run has ended {shortfall}; "
            f"to finish the decay, resume with {length} --use-checkpoint-opt_param-scheduler"
        )


def _trains_nothing(remaining: RemainingSchedule) -> bool:
    """With --lr 0, it is --decoupled-lr that was meant to train, if anything was."""
    flags = remaining.config.schedule
    rates = remaining.rates(remaining.peak_step)
    if flags.lr > 0:
        return rates.lr == 0
    return bool(flags.decoupled_lr) and rates.lr == rates.decoupled_lr == 0


def _describe_jump(remaining: RemainingSchedule) -> str | None:
    """Return None unless the next step's rate is off by more than 1% from what the checkpoint's schedule gives it."""
    if remaining.earlier is None:
        return None
    first = remaining.steps[0]
    expected = remaining.earlier.at(remaining.samples_before(first), first - 1).lr
    if math.isclose(remaining.rate(first), expected, rel_tol=0.01):
        return None
    return (
        f"at step {first:,} the learning rate jumps from the checkpoint's {expected:.3e} to {remaining.rate(first):.3e}"
    )


def _describe_zero_rate_steps(remaining: RemainingSchedule) -> str | None:
    """Name the steps after a decay to 0."""
    first = remaining.first_step_past(remaining.scheduler.lr_decay_samples - 1)
    last = remaining.steps[-1]
    if first > last or remaining.rate(last) > 0 or remaining.scheduler.lr == 0:
        return None
    return f"steps {first:,} to {last:,} have a learning rate of 0"


def _describe_shortfall(remaining: RemainingSchedule) -> str | None:
    """Return None unless the run ends a whole step or more before its decay does, and so at a higher rate."""
    scheduler = remaining.scheduler
    missing = scheduler.lr_decay_samples - remaining.final_samples
    final = scheduler.at(remaining.final_samples).lr
    floor = scheduler.at(scheduler.lr_decay_samples).lr
    aims_at_an_end = scheduler.lr_decay_style != "inverse-square-root"
    if missing < remaining.config.global_batch_size or final <= floor or not aims_at_an_end:
        return None
    return f"at a learning rate of {final:.3e}, {missing:,} samples before its schedule ends at {floor:.3e}"


def _why_zero(remaining: RemainingSchedule) -> str:
    scheduler = remaining.scheduler
    position = remaining.progress.scheduled_samples
    if scheduler.cooldown_iters:
        return (
            "the checkpoint's cool-down has ended; to follow the flags' schedule, give --override-opt_param-scheduler"
        )
    if position < scheduler.lr_decay_samples:
        return "the warm-up starts there; train for more steps, or give --lr-warmup-init. --lr 0 asks for that rate"
    return (
        f"the decay ends at {scheduler.lr_decay_samples:,} samples, and the run is at {position:,} "
        f"(flags in iterations are multiplied by the present global batch, {remaining.config.global_batch_size}). "
        f"To cool down over those steps, give {_flags_to_end_with_the_run(remaining)}. --lr 0 asks for a rate of 0"
    )


def _flags_to_end_with_the_run(remaining: RemainingSchedule) -> str:
    config = remaining.config
    scheduler = remaining.scheduler
    words = [_length_flag(config, "lr_decay", remaining.final_samples)]
    samples_left = remaining.final_samples - remaining.progress.scheduled_samples
    if scheduler.lr_decay_style == "WSD" and not 0 < scheduler.lr_wsd_decay_samples <= samples_left:
        words.append(_length_flag(config, "lr_wsd_decay", samples_left))
    if remaining.earlier and remaining.warms_up_again:
        words.append(_length_flag(config, "lr_warmup", int(remaining.earlier.lr_warmup_samples)))
    if remaining.progress.scheduled_samples and not remaining.follows_flags:
        words.append("--override-opt_param-scheduler")
        if config.checkpoint.use_checkpoint_opt_param_scheduler:
            words.append("(in place of --use-checkpoint-opt_param-scheduler)")
    return " ".join(words)


def _length_flag(config: Config, stem: str, samples: int) -> str:
    """Write a length in the unit that the command line has, if it can be said in that unit."""
    name = "--" + stem.replace("_", "-")
    batch = config.global_batch_size
    if getattr(config.schedule, f"{stem}_iters") is None:
        return f"{name}-samples {samples}"
    if samples % batch == 0:
        return f"{name}-iters {samples // batch}"
    return f"{name}-samples {samples} (in place of {name}-iters)"
