"""Learning-rate and weight-decay schedules, as in Megatron's OptimizerParamScheduler: functions of samples seen.

The cool-down of --cooldown-iters is a function of the step, so that no batch size or skipped step moves its end.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megalite.config.flags import flag_name
from megalite.config.job import Config
from megalite.errors import UserError

# From the share of the decay that is done to the share of (peak - floor) that is left.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (math.cos(math.pi * done) + 1) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


class Rates(NamedTuple):
    lr: float
    decoupled_lr: float
    weight_decay: float


@dataclass(frozen=True, kw_only=True)
class LRScheduler:
    """Fields are named after their flags, and lengths are in samples."""

    lr: float
    min_lr: float
    lr_warmup_init: float
    lr_warmup_samples: float
    lr_decay_samples: int
    lr_decay_style: str
    lr_wsd_decay_samples: int
    lr_wsd_decay_style: str
    decoupled_lr: float | None
    decoupled_min_lr: float | None
    start_weight_decay: float
    end_weight_decay: float
    weight_decay_incr_samples: int
    weight_decay_incr_style: str
    cooldown_iters: int = 0
    cooldown_start: int = 0  # the iteration at which it began, with the rates `lr` and `decoupled_lr`

    @classmethod
    def of(cls, config: Config) -> "LRScheduler":
        flags = config.schedule
        batch = config.global_batch_size
        decay = flags.lr_decay_samples or (flags.lr_decay_iters or 0) * batch or config.train_samples
        warmup = flags.lr_warmup_samples or flags.lr_warmup_iters * batch or (flags.lr_warmup_fraction or 0) * decay
        if warmup >= decay and not flags.cooldown_iters:
            raise UserError(
                f"the warm-up of {warmup:.0f} samples must end before the decay does, at {decay}; "
                "lower --lr-warmup-iters or raise --lr-decay-iters (or their -samples forms)"
            )
        optimizer = config.optimizer
        constant = optimizer.weight_decay_incr_style == "constant"
        return cls(
            lr=flags.lr,
            min_lr=flags.min_lr,
            lr_warmup_init=flags.lr_warmup_init,
            lr_warmup_samples=warmup,
            lr_decay_samples=decay,
            lr_decay_style=flags.lr_decay_style,
            lr_wsd_decay_samples=flags.lr_wsd_decay_samples or (flags.lr_wsd_decay_iters or 0) * batch,
            lr_wsd_decay_style=flags.lr_wsd_decay_style,
            decoupled_lr=flags.decoupled_lr,
            decoupled_min_lr=None if flags.decoupled_lr is None else flags.decoupled_min_lr,
            start_weight_decay=optimizer.weight_decay if constant else optimizer.start_weight_decay or 0.0,
            end_weight_decay=optimizer.weight_decay if constant else optimizer.end_weight_decay or 0.0,
            weight_decay_incr_samples=config.train_samples,
            weight_decay_incr_style=optimizer.weight_decay_incr_style,
        )

    def cooldown(self, earlier: "LRScheduler", samples: int, iteration: int, steps: int) -> "LRScheduler":
        """Return a decay to this schedule's floor, in its WSD shape, from the rates of `earlier` at that point."""
        rates = earlier.at(samples, iteration)
        return replace(
            self,
            lr=rates.lr,
            decoupled_lr=None if earlier.decoupled_lr is None else rates.decoupled_lr,
            lr_decay_style="constant",
            lr_warmup_init=0.0,
            lr_warmup_samples=0,
            lr_decay_samples=0,
            lr_wsd_decay_samples=0,
            weight_decay_incr_samples=earlier.weight_decay_incr_samples,
            cooldown_iters=steps,
            cooldown_start=iteration,
        )

    @property
    def decay_span(self) -> tuple[float, int]:
        """The samples at which the rate starts and stops falling."""
        end = self.lr_decay_samples
        if self.lr_decay_style == "WSD":
            return end - self.lr_wsd_decay_samples, end
        if self.lr_decay_style == "constant":
            return end, end
        return self.lr_warmup_samples, end

    def at(self, samples: int, iteration: int = 0) -> Rates:
        """Return the rates of the step that follows that many scheduled samples and that many steps."""
        decoupled = self
        if self.decoupled_lr is not None:
            floor = self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr
            decoupled = replace(self, lr=self.decoupled_lr, min_lr=floor)
        return Rates(self._lr(samples, iteration), decoupled._lr(samples, iteration), self._weight_decay(samples))

    def changes_from(self, stored: Mapping[str, Any]) -> list[str]:
        """Describe the fields that differ from a checkpoint's and have an effect."""
        unused = {"weight_decay_incr_samples"} if self.weight_decay_incr_style == "constant" else set()
        if self.lr_decay_style != "WSD" and not self.cooldown_iters:
            unused |= {"lr_wsd_decay_samples", "lr_wsd_decay_style"}
        given = {name: getattr(self, name) for name in stored if name not in unused}
        return [f"{flag_name(name)} {stored[name]} -> {now}" for name, now in given.items() if stored[name] != now]

    def _weight_decay(self, samples: int) -> float:
        if self.weight_decay_incr_style == "constant" or samples > self.weight_decay_incr_samples:
            return self.end_weight_decay
        left = _SHAPES[self.weight_decay_incr_style](samples / self.weight_decay_incr_samples)
        return self.end_weight_decay + left * (self.start_weight_decay - self.end_weight_decay)

    def _lr(self, samples: int, iteration: int) -> float:
        if self.cooldown_iters:
            done = min(max(iteration - self.cooldown_start, 0) / self.cooldown_iters, 1)
            return self.min_lr + _SHAPES[self.lr_wsd_decay_style](done) * (self.lr - self.min_lr)
        warmup = self.lr_warmup_samples
        end = self.lr_decay_samples
        style = self.lr_decay_style
        if warmup > 0 and samples <= warmup:
            return self.lr_warmup_init + (self.lr - self.lr_warmup_init) * samples / warmup
        if style == "constant":
            return self.lr
        if samples > end:
            return self.min_lr
        if style == "inverse-square-root":
            return max(self.min_lr, self.lr * max(warmup, 1) ** 0.5 / max(samples, 1) ** 0.5)
        start, _ = self.decay_span
        done = (samples - start) / (end - start) if samples > start else 0
        shape = _SHAPES[self.lr_wsd_decay_style if style == "WSD" else style]
        return self.min_lr + shape(done) * (self.lr - self.min_lr)
