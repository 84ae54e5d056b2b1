"""The state-dict adapter: which Hugging Face tensors make up each megalite parameter, and the exact conversions.

megalite has Megatron's fused layouts: QKV is [query groups, (queries, key, value), head size] along its rows, a gated
MLP's first weight is [2, ffn, hidden], and the experts of a layer are stacked along a first dimension.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.units import unit_params
from megalite.hf.config import HFModel
from megalite.hf.family import EXPERTS_DOWN, EXPERTS_UP, FC1, FC2, OUTPUT_LAYER, PROJECTION, QKV, ROUTER
from megalite.model.gpt import NextTokenLoss, build_gpt
from megalite.model.setup import ModelSetup

Shapes = Mapping[str, tuple[int, ...]]

LM_HEAD = "lm_head.weight"
_LINEARS = (QKV, PROJECTION, FC1, FC2, ROUTER, EXPERTS_UP, EXPERTS_DOWN)
_STACKED_EXPERTS = {EXPERTS_UP: "gate_up_proj", EXPERTS_DOWN: "down_proj"}  # transformers 5's tensors of all experts


def parameter_shapes(config: ModelConfig, vocab_size: int) -> Shapes:
    """Return the full shape of each parameter of the GPT, in the model's order. No storage is allocated."""
    mpu = MPU(Layout(), 0, torch.device("cpu"))
    setup = ModelSetup(config, ComputeConfig(no_compile=True), mpu, vocab_size=vocab_size, seq_length=1)
    gpt = build_gpt(setup)
    sites_of = unit_params([*gpt.units, NextTokenLoss(setup, gpt)])
    return {site.spec.name: site.spec.shape for sites in sites_of.values() for site in sites}


class StateDictAdapter:
    """Converts one parameter at a time, so that no model is ever whole in memory.

    Each expert has HF tensors of its own, unless `stored_names` has one that stacks them.
    """

    def __init__(self, model: HFModel, stored_names: Container[str] = ()) -> None:
        self.model = model
        self.shapes = parameter_shapes(model.config, model.vocab_size)
        # A bias that the HF model lacks has no HF names.
        self.hf_names = {name: self._find_hf_names(name, stored_names) for name in self.shapes}

    def to_hf(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        module = _module_of(name)
        hf_names = self.hf_names[name]
        parts: Sequence[Tensor] = [tensor]
        if module in _STACKED_EXPERTS and self.model.family.interleaved_experts:
            parts = [_interleave_experts(tensor, module, name)]
        elif module == QKV:
            parts = [part.flatten(0, 2) for part in _split_qkv(tensor, self.model.config)]
            if len(hf_names) == 1:
                parts = [torch.cat(parts)]
        elif module in _STACKED_EXPERTS:
            stacked = not hf_names[0].endswith(".weight")
            parts = [tensor.flatten(1, -2)] if stacked else tensor.flatten(0, -3).unbind()
        elif len(hf_names) > 1:
            parts = tensor.unbind()
        return {hf_name: self._transpose(module, part) for hf_name, part in zip(hf_names, parts, strict=True)}

    def from_hf(self, name: str, hf_tensors: Sequence[Tensor]) -> Tensor:
        """Build a parameter from the tensors of `hf_names[name]`."""
        module = _module_of(name)
        parts = [self._transpose(module, part) for part in hf_tensors]
        if module == QKV:
            config = self.model.config
            if len(parts) == 1:
                parts = list(parts[0].chunk(3))
            return _fuse_qkv([part.unflatten(0, (config.kv_heads, -1, config.head_size)) for part in parts])
        if module in _STACKED_EXPERTS and self.model.family.interleaved_experts:
            tensor = parts[0].mT if name.endswith(".weight") else parts[0]
            return (tensor.unflatten(1, (-1, 2)).transpose(1, 2) if module == EXPERTS_UP else tensor).contiguous()
        tensor = parts[0] if len(parts) == 1 else torch.stack(parts)
        return tensor.reshape(self.shapes[name])

    def hf_shapes(self) -> Shapes:
        shapes = {}
        for name, shape in self.shapes.items():
            if self.hf_names[name]:
                for hf_name, tensor in self.to_hf(name, torch.empty(shape, device="meta")).items():
                    shapes[hf_name] = tuple(tensor.shape)
        return shapes

    def _find_hf_names(self, name: str, stored_names: Container[str]) -> tuple[str, ...]:
        family = self.model.family
        module = _module_of(name)
        kind = name.rpartition(".")[2]  # weight or bias
        if module == OUTPUT_LAYER:
            return (LM_HEAD,)
        if module in family.modules:
            return (f"{family.base_model}.{family.modules[module]}.{kind}",)
        if kind == "bias" and module in _LINEARS and not family.has_bias(module, self.model.hf_config):
            return ()
        layer = int(name.split(".")[2])
        if name.startswith("mtp."):
            layer += self.model.config.num_layers
        prefix = f"{family.base_model}.{family.layers}.{layer}"
        if f"{module}.{kind}" in family.layer_parameters:
            return (f"{prefix}.{family.layer_parameters[f'{module}.{kind}']}",)
        hf_names = tuple(f"{prefix}.{hf_module}.{kind}" for hf_module in family.layer_modules[module])
        if module not in _STACKED_EXPERTS:
            return hf_names
        stacked_name = hf_names[0].partition("{}")[0] + _STACKED_EXPERTS[module]
        if stacked_name in stored_names:
            return (stacked_name,)
        num_experts = self.shapes[name][0]
        return tuple(hf_name.format(expert) for expert in range(num_experts) for hf_name in hf_names)

    def _transpose(self, module: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self.model.family.transposed and module in _LINEARS else tensor


def fold_features(name: str, tensor: Tensor, trained: ModelConfig, exported: ModelConfig) -> Tensor:
    """Fold into a parameter the features of `trained` that `exported` lacks, so that both compute the same function."""
    module = _module_of(name)
    if trained.apply_layernorm_1p != exported.apply_layernorm_1p and name.endswith("norm.weight"):
        tensor = tensor.double() + (1 if trained.apply_layernorm_1p else -1)
    routing_scale = (trained.moe_router_topk_scaling_factor or 1) / (exported.moe_router_topk_scaling_factor or 1)
    if module == EXPERTS_DOWN and routing_scale != 1:
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * routing_scale
    if trained.multi_latent_attention:
        return tensor
    channels = torch.arange(trained.head_size)
    if trained.rotary_interleaved:
        # Interleaved pairs become halves. A permutation that q and k share leaves the attention scores alone.
        rotary = channels[: trained.rotary_channels]
        channels = torch.cat([rotary[0::2], rotary[1::2], channels[len(rotary) :]])
    if module.endswith(("q_layernorm", "k_layernorm")):
        return tensor.unflatten(0, (-1, len(channels)))[:, channels].flatten()
    if module == QKV:
        q, k, v = _split_qkv(tensor, trained)
        repeats = exported.kv_heads // trained.kv_heads  # above 1 where the family has no grouped-query attention
        q = q.unflatten(1, (repeats, -1)).flatten(0, 1)
        k = k.repeat_interleave(repeats, dim=0)
        v = v.repeat_interleave(repeats, dim=0)
        return _fuse_qkv([q[:, :, channels], k[:, :, channels], v])
    return tensor


def shape_mismatches(found: Shapes, expected: Shapes, expected_by: str) -> Iterator[str]:
    shared = [name for name in expected if name in found]
    wrong = [f"{name} is {found[name]}, not {expected[name]}" for name in shared if found[name] != expected[name]]
    for problem, names in (
        (f"tensors that {expected_by} does not explain", [name for name in found if name not in expected]),
        ("missing tensors", [name for name in expected if name not in found]),
        (f"shapes that differ from {expected_by}", wrong),
    ):
        if names:
            more = f"; and {len(names) - 4} more" if len(names) > 4 else ""
            yield f"{problem}: {'; '.join(names[:4])}{more}"


def _module_of(name: str) -> str:
    """Return a parameter's module, relative to its layer if it is in one."""
    return re.sub(r"^(decoder|mtp)\.layers\.\d+\.(transformer_layer\.)?", "", name).rpartition(".")[0]


def _interleave_experts(tensor: Tensor, module: str, name: str) -> Tensor:
    if module == EXPERTS_UP:  # [experts, 2, width, ...] -> [experts, width x 2, ...]
        tensor = tensor.transpose(1, 2).flatten(1, 2)
    return tensor.mT if name.endswith(".weight") else tensor


def _split_qkv(qkv: Tensor, config: ModelConfig) -> Sequence[Tensor]:
    """Return queries, keys and values, each [query groups, heads in a group, head size, ...]."""
    queries = config.num_attention_heads // config.kv_heads
    return qkv.unflatten(0, (config.kv_heads, queries + 2, config.head_size)).split([queries, 1, 1], dim=1)


def _fuse_qkv(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, dim=1).flatten(0, 2)
