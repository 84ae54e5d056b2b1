"""Flags for saving and loading."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import OnResume, flag, flag_name


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """Checkpoints."""

    RESUME: ClassVar[OnResume] = "free"

    save: str | None = flag(None, "folder to save checkpoints in")
    save_interval: int | None = flag(None, "steps between saves (only at the end)", at_least=0)
    async_save: bool = flag(False, "write checkpoints in the background, from a copy in host memory")
    keep_last_checkpoints: int | None = flag(None, "after a save, remove all but this many checkpoints", at_least=1)
    save_retain_interval: int | None = flag(
        None, "keep checkpoints at steps that this divides; remove others once there is a newer one", at_least=1
    )
    load: str | None = flag(None, "folder to resume from; it may be empty only if it is also --save")
    finetune: bool = flag(False, "load weights only, and start at step 0")
    pretrained_checkpoint: str | None = flag(None, "folder to take weights from while --load holds no checkpoint")
    ckpt_step: int | None = flag(None, "load the checkpoint of this step, not the latest", at_least=0)
    exit_on_missing_checkpoint: bool = flag(False, "fail if there is nothing to load, even if --load is also --save")
    use_checkpoint_args: bool = flag(False, "take the model's and the tokenizer's flags from the checkpoint")
    use_mp_args_from_checkpoint_args: bool = flag(False, "with it, take the tensor and pipeline sizes too")
    no_use_tokenizer_model_from_checkpoint_args: bool = flag(
        False,
        "with it, keep the tokenizer of the command line",
        aliases=("--disable-use-tokenizer-model-from-checkpoint-args",),
    )
    allow_model_mismatch: bool = flag(
        False, "load a checkpoint whose model computed something that this one does not", replaceable=True
    )
    no_save_optim: bool = flag(False, "leave optimizer state out of checkpoints")
    no_load_optim: bool = flag(False, "resume with a fresh optimizer and learning-rate schedule")
    override_opt_param_scheduler: bool = flag(
        False, "on resume, follow the learning-rate flags", aliases=("--override-opt_param-scheduler",)
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False, "on resume, follow the checkpoint's schedule", aliases=("--use-checkpoint-opt_param-scheduler",)
    )

    def problems(self) -> Iterator[str]:
        if self.override_opt_param_scheduler and self.use_checkpoint_opt_param_scheduler:
            yield "--override-opt_param-scheduler and --use-checkpoint-opt_param-scheduler exclude each other"
        if self.save_retain_interval and self.save_interval and self.save_retain_interval % self.save_interval:
            yield f"--save-retain-interval must be a multiple of --save-interval {self.save_interval}"
        for name in ("finetune", "use_checkpoint_args", "exit_on_missing_checkpoint"):
            if getattr(self, name) and not (self.load or self.pretrained_checkpoint):
                yield f"{flag_name(name)} needs --load or --pretrained-checkpoint"
        for name, folder in (("--save", self.save), ("--load", self.load)):
            if folder == "":
                yield f"{name} is an empty string"
