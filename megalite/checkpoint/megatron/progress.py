"""Where a Megatron run stood: its counters, its schedule and its loss scale."""

from collections.abc import Mapping
from typing import Any

from megalite.checkpoint.megatron.lazy import Lazy
from megalite.core.train_state import LossScale, TrainState

# The scheduler's "steps" are samples. Where two names lead to one, the first is the older.
_SCHEDULE = {
    "max_lr": "lr",
    "min_lr": "min_lr",
    "warmup_steps": "lr_warmup_samples",
    "lr_warmup_steps": "lr_warmup_samples",
    "decay_steps": "lr_decay_samples",
    "lr_decay_steps": "lr_decay_samples",
    "decay_style": "lr_decay_style",
    "lr_decay_style": "lr_decay_style",
    "start_wd": "start_weight_decay",
    "end_wd": "end_weight_decay",
    "wd_incr_steps": "weight_decay_incr_samples",
    "wd_incr_style": "weight_decay_incr_style",
}


def stored_schedule(common: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    scheduler = _scheduler(common)
    schedule = {ours: scheduler[theirs] for theirs, ours in _SCHEDULE.items() if theirs in scheduler}
    if schedule and "lr_warmup_init" in args:
        schedule["lr_warmup_init"] = args["lr_warmup_init"]
    if schedule.get("lr_decay_style") == "WSD":
        cooldown = args.get("lr_wsd_decay_samples") or args["lr_wsd_decay_iters"] * args["global_batch_size"]
        schedule |= {"lr_wsd_decay_samples": cooldown, "lr_wsd_decay_style": args["lr_wsd_decay_style"]}
    return schedule


def stored_position(common: Mapping[str, Any], args: Mapping[str, Any]) -> TrainState:
    """All but what the optimizer knows."""
    iteration = int(common["iteration"])
    consumed = int(args.get("consumed_train_samples") or iteration * (args.get("global_batch_size") or 0))
    return TrainState(
        iteration=iteration,
        consumed_train_samples=consumed,
        consumed_valid_samples=int(args.get("consumed_valid_samples") or 0),
        scheduled_samples=int(_scheduler(common).get("num_steps", consumed)),
        updates=iteration,
    )


def add_optimizer(progress: TrainState, header: Any, *, adam: bool) -> None:
    """`header` is the optimizer's state dict, with or without its tensors."""
    if isinstance(header, list) or 0 in header:  # a chain of optimizers that step together
        header = header[0]
    if scaler := header.get("grad_scaler"):
        scale = _number(scaler["scale"])
        progress.loss_scale = LossScale(scale, int(scaler["hysteresis_tracker"]), int(scaler["growth_tracker"]))
    if adam:
        # The fused optimizers count by group. Torch's counts by parameter, which torch_dist stores once.
        inner = header.get("optimizer", header)
        state = inner.get("state", {})
        holders = [*inner["param_groups"], *(each for each in state.values() if isinstance(each, dict))]
        steps = [state.get("common_step"), *(holder.get("step") for holder in holders)]
        if (step := next((step for step in steps if step is not None), None)) is None:
            raise ValueError("it does not hold Adam's step count")
        progress.updates = int(_number(step))


def _scheduler(common: Mapping[str, Any]) -> Mapping[str, Any]:
    return common.get("opt_param_scheduler") or common.get("lr_scheduler") or {}


def _number(value: Any) -> float:
    return float(value.whole() if isinstance(value, Lazy) else value)
