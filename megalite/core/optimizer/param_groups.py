"""Parameter groups: which update rule, learning rate and weight decay a parameter gets."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from megalite.config.flags import refuse
from megalite.config.job import Config
from megalite.config.param_patterns import ParamSettings
from megalite.config.training import OptimizerConfig
from megalite.core.optimizer.muon import Muon
from megalite.core.optimizer.update_rules import FROZEN, SGD, AdamW, MatrixRule, ParamGroup, UpdateRule
from megalite.core.sharding import ParamSpec, count_parameters
from megalite.errors import Report, UserError, some_of

ParamGroupOf = Callable[[ParamSpec], ParamGroup]
ScriptRuleOf = Callable[[ParamSpec], UpdateRule | None]  # a script's rule for a parameter, or None for the flags'

_RESERVED_STATES = ("weight", "gradient", "remainder")


def param_groups(config: Config, script_rule_of: ScriptRuleOf | None = None) -> ParamGroupOf:
    """Return a function that gives a parameter the same group in every call."""

    @functools.cache
    def group_of(spec: ParamSpec) -> ParamGroup:
        settings = param_settings(config, spec)
        if settings.frozen or config.run.skip_train:
            return replace(FROZEN, precision_aware=config.optimizer.use_precision_aware_optimizer)
        group = _param_group(config, spec)
        group = replace(group, lr_scale=group.lr_scale * settings.lr_scale)
        if settings.weight_decay is not None and spec.kind != "statistic":
            group = replace(group, weight_decay=settings.weight_decay)
        rule = _script_rule(spec, script_rule_of)
        if rule is None:
            return group
        _check_script_rule(rule, spec)
        return replace(group, rule=rule, bf16_states=(), dithered_states=())

    return group_of


def param_settings(config: Config, spec: ParamSpec) -> ParamSettings:
    """Return what the name patterns choose for a parameter, unless its script has frozen it."""
    return ParamSettings(frozen=True) if spec.frozen else config.params.settings(spec.name)


def check_param_patterns(config: Config, specs: Collection[ParamSpec], report: Report) -> None:
    """Refuse a pattern that matches nothing, and say what the others match. `specs` are the whole model's."""
    if config.run.skip_train:
        return
    may_be_shrunk = config.verify.verify_layout and not config.verify.verify_full_size
    if not may_be_shrunk:
        refuse(list(config.params.unmatched([spec.name for spec in specs])))
    chosen = defaultdict(list)
    for spec in specs:
        settings = param_settings(config, spec)
        if settings.frozen:
            chosen["frozen"].append(spec)
            continue
        if settings.weight_decay is not None:
            chosen["with weight decay" if settings.weight_decay else "without weight decay"].append(spec)
        if settings.lr_scale != 1:
            chosen[f"at {settings.lr_scale:g} times the learning rate"].append(spec)
    if chosen and len(chosen.get("frozen", ())) == len(specs):
        advice = "--verify-full-size keeps every layer" if may_be_shrunk else "--skip-train only evaluates"
        raise UserError(f"every parameter is frozen; {advice}")
    for setting, matched in chosen.items():
        report(f"{setting}: {count_parameters(matched):,} parameters, in {_describe_names(matched)}")


def _describe_names(specs: Iterable[ParamSpec]) -> str:
    """List the names, with each run of layers once, as in decoder.layers.{0..7}.mlp.linear_fc1.weight."""
    layers_of: dict[tuple[str, str], list[int]] = defaultdict(list)  # by what comes before and after the number
    for spec in specs:
        match = re.fullmatch(r"(.*?layers\.)(\d+)(\..*)", spec.name)
        if match:
            layers_of[match[1], match[3]].append(int(match[2]))
        else:
            layers_of[spec.name, ""] = []
    return some_of([before + _describe_numbers(numbers) + after for (before, after), numbers in layers_of.items()], 4)


def _describe_numbers(numbers: Sequence[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    if list(numbers) == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}"


def script_rule_names(specs: Iterable[ParamSpec], script_rule_of: ScriptRuleOf | None) -> dict[str, str]:
    """Return the class of each parameter's rule, where the script gives one."""
    rules = {spec.name: _script_rule(spec, script_rule_of) for spec in specs}
    return {name: type(rule).__name__ for name, rule in rules.items() if rule is not None}


def _script_rule(spec: ParamSpec, script_rule_of: ScriptRuleOf | None) -> UpdateRule | None:
    return script_rule_of(spec) if script_rule_of and spec.kind != "statistic" else None


def optimizer_states(config: OptimizerConfig) -> tuple[str, ...]:
    """Return the names of the states that the flags' rules keep."""
    if config.optimizer == "sgd":
        return SGD.states
    return AdamW.states + Muon.states if config.uses_muon else AdamW.states


def _param_group(config: Config, spec: ParamSpec) -> ParamGroup:
    flags = config.optimizer
    weight_decay = spec.is_matrix if spec.weight_decay is None else spec.weight_decay
    decoupled_lr = spec.kind == "embedding"
    common = functools.partial(
        ParamGroup,
        weight_decay=weight_decay,
        decoupled_lr=decoupled_lr,
        precision_aware=flags.use_precision_aware_optimizer,
    )
    if flags.uses_muon and is_linear_weight(spec):
        return common(Muon.of(flags))

    # muP (Yang et al., arXiv 2203.03466, table 8) tells hidden matrices from vectors and embeddings of any kind.
    width_mult = config.model.mup_width_multiplier
    is_hidden = spec.kind == "matrix" and not spec.name.startswith("embedding.")
    if flags.optimizer == "sgd":
        has_own_lr = decoupled_lr and config.schedule.decoupled_lr is not None
        return common(SGD(flags.sgd_momentum), lr_scale=1 if is_hidden or has_own_lr else width_mult)
    scale = 1 / width_mult if is_hidden else 1
    return common(
        AdamW(flags.adam_beta1, flags.adam_beta2, flags.adam_eps * scale),
        lr_scale=scale,
        bf16_states=tuple(flags.bf16_moments),
        dithered_states=flags.dithered_moments,
    )


def is_linear_weight(spec: ParamSpec) -> bool:
    """As in Megatron, a convolution's is not. A parallel layer has more dimensions only for its parts or experts."""
    dimensions = len(spec.shape)
    return spec.kind == "matrix" and (dimensions == 2 or (dimensions > 2 and bool(spec.sharding)))


def _check_script_rule(rule: object, spec: ParamSpec) -> None:
    if not isinstance(rule, UpdateRule):
        raise UserError(f"the update_rule function must return a megalite.UpdateRule or None, not {rule!r}")
    name = type(rule).__name__
    if not isinstance(rule, Hashable):
        raise UserError(f"{name} must be hashable; make it a dataclass with frozen=True")
    states = rule.states
    if not isinstance(states, tuple) or not all(isinstance(state, str) and state.isidentifier() for state in states):
        raise UserError(f'{name}.states must be a tuple of names, as in ("momentum",)')
    if len({*states, *_RESERVED_STATES}) != len(states) + len(_RESERVED_STATES):
        raise UserError(
            f"the names in {name}.states must differ from each other and from {', '.join(_RESERVED_STATES)}"
        )
    method = "transform" if isinstance(rule, MatrixRule) else "update"
    base = MatrixRule if isinstance(rule, MatrixRule) else UpdateRule
    if getattr(type(rule), method) is getattr(base, method):
        raise UserError(f"{name} must define {method}")
    if isinstance(rule, MatrixRule) and len(spec.shape) < 2:
        raise UserError(f"{name} is a MatrixRule, but {spec.name} has the shape {spec.shape}; return None for it")
