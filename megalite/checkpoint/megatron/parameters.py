"""A tensor as one of Megatron's ranks and its optimizer held it, and the shards that are in it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megalite.checkpoint.megatron import names
from megalite.checkpoint.megatron.lazy import Lazy, flattened, transposed, unflattened


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    split: Callable[[Lazy], dict[str, Lazy]]  # from its values or moments, to shards in megalite's shapes


def single(name: str, shape: tuple[int, ...], gated: bool) -> Parameter:
    return Parameter(name, shape, lambda stored: {name: names.ungate(name, stored, gated)})


def fused(name: str, shape: tuple[int, ...], experts: Sequence[int], gated: bool) -> Parameter:
    """GroupedMLP's weight1 or weight2. Whatever its shape says, it is the experts' transposed matrices, end to end."""
    rows, columns = shape
    each = (rows, columns // len(experts)) if "linear_fc1" in name else (rows // len(experts), columns)

    def split(stored: Lazy) -> dict[str, Lazy]:
        matrices = (unflattened(flattened(stored), index * math.prod(each), each) for index in range(len(experts)))
        return {
            names.in_expert(name, expert): names.ungate(name, transposed(matrix), gated)
            for expert, matrix in zip(experts, matrices, strict=True)
        }

    return Parameter(names.in_expert(name, experts[0]), shape, split)


@dataclass(frozen=True)
class Modules:
    """The implementations that a model was built from, which decide the order of its parameters."""

    engine: bool  # Transformer Engine's layers, or else Megatron's local ones
    experts: Literal["sequential", "grouped", "fused"]


def stated_modules(args: Mapping[str, Any]) -> Modules:
    engine = args.get("transformer_impl") != "local"
    if not args.get("moe_grouped_gemm"):
        return Modules(engine, "sequential")
    if engine and not args.get("moe_use_legacy_grouped_gemm"):
        return Modules(engine, "grouped")
    has_grouped_mlp = "moe_use_legacy_grouped_gemm" in args  # they were removed together
    return Modules(engine, "fused" if has_grouped_mlp else "sequential")


def possible_modules(args: Mapping[str, Any]) -> list[Modules]:
    """All of them, the stated ones first."""
    every = [Modules(engine, experts) for engine in (True, False) for experts in ("sequential", "grouped", "fused")]
    return list(dict.fromkeys([stated_modules(args), *every]))


def registration_order(shards: Mapping[str, Lazy], gated: bool, modules: Modules) -> list[Parameter]:
    """The parameters of these shards, as the model listed them."""
    experts = sorted({expert for name in shards if (expert := names.expert_of(name)) is not None})

    def stored_shape(name: str) -> tuple[int, ...]:
        shape = shards[name].shape
        return (2 * shape[1], *shape[2:]) if gated and "linear_fc1" in name else shape

    def fuse(name: str) -> Parameter:
        rows, columns = stored_shape(name)
        shape = (columns, rows * len(experts)) if "linear_fc1" in name else (columns * len(experts), rows)
        return fused(name, shape, experts, gated)

    order = names.ENGINE_ORDER if modules.engine else names.LOCAL_ORDER
    listed = names.registered(list(shards), order, grouped=modules.experts != "sequential")
    biased = any(names.is_expert(name) and name.endswith(".bias") for name in shards)
    if modules.experts != "fused" or not experts or biased:  # GroupedMLP has no biases
        return [single(name, stored_shape(name), gated) for name in listed]
    listed = [name for name in listed if names.expert_of(name) in (None, experts[0])]
    return [fuse(name) if names.is_expert(name) else single(name, stored_shape(name), gated) for name in listed]
