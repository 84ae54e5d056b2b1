"""Flags for the length of a run and its logs."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import REQUIRED, OnResume, flag


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Batches and run length."""

    micro_batch_size: int = flag(REQUIRED, "samples in one forward pass of one rank", at_least=1, resume="checked")
    global_batch_size: int | None = flag(
        None, "samples in a step (micro-batch x data ranks)", at_least=1, resume="checked"
    )
    rampup_batch_size: tuple[int, ...] = flag((), "START INCREMENT SAMPLES: grow the batch over that many samples")
    step_batch_size_schedule: str | None = flag(None, "batch sizes from token counts on, as in '0:16 2.4B:320'")
    train_iters: int | None = flag(None, "steps to train for", at_least=1, resume="checked")
    train_samples: int | None = flag(
        None, "samples to train on, in place of --train-iters", at_least=1, resume="checked"
    )
    eval_interval: int | None = flag(None, "steps between validations (only at the end)", at_least=0, resume="free")
    eval_iters: int = flag(100, "global batches in a validation or the test; 0 or less turns both off", resume="free")
    eval_per_corpus: bool = flag(False, "also report the validation loss of each corpus of a blend", resume="free")
    skip_train: bool = flag(False, "only evaluate, on the validation and the test data", resume="free")
    dry_run: bool = flag(
        False, "check the flags and files, and describe the job, for --world-size ranks", resume="free"
    )
    gpu_type: str = flag(
        "a100-80gb",
        "the GPU that --dry-run and `megalite plan` assume",
        choices=("a100-40gb", "a100-80gb", "h100"),
        resume="free",
    )
    exit_interval: int | None = flag(None, "save and exit at a step that this divides", at_least=0, resume="free")
    exit_duration_in_mins: float | None = flag(None, "save and exit after this many minutes", at_least=0, resume="free")
    exit_signal_handler: bool = flag(False, "save and exit when any rank gets --exit-signal", resume="free")
    exit_signal: str = flag("SIGTERM", "that signal's name or number", resume="free")
    trigger_path: str | None = flag(
        None, "folder in which a file named save or exit asks for that (the --save folder)", resume="free"
    )
    status_file: str | None = flag(None, "write running, finished or stopped: REASON to this file", resume="free")
    iterations_to_skip: tuple[int, ...] = flag(
        (), "steps whose data is passed over, numbered as in the log", at_least=1
    )
    skip_grad_norm_spikes: float | None = flag(None, "skip a step at this many times the recent mean norm", above=1)
    seed: int = flag(1234, "decides initial weights, data order and dropout", at_least=0, below=2**32)

    @property
    def stop_signal(self) -> signal.Signals | None:
        """None if --exit-signal is not one that a process can catch."""
        name = self.exit_signal.upper().removeprefix("SIG")
        catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}
        return next((each for each in catchable if name in (each.name.removeprefix("SIG"), str(each.value))), None)

    def problems(self) -> Iterator[str]:
        if self.stop_signal is None:
            yield f"--exit-signal {self.exit_signal} is not a signal that can be caught, as SIGTERM and SIGUSR1 are"
        if (self.train_iters is None) == (self.train_samples is None):
            yield "give one of --train-iters and --train-samples"


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    """Logging."""

    RESUME: ClassVar[OnResume] = "free"

    log_interval: int = flag(100, "steps between log lines", at_least=1)
    log_throughput: bool = flag(False, "log TFLOP/s per GPU")
    log_params_norm: bool = flag(False, "log the norm of the weights")
    log_num_zeros_in_grad: bool = flag(False, "log the number of gradient elements that are zero")
    tensorboard_dir: str | None = flag(None, "write TensorBoard events here")
    tensorboard_log_interval: int = flag(1, "steps between TensorBoard and W&B records", at_least=1)
    tensorboard_queue_size: int = flag(1000, "events that TensorBoard holds before it writes", at_least=1)
    log_timers_to_tensorboard: bool = flag(False, "record the time of a step")
    log_validation_ppl_to_tensorboard: bool = flag(False, "record validation perplexity")
    log_world_size_to_tensorboard: bool = flag(False, "record the number of ranks")
    log_memory_to_tensorboard: bool = flag(False, "record GPU memory")
    no_log_loss_scale_to_tensorboard: bool = flag(False, "do not record the loss scale")
    wandb_project: str | None = flag(None, "log to this Weights & Biases project")
    wandb_exp_name: str | None = flag(None, "name of the W&B run")
    wandb_entity: str | None = flag(None, "W&B team or user")
    wandb_save_dir: str | None = flag(None, "folder for W&B's files (wandb in the --save folder)")

    def problems(self) -> Iterator[str]:
        yield from ()


@dataclass(frozen=True, kw_only=True)
class VerifyConfig:
    """Verification."""

    RESUME: ClassVar[OnResume] = "free"

    verify_layout: bool = flag(False, "do not train: compare this layout with one process, as `megalite verify` does")
    world_size: int | None = flag(None, "ranks of the job; under torchrun, those that were started", at_least=1)
    verify_steps: int = flag(3, "steps to compare", at_least=1)
    verify_max_ranks: int = flag(16, "without torchrun, a layout of more ranks is shrunk", at_least=1)
    verify_full_size: bool = flag(False, "do not shrink the model or the batch")

    def problems(self) -> Iterator[str]:
        yield from ()
