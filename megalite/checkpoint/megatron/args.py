"""The `args` that Megatron stores in a checkpoint: as megalite's flags, and reviewed for what megalite lacks."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megalite.checkpoint.megatron.lazy import Placeholder
from megalite.config.flags import REQUIRED, Argument, build, flag_name, refuse
from megalite.config.job import FIELDS
from megalite.config.megatron_flags import flag_table
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig
from megalite.config.training import OptimizerConfig, ScheduleConfig
from megalite.errors import UserError, some_of

Args = Mapping[str, Any]

# The other name under which Megatron has stored a flag.
_RENAMED = {
    "num_layers": "encoder_num_layers",
    "seq_length": "encoder_seq_length",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "fp8_format": "fp8",
    "muon_nesterov": "muon_use_nesterov",
    "micro_batch_size": "batch_size",
    "tensor_model_parallel_size": "model_parallel_size",
    "override_opt_param_scheduler": "override_lr_scheduler",
    "use_checkpoint_opt_param_scheduler": "use_checkpoint_lr_scheduler",
}
# Flags that are stored as their opposite. Besides these, no_x is stored as x.
_INVERTED = {
    "disable_bias_linear": "add_bias_linear",
    "no_position_embedding": "add_position_embedding",
    "muon_no_split_qkv": "muon_split_qkv",
}
_ATTENTION_BACKENDS = {1: "flash", 2: "fused", 3: "unfused", 4: "local", 5: "auto"}
_DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "uint8": "fp8"}
_DTYPE_FLAGS = ("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
_FORK_NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}
_FORK_POSITIONS = {1: "rotary", 2: "learned_absolute", 3: "alibi"}
_BALANCING = "moe_router_load_balancing_type"

# What the legacy model computes with, whatever its arguments say.
_LEGACY_MODEL = {
    "rotary_base": 10000,
    "use_rope_scaling": False,
    "window_size": None,
    "qk_layernorm": False,
    "no_rope_freq": None,
    "attention_output_gate": False,
    "softmax_type": "vanilla",
}

# With these, tensors of the usual names hold other rows, so not even --allow-model-mismatch can load them.
_UNREADABLE = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
# megalite trains these, but its reading of them has not been checked against a checkpoint of Megatron's.
_UNCHECKED = ("multi_latent_attention", "mtp_num_layers", "use_mup")


def stored_args(common: Mapping[str, Any], path: Path) -> Args:
    """Return a checkpoint's arguments as Megatron-LM spells them, or refuse them if its tensors would be misread."""
    if not isinstance(common.get("args"), Placeholder):
        raise UserError(f"{path} does not hold Megatron's arguments, so its model is unknown; save it with Megatron-LM")
    args = dict(common["args"].fields)
    if args.get("optimizer") == "dist_muon":
        args["optimizer"] = "muon"
    for fp8_format in ("e4m3", "hybrid"):  # early releases have a switch for each
        if args.get(f"fp8_{fp8_format}"):
            args["fp8"] = fp8_format

    # Megatron-DeepSpeed, BigScience and BigCode store some of Megatron's settings in ways of their own.
    for name in ("rope_theta", "rotary_theta"):
        if name in args and "rotary_base" not in args:
            args["rotary_base"] = args.pop(name)
    if args.get("num_experts") == [1]:
        args["num_experts"] = None
    if args.get("normalization") in _FORK_NORMS:
        args["normalization"] = _FORK_NORMS[args["normalization"]]
    positions = args.get("position_embedding_type")
    if isinstance(positions, Placeholder) and positions.arguments:  # an enum
        args["position_embedding_type"] = _FORK_POSITIONS.get(positions.arguments[-1], "unknown")

    args.setdefault("fim_data", bool(args.get("fim_rate")))  # BigCode has only the rate
    if not args["fim_data"]:
        args.pop("fim_rate", None)  # Megatron's default, which is refused here without --fim-data

    names = [name for name in _UNREADABLE if args.get(name) and _has_effect(name, args)]
    unreadable = [str(_as_argument(flag_name(name), args[name])) for name in names]
    both_positions = args.get("use_rotary_position_embeddings") and args.get("add_position_embedding")
    if both_positions and "position_embedding_type" not in args:
        unreadable.append("both learned and rotary positions")
    if unreadable:
        raise UserError(f"{path} was trained with {', '.join(unreadable)}, which megalite does not have")
    unchecked = [str(_as_argument(flag_name(name), args[name])) for name in _UNCHECKED if args.get(name)]
    if args.get("softmax_type") == "learnable":
        unchecked.append("--softmax-type learnable")
    if unchecked:
        raise UserError(
            f"{path} was trained with {', '.join(unchecked)}, which megalite has but does not read from Megatron's "
            "checkpoints; export it to Hugging Face with Megatron's tools, for `megalite convert --from-hf`"
        )
    return args


def translate_flags(args: Args, path: Path, *, legacy: bool) -> dict[str, Any]:
    """Return the flags of the nearest run that megalite supports, by field name, less those that the release lacked."""
    args = _nearest_supported(args)
    if legacy:
        args = {**args, **_LEGACY_MODEL}
    flags = {}
    for field in FIELDS.values():
        name = field.name
        if name.startswith("moe_") and not args.get("num_experts"):
            continue
        values = [args[key] for key in (name, _RENAMED.get(name, name)) if key in args]
        opposite = _INVERTED.get(name, name.removeprefix("no_"))
        if values:
            flags[name] = next((value for value in values if value is not None), field.default)
        elif opposite in args:
            flags[name] = not args[opposite]
    flags |= _model_flags(args, legacy)
    flags |= _run_flags(args)
    flags = {name: value for name, value in flags.items() if value is not REQUIRED and _is_json(value)}
    flags = json.loads(json.dumps(flags))  # as megalite's own checkpoints hold them, with lists for tuples
    problems = build(ModelConfig, flags).problems()
    refuse([f"{path} holds a model that megalite cannot build: {problem}" for problem in problems])
    return flags


def _nearest_supported(args: Args) -> Args:
    """Replace each choice of the model that megalite lacks by the nearest that it has."""
    nearest = dict(args)
    for name, value in _unsupported_choices(ModelConfig, args):
        if name == "position_embedding_type":
            nearest[name] = "rope" if value in ("mrope", "rotary") else "none"
        elif name == "moe_router_score_function":
            nearest[name] = "sigmoid"  # like Megatron's other scores, it is normalised over the chosen experts
        elif name == _BALANCING:
            losses = zip(_as_list(nearest[name]), _as_list(nearest.get("moe_aux_loss_coeff") or 0.0), strict=False)
            kept = {loss: coefficient for loss, coefficient in losses if loss != value} or {"none": 0.0}
            nearest[name] = list(kept)
            nearest["moe_aux_loss_coeff"] = list(kept.values())
            if value == "sinkhorn":  # outside training, and above top-1, this is exactly what it computes
                nearest["moe_router_pre_softmax"] = True
        else:
            nearest[name] = None  # megalite's default
    return nearest


def _model_flags(args: Args, legacy: bool) -> dict[str, Any]:
    """Return the flags of the model that Megatron stores in another form than it takes them."""
    flags: dict[str, Any] = {"rope_type": None}  # it is for latent attention, and some releases store yarn without
    if args.get("window_size") is not None:
        flags["window_size"] = ",".join(map(str, args["window_size"]))
    for name in ("window_attn_skip_freq", "no_rope_freq"):
        if args.get(name) is not None:
            flags[name] = str(args[name])
    if not args.get("group_query_attention"):
        flags["num_query_groups"] = 1
    if "position_embedding_type" not in args and not args.get("add_position_embedding", True):
        flags["position_embedding_type"] = "none"
    fused = args.get("bias_gelu_fusion") and not (legacy and args.get("onnx_safe"))  # the core model ignores onnx_safe
    flags["no_bias_gelu_fusion"] = not (fused or _tanh_gelu_argument(args, legacy))

    if args.get("num_experts"):
        flags["moe_layer_freq"] = str(args.get("moe_layer_freq") or 1)
        for name in (_BALANCING, "moe_aux_loss_coeff"):
            if args.get(name) is not None:
                flags[name] = _as_list(args[name])
    else:
        flags["num_experts"] = None
    return flags


def _run_flags(args: Args) -> dict[str, Any]:
    """Return the flags of the run that Megatron fills in as it starts, or ignores."""
    flags: dict[str, Any] = {name: args[name] for name in ("data_parallel_size", "dataloader_type") if args.get(name)}
    flags |= {name: as_flag_value(args[name]) for name in _DTYPE_FLAGS if args.get(name)}
    flags["finetune"] = bool(args.get("finetune"))
    flags["legacy_tokenizer"] = bool(args.get("legacy_tokenizer")) or not _since_0_15(args)
    flags["rampup_batch_size"] = []
    if "step_batch_size_schedule" not in args:  # 0.18 added that flag, and ignores the ramp
        flags["rampup_batch_size"] = [int(word) for word in args.get("rampup_batch_size") or ()]
    if args.get("train_samples"):
        flags["train_iters"] = None
    if args.get("split") == "969, 30, 1":
        flags["split"] = None
    if args.get("weight_decay_incr_style") == "constant":
        flags["start_weight_decay"] = flags["end_weight_decay"] = None
    if not args.get("use_megatron_fsdp"):
        flags["data_parallel_sharding_strategy"] = None
    backend = args.get("attention_backend")
    if isinstance(backend, Placeholder) and backend.arguments:  # an enum
        flags["attention_backend"] = _ATTENTION_BACKENDS.get(backend.arguments[-1], backend.arguments[-1])
    if args.get("tokenizer_type") == "NullTokenizer" and args.get("null_tokenizer_eod_id") is None:
        since_0_18 = "null_tokenizer_eod_id" in args  # it added the flag, and moved the default
        flags["null_tokenizer_eod_id"] = args["vocab_size"] - 1 if since_0_18 else args["vocab_size"]
    return flags


def _tanh_gelu_argument(args: Args, legacy: bool) -> str | None:
    """Return the argument, other than the bias-GELU fusion, that made GELU the tanh approximation."""
    if args.get("swiglu") or args.get("quick_geglu") or args.get("squared_relu"):
        return None
    if legacy:  # the core model ignores --openai-gelu
        names = ["openai_gelu"]
    elif _since_0_19(args) and args.get("transformer_impl") != "local" and not args.get("num_experts"):
        names = ["use_te_activation_func", "use_transformer_engine_op_fuser"]
    else:
        names = ["use_te_activation_func"]
    return next((name for name in names if args.get(name)), None)


def _since_0_15(args: Args) -> bool:
    """A checkpoint names no release, so its arguments must tell. 0.15 brought the present tokenizers."""
    return any(name in args for name in ("legacy_tokenizer", "tokenizer_metadata", "metadata_path"))


def _since_0_19(args: Args) -> bool:
    """0.19 brought another builder of the GPT, which passes on more of the arguments."""
    return "dataloader_inter_document_masking" in args


# The arguments that megalite does not implement. The table of Megatron-only flags says how much each matters.


class ArgsReview(NamedTuple):
    unsupported: list[str]  # "--flag value": these change what the weights compute
    warnings: list[str]


def review_args(args: Args, *, legacy: bool) -> ArgsReview:
    unsupported = []
    training_only = []
    for argument, verdict in _refused_flags(args):
        if verdict == "refuse":
            unsupported.append(str(argument))
        else:
            training_only.append(str(argument))
    for section in (ModelConfig, OptimizerConfig, ScheduleConfig):
        for name, value in _unsupported_choices(section, args):
            if section is ModelConfig and (name, value) != (_BALANCING, "global_aux_loss"):
                unsupported.append(f"{flag_name(name)} {value}")
            else:
                training_only.append(f"{flag_name(name)} {value}")
    if args.get("fp8"):
        choices = _unsupported_choices(ComputeConfig, {"fp8_recipe": args.get("fp8_recipe")})
        training_only += [f"{flag_name(name)} {value}" for name, value in choices]
    if args.get("swiglu"):  # whether Megatron followed these depends on its release and its kernels
        names = [name for name in ("glu_linear_offset", "activation_func_clamp_value") if args.get(name)]
        unsupported += [f"{flag_name(name)} beside --swiglu" for name in names]
    tanh_gelu = _tanh_gelu_argument(args, legacy)
    if tanh_gelu and not args.get("add_bias_linear", True):
        unsupported.append(f"{flag_name(tanh_gelu)} beside --disable-bias-linear")

    warnings = []
    if training_only:
        warnings.append(
            f"the checkpoint was trained with {', '.join(training_only)}, which megalite does not have; "
            "its weights load, and any further training goes without"
        )
    unknown = _unknown_args(args)
    if unknown:
        warnings.append(
            "the checkpoint has arguments of a fork or a newer Megatron, which megalite ignores even if they change "
            f"the model: {some_of(unknown, 12)}"
        )
    warnings.extend(_warn_of_ignored_args(args, legacy))
    return ArgsReview(unsupported, warnings)


def _refused_flags(args: Args) -> Iterator[tuple[Argument, str]]:
    """Yield each flag that megalite's command line would refuse, with the table's verdict: "refuse" or "warn"."""
    for name, value in args.items():
        flag = _megatron_only_flags().get(name)
        if flag not in flag_table().rows or name in flag_table().stored_harmless or not _has_effect(name, args):
            continue
        row, group = flag_table().rows[flag]
        if group.instead is None or group.stored == "ignore" or row in group.options:
            continue
        argument = _as_argument(flag, value)
        if value and not row.passes(argument):
            yield argument, group.stored


def _unsupported_choices(section: type, args: Args) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value wherever megalite has the flag, but not the stored choice."""
    for field in dataclasses.fields(section):
        choices = field.metadata["choices"]
        if choices and args.get(field.name) is not None and _has_effect(field.name, args):
            values = map(as_flag_value, _as_list(args[field.name]))
            yield from ((field.name, value) for value in values if value not in choices)


def _has_effect(name: str, args: Args) -> bool:
    """Return False where other arguments switch this one off, or fill it in."""
    if name.startswith("moe_"):
        return bool(args.get("num_experts"))
    if name.startswith("muon_"):
        return args.get("optimizer") == "muon"
    if name.startswith("mtp_") and name != "mtp_num_layers":
        return bool(args.get("mtp_num_layers"))
    if name == "tokenizer_special_tokens":
        return args[name] != args.get("tiktoken_special_tokens")
    return True


def _unknown_args(args: Args) -> list[str]:
    """Return "name=value" for each argument that no release of Megatron-LM has, with those that are on first."""
    known = {*_RENAMED.values(), *_INVERTED.values(), *_megatron_only_flags(), *flag_table().stored_harmless}
    for field in FIELDS.values():
        known.update([field.name, field.name.removeprefix("no_")], map(_arg_name, field.metadata["aliases"]))
    unknown = [name for name, value in args.items() if name not in known and value is not None]
    unknown.sort(key=lambda name: not args[name])
    return [f"{name}={_shorten(args[name])}" for name in unknown]


def _warn_of_ignored_args(args: Args, legacy: bool) -> Iterator[str]:
    """Yield warnings of the arguments that Megatron stored, but never passed to its model."""
    if legacy:
        ignored = [flag_name(name) for name, used in _LEGACY_MODEL.items() if args.get(name, used) != used]
        if ignored:
            yield f"Megatron's legacy model ignored the checkpoint's {', '.join(ignored)}, and so does megalite"
    elif args.get("position_embedding_type") == "rope":
        # A script other than pretrain_gpt.py may have passed these on, so the stored values stand.
        factor = args.get("rope_scaling_factor", 8)
        if args.get("use_rope_scaling") and factor != 8:
            yield (
                f"the checkpoint's --rope-scaling-factor is {factor}, which Megatron's pretrain_gpt.py ignores, "
                "using 8; if that script trained it, give --rope-scaling-factor 8, "
                "or make the factor 8 in an export's config.json"
            )
        interpolation = args.get("rotary_seq_len_interpolation_factor")
        if interpolation not in (None, 1) and not _since_0_19(args):
            yield (
                f"the checkpoint's --rotary-seq-len-interpolation-factor is {interpolation}, which Megatron's "
                "pretrain_gpt.py ignores before 0.19; if that script trained it, give the flag the value 1, "
                "or make the factor 1 in an export's config.json"
            )


@functools.cache
def _megatron_only_flags() -> dict[str, str]:
    """Return the flag behind each stored name. For --no-x and --disable-x the name x is known too, and has no flag."""
    flags = {_arg_name(flag): flag for flag in (*flag_table().rows, *flag_table().spellings)}
    positive_names = [name.removeprefix("no_").removeprefix("disable_") for name in flags]
    return dict.fromkeys(positive_names, "") | flags | flag_table().stored_flags


def as_flag_value(value: Any) -> Any:
    """Return an unpickled value as a command line spells it. A placeholder gives the name of its class."""
    if isinstance(value, Placeholder):
        return type(value).__name__
    if isinstance(value, type):  # a dtype is pickled by name, as a class is
        return _DTYPE_NAMES.get(value.__name__, value.__name__)
    return value


def _as_argument(flag: str, value: Any) -> Argument:
    words = () if value is True else tuple(map(_shorten, _as_list(value)))
    return Argument(flag, words, (flag, *words))


def _arg_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _shorten(value: Any) -> str:
    return str(as_flag_value(value))[:40]


def _as_list(value: Any) -> list[Any]:
    """Megatron stores a list of one value as that value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, int | float | str)
