"""Finds the stored arguments that megalite does not implement. config/foreign.toml says how much each matters."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.checkpoint.megatron.args import as_list, asks_for_tanh_gelu, honoured_names
from megalite.checkpoint.megatron.names import UnknownTensorError
from megalite.checkpoint.megatron.pickles import plain_value
from megalite.config.command_line import Phrase
from megalite.config.flags import flag_name
from megalite.config.foreign import table
from megalite.config.model import ModelConfig
from megalite.config.optimizer import OptimizerConfig, ScheduleConfig
from megalite.errors import UserError, some_of

# With these, tensors of the usual names hold other rows, so no override can load them.
_UNREADABLE = (
    "multi_latent_attention",
    "attention_output_gate",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
)
_BALANCING = "moe_router_load_balancing_type"
_NEAREST_POSITIONS = {"yarn": "rope", "mrope": "rope", "rotary": "rope"}
_MOST_NAMED = 12


@dataclass
class Findings:
    unsupported: list[str]  # "--flag value": these change what the weights compute
    warnings: list[str]


def check_readable(args: Mapping[str, Any], path: Path) -> None:
    found = [_phrase(flag_name(name), args[name]) for name in _UNREADABLE if args.get(name) and _applies(name, args)]
    words = [str(phrase) for phrase in found]
    rotary = args.get("use_rotary_position_embeddings")
    if "position_embedding_type" not in args and rotary and args.get("add_position_embedding"):
        words.append("both learned and rotary positions")
    if words:
        raise UserError(f"{path} was trained with {', '.join(words)}, which megalite does not have")


@contextmanager
def blaming_arguments(args: Mapping[str, Any]) -> Iterator[None]:
    """Add the likely cause to the error about an unknown tensor."""
    try:
        yield
    except UnknownTensorError as error:
        if unsupported := findings(args, legacy=False).unsupported:
            raise UserError(f"{error}: it was trained with {', '.join(unsupported)}") from error
        raise


def findings(args: Mapping[str, Any], *, legacy: bool) -> Findings:
    model: list[str] = []
    training: list[str] = []
    for phrase, verdict in _refused_flags(args):
        (model if verdict == "refuse" else training).append(str(phrase))
    for name, value in _bad_choices(ModelConfig, args):
        only_a_loss = (name, value) == (_BALANCING, "global_aux_loss")
        (training if only_a_loss else model).append(f"{flag_name(name)} {value}")
    for topic in (OptimizerConfig, ScheduleConfig):
        training += [f"{flag_name(name)} {value}" for name, value in _bad_choices(topic, args)]
    tanh_gelu = asks_for_tanh_gelu(args, legacy=legacy)
    if tanh_gelu and not args.get("add_bias_linear", True):
        model.append(f"{flag_name(tanh_gelu)} beside --disable-bias-linear")

    warnings = []
    if training:
        warnings.append(
            f"the checkpoint was trained with {', '.join(training)}, which megalite does not have; "
            "its weights load, and any further training goes without"
        )
    if unknown := _unknown_arguments(args):
        warnings.append(
            "the checkpoint has arguments of a fork or a newer Megatron, which megalite ignores even if they change "
            f"the model: {some_of(unknown, _MOST_NAMED)}"
        )
    return Findings(model, warnings)


def nearest_supported(args: Mapping[str, Any]) -> dict[str, Any]:
    """Each choice of the model that megalite lacks, replaced by the nearest that it has."""
    nearest = dict(args)
    for name, value in _bad_choices(ModelConfig, args):
        if name == "position_embedding_type":
            nearest[name] = _NEAREST_POSITIONS.get(value, "none")
        elif name == _BALANCING:
            nearest |= _without_balancing(nearest, value)
        elif name == "moe_router_score_function":
            nearest[name] = "sigmoid"  # like Megatron's other scores, it is normalised over the chosen experts
        else:
            nearest[name] = None  # our default
    return nearest


def _without_balancing(args: Mapping[str, Any], method: str) -> dict[str, Any]:
    pairs = zip(as_list(args[_BALANCING]), as_list(args.get("moe_aux_loss_coeff") or 0.0), strict=False)
    kept = {name: coefficient for name, coefficient in pairs if name != method} or {"none": 0.0}
    changed: dict[str, Any] = {_BALANCING: list(kept), "moe_aux_loss_coeff": list(kept.values())}
    if method == "sinkhorn":  # outside training, and above top-1, this is exactly what it computes
        changed["moe_router_pre_softmax"] = True
    return changed


def _refused_flags(args: Mapping[str, Any]) -> Iterator[tuple[Phrase, str]]:
    """Those that the arguments were given, with their groups' `stored`."""
    for name, value in args.items():
        flag = _table_flags().get(name)
        if flag not in table().rows or name in table().stored_harmless or not _applies(name, args):
            continue
        foreign, group = table().rows[flag]
        if group.instead is None or group.stored == "ignore" or foreign in group.options:
            continue
        phrase = _phrase(flag, value)
        if value and not foreign.passes(phrase):
            yield phrase, group.stored


def _applies(name: str, args: Mapping[str, Any]) -> bool:
    """False where other arguments leave this one idle, or fill it in."""
    if name.startswith("moe_"):
        return bool(args.get("num_experts"))
    if name == "fim_rate":  # Megatron's default is 0.5. BigCode's fork has no --fim-data, and goes by the rate
        return bool(args.get("fim_data", True))
    if name == "tokenizer_special_tokens":
        return args[name] != args.get("tiktoken_special_tokens")
    return True


def _bad_choices(topic: type, args: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(topic):
        choices, stored = field.metadata["choices"], args.get(field.name)
        if choices and stored is not None and _applies(field.name, args):
            yield from ((field.name, value) for value in map(plain_value, as_list(stored)) if value not in choices)


def _unknown_arguments(args: Mapping[str, Any]) -> list[str]:
    """As "name=value", those that are on before those that are off."""
    known = honoured_names() | _table_flags().keys() | table().stored_harmless
    unknown = [name for name, value in args.items() if name not in known and value is not None]
    unknown.sort(key=lambda name: not args[name])
    return [f"{name}={_shortened(args[name])}" for name in unknown]


@functools.cache
def _table_flags() -> dict[str, str]:
    """The flag behind each stored name. A negative switch is stored under its own name or under the positive one."""
    own, positive = {}, {}
    for flag in (*table().rows, *table().spellings):
        name = flag.removeprefix("--").replace("-", "_")
        own[name] = flag
        positive[name.removeprefix("no_").removeprefix("disable_")] = ""  # known, and none of them is judged
    return positive | own | table().stored_flags


def _phrase(flag: str, value: Any) -> Phrase:
    values = () if value is True else tuple(_shortened(each) for each in as_list(value))
    return Phrase(flag, values, (flag, *values))


def _shortened(value: Any) -> str:
    return str(plain_value(value))[:40]
