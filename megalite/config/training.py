"""Flags of the training loop: run length, optimizer, learning rate, checkpoints, logging, profiling, verification."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, Requirement, Section, flag, flag_name
from megalite.config.parallel import ADAM, BF16, DTYPES, NOT_FP64
from megalite.errors import UserError

_DRY_RUN = Requirement("--dry-run", lambda c: c.run.dry_run)
_ONE_SET = Requirement("one blend, not --multiple-validation-sets", lambda c: not c.run.multiple_validation_sets)
_SIGNAL_HANDLER = Requirement("--exit-signal-handler", lambda c: c.run.exit_signal_handler)
_SGD = Requirement("--optimizer sgd", lambda c: c.optimizer.optimizer == "sgd")
_MUON = Requirement("--optimizer muon", lambda c: c.optimizer.uses_muon)
_CONSTANT_DECAY = Requirement("a constant weight decay", lambda c: c.optimizer.weight_decay_incr_style == "constant")
_SCALER = Requirement("the dynamic loss scale of --fp16", lambda c: c.compute.fp16 and c.optimizer.loss_scale is None)
_DECOUPLED_LR = Requirement("--decoupled-lr", lambda c: c.schedule.decoupled_lr is not None)
_WSD = Requirement("--lr-decay-style WSD", lambda c: c.schedule.lr_decay_style == "WSD")
_WSD_OR_COOLDOWN = Requirement(
    "--lr-decay-style WSD or --cooldown-iters",
    lambda c: c.schedule.lr_decay_style == "WSD" or c.schedule.cooldown_iters,
)
_NO_COOLDOWN = Requirement("a run without --cooldown-iters", lambda c: not c.schedule.cooldown_iters)
_SAVE = Requirement("--save", lambda c: c.checkpoint.save)
_CHECKPOINT_ARGS = Requirement("--use-checkpoint-args", lambda c: c.checkpoint.use_checkpoint_args)
_WANDB = Requirement("--wandb-project", lambda c: c.logging.wandb_project)
_PROFILE = Requirement("--profile", lambda c: c.profiling.profile)
_MANUAL_GC = Requirement("--manual-gc", lambda c: c.profiling.manual_gc)
_VERIFY = Requirement("--verify-layout", lambda c: c.verify.verify_layout)

# Above this beta, a step's decay nears the spacing of bf16's numbers, and rounding to the nearest would undo it.
MAX_UNDITHERED_BETA = 0.99


@dataclass(frozen=True, kw_only=True)
class RunConfig(Section):
    """Batches and run length."""

    RESUME = "free"

    micro_batch_size: int = flag(REQUIRED, "samples in one forward pass of one DP rank", at_least=1, resume="checked")
    global_batch_size: int | None = flag(None, "samples in a step (micro-batch x DP)", at_least=1, resume="checked")
    rampup_batch_size: tuple[int, ...] = flag((), "START INCREMENT SAMPLES: ramp the batch size up", resume="listed")
    step_batch_size_schedule: str | None = flag(None, "TOKENS:BATCH pairs, as in '0:16 2.4B:320'", resume="listed")
    train_iters: int | None = flag(None, "steps to train for", at_least=1, needs=_NO_COOLDOWN, resume="checked")
    train_samples: int | None = flag(
        None, "samples to train on, instead of steps", at_least=1, needs=_NO_COOLDOWN, resume="checked"
    )
    eval_interval: int | None = flag(None, "steps between validations (only at the end)", at_least=0)
    eval_iters: int = flag(100, "global batches in a validation or the test; 0 or less reads none")
    eval_global_batch_size: int | None = flag(
        None, "samples in a batch of --eval-iters (--global-batch-size)", at_least=1
    )
    start_eval_at_iter: int | None = flag(None, "no validation comes before this step", at_least=0)
    eval_per_corpus: bool = flag(False, "also report the validation loss of each corpus of a blend", needs=_ONE_SET)
    full_validation: bool = flag(False, "each validation reads all of the validation data, once")
    multiple_validation_sets: bool = flag(False, "each validation corpus is a set with its own loss, not in a blend")
    validation_set_names: tuple[str, ...] = flag((), "a name for each of the multiple sets (0, 1, ...)")
    skip_train: bool = flag(False, "only evaluate, on the validation and the test data")
    dry_run: bool = flag(False, "check the flags and files, and describe the job, for --world-size ranks")
    gpu_type: str = flag(
        "a100-80gb",
        "GPU for --dry-run and `megalite plan`",
        choices=("a100-40gb", "a100-80gb", "h100", "h200"),
        needs=_DRY_RUN,
    )
    exit_interval: int | None = flag(None, "save and exit at a step that is a multiple of this", at_least=0)
    exit_duration_in_mins: float | None = flag(None, "save and exit after this many minutes", at_least=0)
    exit_signal_handler: bool = flag(False, "save and exit when any rank gets --exit-signal")
    exit_signal: str = flag("SIGTERM", "name or number of the signal for --exit-signal-handler", needs=_SIGNAL_HANDLER)
    trigger_path: str | None = flag(None, "folder in which a file named save or exit requests that (--save)")
    status_file: str | None = flag(None, "write running, finished or stopped: REASON to this file")
    iterations_to_skip: tuple[int, ...] = flag(
        (), "skip these steps' data; 1 is the first", at_least=1, resume="listed"
    )
    skip_grad_norm_spikes: float | None = flag(
        None, "skip a step whose gradient norm is this many times the recent mean", above=1, resume="listed"
    )
    seed: int = flag(1234, "seed of initial weights, data order and dropout", at_least=0, below=2**32, resume="listed")

    @property
    def blends_validation(self) -> bool:
        """Whether a validation reads the next samples of one blend, which has a place in the data record."""
        return not (self.full_validation or self.multiple_validation_sets)

    def validates_at(self, iteration: int) -> bool:
        """Whether a validation follows this step, besides the one at the end of the run."""
        is_due = bool(self.eval_interval and iteration % self.eval_interval == 0)
        return is_due and iteration >= (self.start_eval_at_iter or 0)

    def set_names(self, count: int) -> Sequence[str]:
        """Return the names of that many sets of --multiple-validation-sets."""
        names = self.validation_set_names
        if names and len(names) != count:
            raise UserError(f"--validation-set-names has {len(names)} names, but there are {count} validation sets")
        return names or [str(index) for index in range(count)]

    @property
    def stop_signal(self) -> signal.Signals | None:
        """The signal that --exit-signal names, or None if a process cannot catch it."""
        name = self.exit_signal.upper().removeprefix("SIG")
        for candidate in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
            if name in (candidate.name.removeprefix("SIG"), str(candidate.value)):
                return candidate
        return None

    def problems(self) -> Iterator[str]:
        if self.stop_signal is None:
            yield f"--exit-signal {self.exit_signal} is not a signal that can be caught, as SIGTERM and SIGUSR1 are"
        if self.validation_set_names and not self.multiple_validation_sets:
            yield "--validation-set-names needs --multiple-validation-sets"
        if len(set(self.validation_set_names)) < len(self.validation_set_names):
            yield "--validation-set-names has a name twice"


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """Optimizer."""

    optimizer: str = flag(
        "adam", "adam is AdamW; muon leaves vectors and the vocabulary to AdamW", choices=("adam", "sgd", "muon")
    )
    weight_decay: float = flag(0.01, "biases and norms have none", at_least=0, needs=_CONSTANT_DECAY, resume="checked")
    weight_decay_incr_style: str = flag(
        "constant", "schedule of the weight decay", choices=("constant", "linear", "cosine"), resume="checked"
    )
    start_weight_decay: float | None = flag(None, "first value of that schedule", at_least=0, resume="checked")
    end_weight_decay: float | None = flag(None, "last value of that schedule", at_least=0, resume="checked")
    adam_beta1: float = flag(0.9, "decay of Adam's first moment", at_least=0, below=1, needs=ADAM)
    adam_beta2: float = flag(0.999, "decay of Adam's second moment", at_least=0, below=1, needs=ADAM)
    adam_eps: float = flag(1e-8, "added to Adam's denominator", above=0, needs=ADAM)
    use_precision_aware_optimizer: bool = flag(
        False, "keep a master weight as its bf16 weight and 16 more bits, saving 2 bytes", needs=BF16, resume="free"
    )
    exp_avg_dtype: str = flag("fp32", "precision in which Adam's first moment is kept", choices=DTYPES, needs=ADAM)
    exp_avg_sq_dtype: str = flag("fp32", "precision in which its second moment is kept", choices=DTYPES, needs=ADAM)
    sgd_momentum: float = flag(0.9, "momentum of SGD", at_least=0, below=1, needs=_SGD)
    muon_momentum: float = flag(0.9, "momentum of Muon", at_least=0, below=1, needs=_MUON)
    muon_nesterov: bool = flag(False, "Nesterov's form of that momentum", aliases=("--muon-use-nesterov",), needs=_MUON)
    muon_num_ns_steps: int = flag(5, "Newton-Schulz steps", at_least=1, needs=_MUON)
    muon_coefficient_type: str = flag(
        "quintic",
        "polynomials of those steps",
        choices=("quintic", "simple", "polar_express", "deepseekv4", "cans", "aol", "cubic5"),
        needs=_MUON,
    )
    muon_fp32_matmul_prec: str = flag(
        "medium",
        "precision of those steps: bf16, TF32 or fp32",
        choices=("medium", "high", "highest"),
        needs=[_MUON, NOT_FP64],
    )
    muon_scale_mode: str = flag(
        "spectral",
        "multiply an update by the square root of max(out, in), of out / in, or of max(1, out / in)",
        choices=("spectral", "unit_rms_norm", "shape_scaling"),
        needs=_MUON,
    )
    muon_extra_scale_factor: float = flag(
        1.0, "a further factor; 0.2 with spectral gives about AdamW's update size", above=0, needs=_MUON
    )
    muon_no_split_qkv: bool = flag(False, "orthogonalize QKV as one matrix, and not as three", needs=_MUON)
    clip_grad: float = flag(1.0, "clip the global gradient norm to this; 0 turns clipping off", at_least=0)
    loss_scale: float | None = flag(None, "static loss scale, instead of the dynamic one of --fp16", above=0)
    initial_loss_scale: float = flag(2.0**32, "first dynamic loss scale", above=0, needs=_SCALER, resume="free")
    min_loss_scale: float = flag(1.0, "smallest dynamic loss scale", above=0, needs=_SCALER)
    loss_scale_window: float = flag(1000.0, "good steps after which the loss scale doubles", at_least=1, needs=_SCALER)
    hysteresis: int = flag(2, "overflows after which the loss scale halves", at_least=1, needs=_SCALER)
    no_check_for_nan_in_loss_and_grad: bool = flag(False, "skip a step with NaN or inf; do not stop", resume="free")
    max_consecutive_skipped_steps: int = flag(100, "stop if more are skipped in a row", at_least=0, resume="free")

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon"

    @property
    def uses_adam(self) -> bool:
        return self.optimizer == "adam" or self.uses_muon

    @property
    def bf16_moments(self) -> dict[str, float]:
        """The beta of each of Adam's moments that is kept in bf16, by the state's name."""
        betas = {}
        if self.uses_adam and self.exp_avg_dtype == "bf16":
            betas["exp_avg"] = self.adam_beta1
        if self.uses_adam and self.exp_avg_sq_dtype == "bf16":
            betas["exp_avg_sq"] = self.adam_beta2
        return betas

    @property
    def dithered_moments(self) -> tuple[str, ...]:
        return tuple(name for name, beta in self.bf16_moments.items() if beta > MAX_UNDITHERED_BETA)

    def problems(self) -> Iterator[str]:
        ends = (self.start_weight_decay, self.end_weight_decay)
        if self.weight_decay_incr_style == "constant" and ends != (None, None):
            yield "--start-weight-decay and --end-weight-decay need --weight-decay-incr-style linear or cosine"
        if self.weight_decay_incr_style != "constant" and None in ends:
            yield "--weight-decay-incr-style needs --start-weight-decay and --end-weight-decay"
        if self.uses_muon and self.muon_coefficient_type == "cubic5" and self.muon_num_ns_steps != 5:
            yield "--muon-coefficient-type cubic5 needs --muon-num-ns-steps 5"
        if self.min_loss_scale > self.initial_loss_scale:
            yield f"--min-loss-scale {self.min_loss_scale} is above --initial-loss-scale {self.initial_loss_scale}"


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Section):
    """Learning rate."""

    RESUME = "checked"  # by the scheduler, after conversion to samples

    lr: float = flag(REQUIRED, "peak learning rate", at_least=0)
    min_lr: float = flag(0.0, "learning rate after the decay", at_least=0)
    decoupled_lr: float | None = flag(None, "--lr of the token embedding and the output head", at_least=0)
    decoupled_min_lr: float | None = flag(None, "--min-lr of the embedding and head", at_least=0, needs=_DECOUPLED_LR)
    lr_decay_style: str = flag(
        "linear", "WSD is warmup-stable-decay", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_decay_iters: int | None = flag(None, "step at which the decay ends (the last)", at_least=1)
    lr_decay_samples: int | None = flag(None, "--lr-decay-iters in samples", at_least=1)
    lr_warmup_iters: int = flag(0, "steps of linear warm-up", at_least=0)
    lr_warmup_samples: int = flag(0, "--lr-warmup-iters in samples", at_least=0)
    lr_warmup_fraction: float | None = flag(None, "warm-up as a fraction of the decay's length", at_least=0, below=1)
    lr_warmup_init: float = flag(0.0, "learning rate at the start of the warm-up", at_least=0)
    lr_wsd_decay_style: str = flag(
        "exponential",
        "shape of a cool-down",
        choices=("exponential", "linear", "cosine", "minus_sqrt"),
        needs=_WSD_OR_COOLDOWN,
    )
    lr_wsd_decay_iters: int | None = flag(
        None, "steps of the final decay; 0 keeps the peak rate", at_least=0, needs=_WSD
    )
    lr_wsd_decay_samples: int | None = flag(None, "--lr-wsd-decay-iters in samples", at_least=0, needs=_WSD)
    cooldown_iters: int | None = flag(
        None, "decay from the checkpoint's rate to --min-lr over this many steps, and then end the run", at_least=1
    )

    def problems(self) -> Iterator[str]:
        if self.min_lr > self.lr and not self.cooldown_iters:
            yield f"--min-lr {self.min_lr} is above --lr {self.lr}"
        floor = self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr
        if self.decoupled_lr is not None and floor > self.decoupled_lr:
            yield f"--decoupled-lr {self.decoupled_lr} is below its floor of {floor}; give a lower --decoupled-min-lr"
        if self.lr_warmup_init > self.lr:
            yield f"--lr-warmup-init {self.lr_warmup_init} is above --lr {self.lr}"
        warmups = [self.lr_warmup_iters > 0, self.lr_warmup_samples > 0, self.lr_warmup_fraction is not None]
        if warmups.count(True) > 1:
            yield "give at most one of --lr-warmup-iters, --lr-warmup-samples and --lr-warmup-fraction"
        if self.lr_decay_iters and self.lr_decay_samples:
            yield "give at most one of --lr-decay-iters and --lr-decay-samples"
        cooldowns = (self.lr_wsd_decay_iters, self.lr_wsd_decay_samples)
        if self.lr_decay_style == "WSD" and (cooldowns == (None, None) or all(cooldowns)):
            yield "--lr-decay-style WSD needs one of --lr-wsd-decay-iters and --lr-wsd-decay-samples"


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    """Checkpoints."""

    RESUME = "free"

    save: str | None = flag(None, "folder to save checkpoints in")
    save_interval: int | None = flag(None, "steps between saves (only at the end)", at_least=0, needs=_SAVE)
    async_save: bool = flag(False, "write checkpoints in the background, from a copy in CPU memory", needs=_SAVE)
    keep_last_checkpoints: int | None = flag(None, "after a save, delete all but this many", at_least=1, needs=_SAVE)
    save_retain_interval: int | None = flag(
        None, "keep checkpoints at multiples of this; delete others once there is a newer one", at_least=1, needs=_SAVE
    )
    load: str | None = flag(None, "folder to resume from; it may be empty only if it is also --save")
    finetune: bool = flag(False, "load weights only, and start at step 0")
    pretrained_checkpoint: str | None = flag(None, "folder to load weights from while --load holds no checkpoint")
    branch_from: str | None = flag(None, "folder of a run to go on from as a new run, while --load holds no checkpoint")
    ckpt_step: int | None = flag(None, "load the checkpoint of this step, not the latest", at_least=0)
    exit_on_missing_checkpoint: bool = flag(False, "fail if there is nothing to load, even if --load is also --save")
    use_checkpoint_args: bool = flag(False, "take the model's and the tokenizer's flags from the checkpoint")
    use_mp_args_from_checkpoint_args: bool = flag(False, "take its TP and PP sizes too", needs=_CHECKPOINT_ARGS)
    no_use_tokenizer_model_from_checkpoint_args: bool = flag(
        False,
        "with --use-checkpoint-args, keep the tokenizer of the command line",
        aliases=("--disable-use-tokenizer-model-from-checkpoint-args",),
        needs=_CHECKPOINT_ARGS,
    )
    allow_model_mismatch: bool = flag(False, "load a checkpoint whose model differs from this one")
    no_save_optim: bool = flag(False, "leave optimizer state out of checkpoints", needs=_SAVE)
    no_load_optim: bool = flag(False, "resume with a fresh optimizer and learning-rate schedule")
    override_opt_param_scheduler: bool = flag(
        False, "on resume, follow the learning-rate flags", aliases=("--override-opt_param-scheduler",)
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "on resume, follow the checkpoint's schedule", aliases=("--use-checkpoint-opt_param-scheduler",)
    )

    @property
    def names_a_source(self) -> bool:
        return bool(self.load or self.pretrained_checkpoint or self.branch_from)

    def problems(self) -> Iterator[str]:
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            yield "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler exclude each other"
        if self.save_retain_interval and self.save_interval and self.save_retain_interval % self.save_interval:
            yield f"--save-retain-interval must be a multiple of --save-interval {self.save_interval}"
        for name in ("finetune", "pretrained_checkpoint"):
            if self.branch_from and getattr(self, name):
                yield f"--branch-from goes on from a run's step, and {flag_name(name)} starts at step 0; drop one"
        for name in ("finetune", "use_checkpoint_args", "exit_on_missing_checkpoint"):
            if getattr(self, name) and not self.names_a_source:
                yield f"{flag_name(name)} needs --load, --branch-from or --pretrained-checkpoint"
        for name in ("save", "load", "branch_from"):
            if getattr(self, name) == "":
                yield f"{flag_name(name)} is an empty string"


@dataclass(frozen=True, kw_only=True)
class LoggingConfig(Section):
    """Logging."""

    RESUME = "free"

    log_interval: int = flag(100, "steps between log lines", at_least=1)
    log_throughput: bool = flag(False, "log TFLOP/s per GPU")
    log_params_norm: bool = flag(False, "log the norm of the weights")
    log_num_zeros_in_grad: bool = flag(False, "log the number of gradient elements that are zero")
    log_layer_stats_interval: int | None = flag(
        None, "steps between records of each layer's norms and load, and of the loss by corpus", at_least=0
    )
    moe_per_layer_logging: bool = flag(False, "record each router's losses and load in every record")
    tensorboard_dir: str | None = flag(None, "write TensorBoard events here")
    tensorboard_log_interval: int = flag(1, "steps between TensorBoard and W&B records", at_least=1)
    tensorboard_queue_size: int = flag(1000, "events that TensorBoard buffers before it writes", at_least=1)
    log_timers_to_tensorboard: bool = flag(False, "record the step time")
    log_validation_ppl_to_tensorboard: bool = flag(False, "record validation perplexity")
    log_world_size_to_tensorboard: bool = flag(False, "record the world size")
    log_memory_to_tensorboard: bool = flag(False, "record GPU memory")
    no_log_loss_scale_to_tensorboard: bool = flag(False, "do not record the loss scale")
    wandb_project: str | None = flag(None, "log to this Weights & Biases project")
    wandb_exp_name: str | None = flag(None, "name of the W&B run", needs=_WANDB)
    wandb_entity: str | None = flag(None, "W&B team or user", needs=_WANDB)
    wandb_save_dir: str | None = flag(None, "folder for W&B's files (wandb in the --save folder)", needs=_WANDB)

    @property
    def has_dashboard(self) -> bool:
        return bool(self.tensorboard_dir or self.wandb_project)


@dataclass(frozen=True, kw_only=True)
class ProfilingConfig(Section):
    """Timers, profiling and garbage collection."""

    RESUME = "free"

    timing_log_level: int = flag(0, "1 logs timers; 2 also splits communication by kind", at_least=0, at_most=2)
    profile: bool = flag(
        False,
        "write a torch profiler trace to torch_profile in --tensorboard-dir, --save or the working directory",
        needs=[
            Requirement(
                "steps after --profile-step-start",
                lambda c: c.schedule.cooldown_iters or c.profiling.profile_step_start < c.train_iters,
            ),
            Requirement("--profile-ranks that exist", lambda c: min(c.profiling.profile_ranks or [0]) < c.world_size),
        ],
    )
    profile_step_start: int = flag(10, "the trace begins after this step", at_least=0, needs=_PROFILE)
    profile_step_end: int = flag(12, "the trace ends with this step", at_least=1, needs=_PROFILE)
    profile_ranks: tuple[int, ...] = flag((), "ranks that write a trace (all)", at_least=0, needs=_PROFILE)
    pytorch_profiler_collect_shapes: bool = flag(False, "record shapes", aliases=("--record-shapes",), needs=_PROFILE)
    pytorch_profiler_collect_callstack: bool = flag(False, "record Python stacks", needs=_PROFILE)
    manual_gc: bool = flag(False, "run Python's garbage collector only at the same steps on all ranks")
    manual_gc_interval: int = flag(0, "steps between collections (only at validations)", at_least=0, needs=_MANUAL_GC)
    no_manual_gc_eval: bool = flag(
        False, "do not collect at validations", aliases=("--disable-manual-gc-eval",), needs=_MANUAL_GC
    )

    def problems(self) -> Iterator[str]:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            yield f"--profile-step-end {self.profile_step_end} must be above --profile-step-start"


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(Section):
    """Verification."""

    RESUME = "free"

    verify_layout: bool = flag(False, "do not train: compare this layout with one process, as `megalite verify` does")
    world_size: int | None = flag(None, "ranks of the job; under torchrun, those that were started", at_least=1)
    verify_steps: int = flag(3, "steps to compare", at_least=1, needs=_VERIFY)
    verify_max_ranks: int = flag(16, "without torchrun, shrink a layout of more ranks", at_least=1, needs=_VERIFY)
    verify_full_size: bool = flag(False, "do not shrink the model or the batch", needs=_VERIFY)
