"""Which of their tensors make up each of ours, and the exact rewrites between them."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megalite.config.execution import ComputeConfig
from megalite.config.model import ModelConfig
from megalite.core.kernels.backends import Kernels
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.sharding import declarations
from megalite.hf.config_in import HFModel
from megalite.hf.families import EXPERTS_DOWN, EXPERTS_UP, FC1, FC2, HEAD, PROJECTION, QKV, ROUTER
from megalite.model.builder import Parts
from megalite.model.gpt import GPT, NextTokenLoss

Shapes = Mapping[str, tuple[int, ...]]

THEIR_HEAD = "lm_head.weight"
_LINEARS = (QKV, PROJECTION, FC1, FC2, ROUTER, EXPERTS_UP, EXPERTS_DOWN)
_FUSED = {EXPERTS_UP: "gate_up_proj", EXPERTS_DOWN: "down_proj"}  # where one tensor of theirs has all experts


def model_shapes(config: ModelConfig, vocab_size: int) -> Shapes:
    """Asked of the model itself, which has no storage until it is given some."""
    mpu = MPU(Layout(), 0, torch.device("cpu"))
    kernels = Kernels(ComputeConfig(no_compile=True), mpu.device)
    parts = Parts(config=config, vocab_size=vocab_size, seq_length=1, mpu=mpu, kernels=kernels)
    gpt = GPT(parts, seed=0)
    units = [*gpt.units, NextTokenLoss(parts, None if config.untie_embeddings_and_output_weights else gpt.embedding)]
    found = declarations([(str(unit.name), unit) for unit in units])
    return {entry.spec.name: entry.spec.shape for entries in found for entry in entries}


def shape_problems(found: Shapes, expected: Shapes, described_by: str) -> Iterator[str]:
    shared = [name for name in expected if name in found]
    wrong = [f"{name} is {found[name]}, not {expected[name]}" for name in shared if found[name] != expected[name]]
    for what, names in (
        (f"tensors that {described_by} does not explain", [name for name in found if name not in expected]),
        ("missing tensors", [name for name in expected if name not in found]),
        (f"shapes that differ from {described_by}", wrong),
    ):
        if names:
            yield f"{what}: {'; '.join(names[:4])}" + (f"; and {len(names) - 4} more" if len(names) > 4 else "")


@dataclass(frozen=True)
class Link:
    """One of our tensors, and theirs that hold the same numbers: none, for a bias that their model lacks."""

    model: HFModel
    name: str
    shape: tuple[int, ...]
    module: str  # within its layer
    theirs: tuple[str, ...]

    def split(self, ours: Tensor) -> dict[str, Tensor]:
        parts: Sequence[Tensor] = [ours]
        if self.module == QKV:
            parts = [part.flatten(0, 2) for part in _ungroup(ours, self.model.config)]
            parts = [torch.cat(parts)] if len(self.theirs) == 1 else parts
        elif self.module in _FUSED and not self.theirs[0].endswith(".weight"):
            parts = [ours.flatten(1, -2)]
        elif self.module in _FUSED:
            parts = ours.flatten(0, -3).unbind()
        elif len(self.theirs) > 1:
            parts = ours.unbind()
        return {name: self._oriented(part) for name, part in zip(self.theirs, parts, strict=True)}

    def join(self, theirs: Sequence[Tensor]) -> Tensor:
        parts = [self._oriented(part) for part in theirs]
        if self.module == QKV:
            config = self.model.config
            parts = list(parts[0].chunk(3)) if len(parts) == 1 else parts
            return _group([part.unflatten(0, (config.kv_heads, -1, config.head_size)) for part in parts])
        return (parts[0] if len(parts) == 1 else torch.stack(parts)).reshape(self.shape)

    @property
    def their_shapes(self) -> Shapes:
        parts = self.split(torch.empty(self.shape, device="meta")) if self.theirs else {}
        return {name: tuple(part.shape) for name, part in parts.items()}

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.model.family.transposed and self.module in _LINEARS else tensor


def links(model: HFModel, stored: Container[str] = ()) -> dict[str, Link]:
    """By our name, in the model's order. Each expert has tensors of its own, unless a fused one is `stored`."""
    family, found = model.family, {}
    for name, shape in model_shapes(model.config, model.vocab_size).items():
        module, _, kind = name.rpartition(".")
        if match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module):
            layer, module = f"{family.body}.{family.layers}.{match[1]}", match[2]
            absent = kind == "bias" and module in _LINEARS and not family.has_bias(module, model.settings)
            theirs = () if absent else tuple(f"{layer}.{part}.{kind}" for part in family.layer_modules[module])
            if theirs and module in _FUSED:
                fused = theirs[0].partition("{}")[0] + _FUSED[module]
                each = tuple(part.format(expert) for expert in range(shape[0]) for part in theirs)
                theirs = (fused,) if fused in stored else each
        else:
            theirs = (THEIR_HEAD if module == HEAD else f"{family.body}.{family.modules[module]}.{kind}",)
        found[name] = Link(model, name, shape, module, theirs)
    return found


def rewrite(link: Link, tensor: Tensor, trained: ModelConfig) -> Tensor:
    """A tensor of the `trained` model, for the plainer model of the link that computes the same function."""
    is_gain = link.module.endswith("layernorm") and link.name.endswith(".weight")
    if is_gain and trained.apply_layernorm_1p:
        tensor = tensor.double() + 1
    if link.module == EXPERTS_DOWN and trained.moe_router_topk_scaling_factor:
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * trained.moe_router_topk_scaling_factor
    channels = torch.arange(trained.head_size)
    if trained.rotary_interleaved and trained.positions == "rope":
        channels = torch.cat([channels[0::2], channels[1::2]])  # a score is blind to an order that q and k share
    if link.module.endswith(("q_layernorm", "k_layernorm")):
        return tensor[channels]
    if link.module == QKV:
        q, k, v = _ungroup(tensor, trained)
        copies = link.model.config.kv_heads // trained.kv_heads  # above 1 where their model has no groups
        k, v = (part.repeat_interleave(copies, dim=0) for part in (k, v))
        q = q.unflatten(1, (copies, -1)).flatten(0, 1)
        return _group([q[:, :, channels], k[:, :, channels], v])
    return tensor


def _ungroup(qkv: Tensor, config: ModelConfig) -> Sequence[Tensor]:
    """Queries, keys and values, each [groups, heads in a group, head size, ...]."""
    queries = config.num_attention_heads // config.kv_heads
    return qkv.unflatten(0, (config.kv_heads, queries + 2, config.head_size)).split([queries, 1, 1], dim=1)


def _group(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1).flatten(0, 2)
