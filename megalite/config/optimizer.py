"""Flags for the optimizer and its learning-rate schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import REQUIRED, OnResume, flag


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Optimizer."""

    optimizer: str = flag("adam", "adam is AdamW", choices=("adam", "sgd"))
    weight_decay: float = flag(0.01, "decay of matrices; biases and norms have none", at_least=0, resume="checked")
    weight_decay_incr_style: str = flag(
        "constant", "how the decay moves over the run", choices=("constant", "linear", "cosine"), resume="checked"
    )
    start_weight_decay: float | None = flag(
        None, "where it starts, unless it is constant", at_least=0, resume="checked"
    )
    end_weight_decay: float | None = flag(None, "where it ends", at_least=0, resume="checked")
    adam_beta1: float = flag(0.9, "decay of Adam's first moment", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "decay of Adam's second moment", at_least=0, below=1)
    adam_eps: float = flag(1e-8, "added to Adam's denominator", above=0)
    sgd_momentum: float = flag(0.9, "momentum of SGD", at_least=0, below=1)
    clip_grad: float = flag(1.0, "largest global gradient norm; 0 turns clipping off", at_least=0)
    loss_scale: float | None = flag(None, "a fixed loss scale, in place of the dynamic one of --fp16", above=0)
    initial_loss_scale: float = flag(2.0**32, "first dynamic loss scale", above=0, resume="free")
    min_loss_scale: float = flag(1.0, "smallest dynamic loss scale", above=0)
    loss_scale_window: float = flag(1000.0, "good steps after which the loss scale doubles", at_least=1)
    hysteresis: int = flag(2, "overflows after which the loss scale halves", at_least=1)
    no_check_for_nan_in_loss_and_grad: bool = flag(
        False, "skip a step that is not finite, in place of stopping", resume="free"
    )
    max_consecutive_skipped_steps: int = flag(
        100, "stop when more steps than this are skipped in a row", at_least=0, resume="free"
    )

    def problems(self) -> Iterator[str]:
        ends = (self.start_weight_decay, self.end_weight_decay)
        if self.weight_decay_incr_style == "constant" and ends != (None, None):
            yield "--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine"
        if self.weight_decay_incr_style != "constant" and None in ends:
            yield "--weight-decay-incr-style needs --start-weight-decay and --end-weight-decay"
        if self.min_loss_scale > self.initial_loss_scale:
            yield f"--min-loss-scale {self.min_loss_scale} is above --initial-loss-scale {self.initial_loss_scale}"


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Learning rate."""

    RESUME: ClassVar[OnResume] = "checked"  # as a schedule in samples

    lr: float = flag(REQUIRED, "peak learning rate", at_least=0)
    min_lr: float = flag(0.0, "learning rate after the decay", at_least=0)
    decoupled_lr: float | None = flag(None, "--lr for the token embedding and the output head", at_least=0)
    decoupled_min_lr: float | None = flag(None, "--min-lr for them", at_least=0)
    lr_decay_style: str = flag(
        "linear", "shape of the decay", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_decay_iters: int | None = flag(None, "end of the decay, warm-up included (the whole run)", at_least=1)
    lr_decay_samples: int | None = flag(None, "the same in samples", at_least=1)
    lr_warmup_iters: int = flag(0, "length of the linear warm-up", at_least=0)
    lr_warmup_samples: int = flag(0, "the same in samples", at_least=0)
    lr_warmup_fraction: float | None = flag(None, "the same as a share of the decay's length", at_least=0, below=1)
    lr_warmup_init: float = flag(0.0, "learning rate at the start of the warm-up", at_least=0)
    lr_wsd_decay_style: str = flag(
        "exponential", "shape of WSD's cooldown", choices=("exponential", "linear", "cosine", "minus_sqrt")
    )
    lr_wsd_decay_iters: int | None = flag(None, "length of WSD's cooldown; 0 keeps the peak rate", at_least=0)
    lr_wsd_decay_samples: int | None = flag(None, "the same in samples", at_least=0)

    def problems(self) -> Iterator[str]:
        if self.min_lr > self.lr:
            yield f"--min-lr {self.min_lr} is above --lr {self.lr}"
        floor = self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr
        if self.decoupled_lr is not None and floor > self.decoupled_lr:
            yield f"--decoupled-lr {self.decoupled_lr} is below its floor of {floor}; give a lower --decoupled-min-lr"
        if self.lr_warmup_init > self.lr:
            yield f"--lr-warmup-init {self.lr_warmup_init} is above --lr {self.lr}"
        if bool(self.lr_warmup_iters) + bool(self.lr_warmup_samples) + (self.lr_warmup_fraction is not None) > 1:
            yield "give at most one of --lr-warmup-iters, --lr-warmup-samples and --lr-warmup-fraction"
        if self.lr_decay_iters and self.lr_decay_samples:
            yield "give at most one of --lr-decay-iters and --lr-decay-samples"
        cooldowns = (self.lr_wsd_decay_iters, self.lr_wsd_decay_samples)
        if self.lr_decay_style == "WSD" and (cooldowns == (None, None) or all(cooldowns)):
            yield "--lr-decay-style WSD needs one of --lr-wsd-decay-iters and --lr-wsd-decay-samples"
