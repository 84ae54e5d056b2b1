"""The counters that, with the weights and the optimizer state, are all the state of a run."""

from dataclasses import dataclass

from megalite.config.training import OptimizerConfig


@dataclass(frozen=True)
class LossScale:
    """The dynamic loss scale of fp16 training, by the rule of Megatron's DynamicGradScaler."""

    value: float
    overflows_allowed: int  # before the scale halves; a full window of good steps restores it
    good_steps: int = 0

    @classmethod
    def initial(cls, config: OptimizerConfig) -> "LossScale":
        return cls(config.initial_loss_scale, config.hysteresis)

    def after_good_step(self, config: OptimizerConfig) -> "LossScale":
        if self.good_steps + 1 >= config.loss_scale_window:
            return LossScale(2 * self.value, config.hysteresis)
        return LossScale(self.value, self.overflows_allowed, self.good_steps + 1)

    def after_overflow(self, config: OptimizerConfig) -> "LossScale":
        allowed = self.overflows_allowed - 1
        if allowed > 0:
            return LossScale(self.value, allowed)
        return LossScale(max(self.value / 2, config.min_loss_scale), allowed)


@dataclass(kw_only=True)
class TrainState:
    """A checkpoint stores these fields by name, and training/restore.py decides which of them a job takes over.

    The consumed samples are the data position. data/resume.py decides which samples follow them.
    """

    iteration: int = 0
    consumed_train_samples: int = 0
    consumed_train_tokens: int = 0  # the sequence length may have changed on the way
    consumed_valid_samples: int = 0
    # A skipped step uses up an iteration and its data, but moves neither of these two.
    updates: int = 0
    scheduled_samples: int = 0
    loss_scale: LossScale | None = None  # if it is dynamic
    skipped_in_a_row: int = 0
    mean_grad_norm: float = 0.0  # of recent steps, under --skip-grad-norm-spikes
    grad_norms_seen: int = 0

    def advance(self, samples: int, seq_length: int) -> None:
        """Count a step and its data, whether or not it made an update."""
        self.iteration += 1
        self.consumed_train_samples += samples
        self.consumed_train_tokens += samples * seq_length
