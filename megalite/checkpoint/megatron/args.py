"""Megatron's stored arguments, as megalite's flags."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalite.checkpoint.megatron import releases
from megalite.checkpoint.megatron.pickles import Placeholder
from megalite.config.flags import REQUIRED, build, refuse
from megalite.config.job import FLAG_FIELDS
from megalite.config.model import ModelConfig
from megalite.errors import UserError

# Other names that a field has had. Besides these, no_x is stored as x.
_RENAMED = {
    "num_layers": "encoder_num_layers",
    "seq_length": "encoder_seq_length",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "micro_batch_size": "batch_size",
    "tensor_model_parallel_size": "model_parallel_size",
    "override_opt_param_scheduler": "override_lr_scheduler",
    "use_checkpoint_opt_param_scheduler": "use_checkpoint_lr_scheduler",
}
_INVERTED = {"disable_bias_linear": "add_bias_linear", "no_position_embedding": "add_position_embedding"}
_ATTENTION_BACKENDS = {1: "flash", 2: "fused", 3: "unfused", 4: "local", 5: "auto"}
_FORK_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_FORK_POSITIONS = {1: "rotary", 2: "learned_absolute", 3: "alibi"}


def stored_args(common: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """In the spelling of Megatron-LM itself."""
    if not isinstance(common.get("args"), Placeholder):
        raise UserError(f"{path} does not hold Megatron's arguments, so its model is unknown; save it with Megatron-LM")
    args = _without_fork_spellings(common["args"].fields)
    if args.get("quick_geglu"):
        args["swiglu"] = True  # the nearest activation, whose weights are stored alike
    return args


def _without_fork_spellings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-DeepSpeed, BigScience and BigCode store some of Megatron's settings in ways of their own."""
    args = dict(stored)
    for name in ("rope_theta", "rotary_theta"):
        if name in args and "rotary_base" not in args:
            args["rotary_base"] = args.pop(name)
    if args.get("num_experts") == [1]:
        args["num_experts"] = None
    if args.get("normalization") in _FORK_NORMS:
        args["normalization"] = _FORK_NORMS[args["normalization"]]
    positions = args.get("position_embedding_type")
    if isinstance(positions, Placeholder) and positions.arguments:
        args["position_embedding_type"] = _FORK_POSITIONS.get(positions.arguments[-1], "unknown")
    return args


def honoured_names() -> set[str]:
    """The stored arguments of the flags that have a field."""
    names = {*_RENAMED.values(), *_INVERTED.values()}
    for field in FLAG_FIELDS:
        aliases = [alias.removeprefix("--").replace("-", "_") for alias in field.metadata["aliases"]]
        names |= {field.name, field.name.removeprefix("no_"), *aliases}
    return names


def asks_for_tanh_gelu(args: Mapping[str, Any], *, legacy: bool) -> str | None:
    """The argument that does, apart from the fusion. Transformer Engine's own GELU is the approximation."""
    if args.get("swiglu") or args.get("squared_relu"):
        return None
    if legacy:  # the core model ignores --openai-gelu
        names = ["openai_gelu"]
    elif releases.since_0_19(args) and args.get("transformer_impl") != "local" and not args.get("num_experts"):
        names = ["use_te_activation_func", "use_transformer_engine_op_fuser"]
    else:
        names = ["use_te_activation_func"]
    return next((name for name in names if args.get(name)), None)


def translate_flags(args: Mapping[str, Any], path: Path, *, legacy: bool) -> dict[str, Any]:
    """By field name. A field that the release did not have is left out."""
    if legacy:
        args = {**args, **releases.LEGACY_MODEL}
    flags = {}
    for field in FLAG_FIELDS:
        name, opposite = field.name, _INVERTED.get(field.name, field.name.removeprefix("no_"))
        if stored := [args[key] for key in (name, _RENAMED.get(name, name)) if key in args]:
            value = next((value for value in stored if value is not None), field.default)
            if value is not REQUIRED:
                flags[name] = value
        elif opposite in args:
            flags[name] = not args[opposite]
    flags = {name: value for name, value in flags.items() if args.get("num_experts") or not name.startswith("moe_")}
    flags |= _model_flags(args, legacy) | _expert_flags(args) | _run_flags(args)
    flags = {name: json.loads(json.dumps(value)) for name, value in flags.items() if _is_plain(value)}
    refuse([f"{path} holds a model that megalite cannot build: {why}" for why in build(ModelConfig, flags).problems()])
    return flags


def _model_flags(args: Mapping[str, Any], legacy: bool) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if args.get("window_size") is not None:
        flags["window_size"] = ",".join(map(str, args["window_size"]))
    if args.get("window_attn_skip_freq") is not None:
        flags["window_attn_skip_freq"] = str(args["window_attn_skip_freq"])
    if not args.get("group_query_attention"):
        flags["num_query_groups"] = 1
    if "position_embedding_type" not in args and not args.get("add_position_embedding", True):
        flags["position_embedding_type"] = "none"

    fused = args.get("bias_gelu_fusion") and not (legacy and args.get("onnx_safe"))  # the core model ignores that
    flags["no_bias_gelu_fusion"] = not (fused or asks_for_tanh_gelu(args, legacy=legacy))
    return flags


def _expert_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    if not args.get("num_experts"):
        return {"num_experts": None}
    flags: dict[str, Any] = {"moe_layer_freq": str(args.get("moe_layer_freq") or 1)}
    for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):
        if args.get(name) is not None:
            flags[name] = as_list(args[name])
    return flags


def as_list(value: Any) -> list[Any]:
    """Megatron stores a list of one value as that value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _run_flags(args: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron fills in some arguments as it starts, and ignores others."""
    flags: dict[str, Any] = {name: args[name] for name in ("data_parallel_size", "dataloader_type") if args.get(name)}
    flags["finetune"] = bool(args.get("finetune"))
    flags["legacy_tokenizer"] = bool(args.get("legacy_tokenizer")) or not releases.since_0_15(args)
    ramps = "step_batch_size_schedule" not in args  # its successor, from 0.18
    flags["rampup_batch_size"] = [int(word) for word in args.get("rampup_batch_size") or () if ramps]
    if args.get("train_samples"):
        flags["train_iters"] = None
    if args.get("split") == "969, 30, 1":
        flags["split"] = None
    if args.get("weight_decay_incr_style") == "constant":
        flags["start_weight_decay"] = flags["end_weight_decay"] = None
    if not args.get("use_megatron_fsdp"):
        flags["data_parallel_sharding_strategy"] = None
    if isinstance(backend := args.get("attention_backend"), Placeholder) and backend.arguments:
        flags["attention_backend"] = _ATTENTION_BACKENDS.get(backend.arguments[-1], backend.arguments[-1])
    if args.get("tokenizer_type") == "NullTokenizer" and args.get("null_tokenizer_eod_id") is None:
        # 0.18 added the flag, and moved the default from one past --vocab-size ids to the last of them.
        flags["null_tokenizer_eod_id"] = args["vocab_size"] - ("null_tokenizer_eod_id" in args)
    return flags


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
