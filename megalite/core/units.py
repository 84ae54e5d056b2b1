"""What the core asks of a model: a list of units, such as an embedding, transformer blocks and a loss.

A unit is what FSDP wraps and what a pipeline stage is made of. The trainer runs units one at a time.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from megalite.core.kernels.gemm import Gemm
from megalite.core.kernels.pointwise import ResidualAdd
from megalite.core.sharding import ParamSite, ParamSpec, find_params

Value = TypeVar("Value")
Hidden = Tensor | tuple[Tensor, ...] | ResidualAdd | None  # what passes from one unit to the next
WgradFn = Callable[[Tensor], object]  # adds a weight's gradient into the `main_grad` that it is given
TokenCounter = Callable[[Mapping[str, Tensor]], Tensor]  # the tokens of a whole microbatch that a loss counts, in fp64


class GradientSink(Protocol):
    """Takes a layer's wgrad in place of autograd, and decides when it runs and which `main_grad` it adds into."""

    gemm: Gemm

    @property
    def delays_wgrad(self) -> bool:
        """Whether wgrads are now left for a later W action. Until then, nothing that they read may change."""

    def is_frozen(self, weight: Tensor) -> bool:
        """Whether it has no `main_grad`. It still requires grad, so that frozen layers run the same kernels."""

    def accumulate_wgrad(self, weight: Tensor, wgrad_fn: WgradFn) -> None: ...

    def postpone_wgrad(self, weight: Tensor, wgrad_fn: WgradFn) -> None:
        """Keep a wgrad for `run_postponed`, which a layer calls while it waits for a collective."""

    def run_postponed(self) -> None: ...

    def main_grad(self, weight: Tensor) -> Tensor:
        """Return the buffer itself, for a wgrad that cannot be delayed."""


@dataclass(frozen=True)
class Microbatch:
    """Consecutive samples of the run. All ranks with the same DP rank have the same one."""

    tensors: Mapping[str, Tensor]  # on the device, but for `longest_document`
    first_sample: int


@dataclass(frozen=True)
class Measurements:
    """What a rank's forward passes of one step leave for training/diagnostics.py."""

    # From the head, which has them anyway: its samples' numbers in the run, and their tokens' losses and weights.
    token_losses: list[tuple[range, Tensor, Tensor]] = field(default_factory=list)
    # Each unit's output, as its sum of squares and its size. It is None unless they are wanted.
    activations: list[tuple["Unit", Tensor, int]] | None = None


@dataclass(frozen=True, kw_only=True)
class Context:
    """What every unit sees of one microbatch. It is an argument because a pipeline has several in flight."""

    batch: Mapping[str, Tensor]
    training: bool = False
    first_sample: int = 0  # its number in the run, which seeds dropout
    inputs: Any = None  # from `Model.prepare`
    mean_count: Tensor | float = 1.0  # fp64: the counted tokens that one rank's loss covers, on average
    mean_counts: Mapping[TokenCounter, Tensor] = field(default_factory=dict)  # the same for `Objective.token_counters`
    loss_gradient: float = 1.0  # d(objective) / d(a loss): the loss scale over the number of losses
    sink: GradientSink | None = None
    measurements: Measurements | None = None
    kv_cache: dict[nn.Module, Any] | None = None  # in generation: what each sequence mixer keeps of earlier tokens
    aux_outputs: list["AuxOutput"] = field(default_factory=list)  # the stage takes them after each unit
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def cached(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return something that units derive from the batch and share, such as a mask. It must not require grad."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


class StatsModule(nn.Module):
    """A module, at any depth of a unit, that adds an `AuxOutput` to `context.aux_outputs` in training."""

    stats_size: int

    def stats_to_metrics(self, stats: Sequence[float], count: int) -> dict[str, float]:
        """Return values to log. `stats` is summed over a step's `count` (microbatch, rank) pairs."""
        return {}

    def update_from_stats(self, stats: Tensor) -> None:
        """After an optimizer step, change the parameters of kind "statistic", given that sum."""


class AuxOutput(NamedTuple):
    """This travels beside the module's result, so that a wrapper or a hook cannot lose it."""

    module: StatsModule
    loss: Tensor | None  # minimised, and logged only through the statistics
    stats: Tensor  # fp64


class LoggedLoss(StatsModule):
    """A part of the training objective that has its own field in the log, and none in a validation."""

    stats_size = 1

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, logged: Tensor, context: Context, *, minimized: Tensor | None = None) -> None:
        context.aux_outputs.append(AuxOutput(self, minimized, logged.double()[None]))

    def stats_to_metrics(self, stats: Sequence[float], count: int) -> dict[str, float]:
        return {self._name: stats[0] / count}


class UnitOutput(NamedTuple):
    """What `Unit.forward` returns. A plain pair serves as well."""

    hidden: Hidden
    loss: Tensor | Mapping[str, Tensor] | None = None


class Unit(nn.Module):
    """A part of a model, with `forward(hidden, context) -> UnitOutput`.

    The first unit gets None for the hidden state, and nothing else may pass from unit to unit. A unit may read only
    parameters that it holds. What is minimised is the sum of all losses, each averaged over microbatches and ranks.
    """

    name: str | None = None  # the prefix of its parameters' names; by default from its place in the model
    is_layer = False  # pipeline stages are counted in layers, and full activation checkpointing recomputes them
    is_mtp_layer = False  # such a unit is recomputed too, but is placed with the output head or just before it
    loss_name: str | tuple[str, ...] | None = None  # in logs; a tuple if it returns a dict of losses with these keys
    cuts_sequences = False  # whether it supports context parallelism, where it sees only the tokens of `split_sequence`
    sublayer_names: tuple[str, ...] = ()  # children that a script may replace, each with its own `cuts_sequences`
    starts_backward_with_collective = False  # then the unit after it leaves a wgrad to run beside that

    def can_defer_add(self) -> bool:
        """Whether `forward(..., defer_add=True)` may be called, to pass a `ResidualAdd` on to the next unit."""
        return False

    def takes_deferred_add(self) -> bool:
        return False

    def can_replay(self) -> bool:
        """Whether it runs the same operators for all microbatches of one `replay_signature`. See core/replay.py."""
        return False

    def replay_signature(self, context: Context) -> Hashable:
        """Return what its operators depend on, besides the shape of the hidden state."""
        return None


class Objective(Unit):
    """The last unit."""

    name: str | None = "objective"
    loss_name: str | tuple[str, ...] | None = "loss"
    spans_data_ranks = False  # whether a sample's loss depends on the samples of other DP ranks
    token_counters: tuple[TokenCounter, ...] = ()  # of further losses, which count other tokens than the loss mask

    def loss(self, hidden: Any, context: Context) -> Tensor | Mapping[str, Tensor]:
        """Return this rank's loss for one microbatch."""
        raise NotImplementedError

    def forward(self, hidden: Hidden, context: Context) -> UnitOutput:
        return UnitOutput(None, self.loss(hidden, context))


class Model:
    """The units of all stages, but for the objective. Only those of this rank's stages are ever given storage.

    `hidden_shape` is the unsharded shape of a microbatch's hidden state, by default (micro-batch x seq-length,
    hidden-size). If a tuple of tensors passes between pipeline stages, it is a list of their shapes.
    """

    def __init__(
        self, units: Sequence[Unit], hidden_shape: tuple[int, ...] | Sequence[tuple[int, ...]] | None = None
    ) -> None:
        self.units = units
        self.hidden_shape = hidden_shape

    def prepare(self, microbatch: Microbatch, training: bool) -> Any:
        """Return `context.inputs`. This is called once for each microbatch and stage."""
        return None


def tensors_of(hidden: Hidden) -> tuple[Tensor, ...]:
    if hidden is None:
        return ()
    if isinstance(hidden, ResidualAdd):
        return (hidden.residual, hidden.x) if hidden.bias is None else (hidden.residual, hidden.x, hidden.bias)
    return (hidden,) if isinstance(hidden, Tensor) else cast(tuple[Tensor, ...], hidden)


def detached(hidden: Hidden, *, requires_grad: bool = False) -> Hidden:
    def detach(x: Any) -> Any:
        return x.detach().requires_grad_(requires_grad) if isinstance(x, Tensor) else x

    if isinstance(hidden, ResidualAdd):
        hidden = ResidualAdd(*map(detach, hidden))
        if hidden.bias is not None:
            hidden.bias.grad_dtype = None  # like that of the parameter
        return hidden
    return tuple(map(detach, hidden)) if isinstance(hidden, tuple) else detach(hidden)


def loss_names(unit: Unit) -> tuple[str, ...]:
    if not unit.loss_name:
        return ()
    return (unit.loss_name,) if isinstance(unit.loss_name, str) else tuple(unit.loss_name)


def token_counters_of(objective: Objective) -> list[TokenCounter]:
    """A script's objective may wrap another."""
    return [counter for each in objective.modules() if isinstance(each, Objective) for counter in each.token_counters]


def unit_names(units: Sequence[Unit]) -> list[str]:
    return [f"units.{index}" if unit.name is None else unit.name for index, unit in enumerate(units)]


def unit_params(units: Sequence[Unit]) -> dict[Unit, list[ParamSite]]:
    """Return each unit's parameters. `units` are those of the whole model, since names depend on their order."""
    sites = find_params(list(zip(unit_names(units), units, strict=True)))
    return dict(zip(units, sites, strict=True))


def unit_specs(sites_of: Mapping[Unit, Sequence[ParamSite]]) -> dict[Unit, list[ParamSpec]]:
    return {unit: list(dict.fromkeys(site.spec for site in sites)) for unit, sites in sites_of.items()}


def all_specs(units: Sequence[Unit]) -> list[ParamSpec]:
    """Return each parameter of the whole model once, in the model's order."""
    return list(dict.fromkeys(site.spec for sites in unit_params(units).values() for site in sites))


def needs_wgrad(weight: Tensor, sink: GradientSink | None) -> bool:
    return sink is None or not sink.is_frozen(weight)


def weight_gradient(
    weight: Tensor, wgrad_fn: WgradFn, sink: GradientSink | None, *, postpone: bool = False
) -> Tensor | None:
    """Hand a wgrad to the sink or, without one, compute it for autograd to return."""
    if not needs_wgrad(weight, sink):
        return None
    if sink is not None:
        hand_over = sink.postpone_wgrad if postpone else sink.accumulate_wgrad
        hand_over(weight, wgrad_fn)
        return None
    gradient = torch.zeros_like(weight, dtype=accumulation_dtype(weight.dtype))
    wgrad_fn(gradient)
    return gradient.to(weight.dtype)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return fp32, unless that would narrow fp64."""
    return torch.promote_types(dtype, torch.float32)
