"""Rotary position embeddings (RoPE; Su et al., arXiv 2104.09864), with Llama 3's and YaRN's frequency scaling."""

import math

import torch
from torch import Tensor, nn

from megalite.config.layer_spec import Llama3Scaling, RopeSpec, YarnScaling
from megalite.core.kernels.pointwise import apply_rope
from megalite.core.replay import host_call
from megalite.core.units import Context, accumulation_dtype
from megalite.errors import UserError
from megalite.model.inputs import input_tokens
from megalite.model.setup import ModelSetup


class RotaryEmbedding(nn.Module):
    """Rotates [tokens, heads, d] queries or keys as the flags say. Without rotary positions it changes nothing."""

    def __init__(self, setup: ModelSetup, spec: RopeSpec | None = None) -> None:
        super().__init__()
        self.spec = spec or setup.model_config.rope
        self._setup = setup
        if self.spec and self.spec not in setup.rope_tables:
            setup.rope_tables[self.spec] = _cos_sin_tables(self.spec, setup)

    @host_call
    def cos_sin(self, context: Context) -> tuple[Tensor, Tensor]:
        """Return two [tokens, 1, rotary channels / 2] tensors, which all layers with this spec share."""

        def look_up() -> tuple[Tensor, Tensor]:
            cos, sin = self._setup.rope_tables[self.spec]
            positions = input_tokens(context, "position_ids", self._setup.mpu)
            return cos[positions], sin[positions]

        return context.cached(self.spec, look_up)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.spec is None:
            return x
        if x.shape[-1] < self.spec.channels:
            raise UserError(f"the flags rotate {self.spec.channels} channels, but RotaryEmbedding got {x.shape[-1]}")
        return apply_rope(x, *self.cos_sin(context), self.spec.interleaved)


def _cos_sin_tables(spec: RopeSpec, setup: ModelSetup) -> tuple[Tensor, Tensor]:
    """These are computed in fp64 and rounded once, to no less than fp32: late positions need every digit."""
    inv_freq = spec.base ** (-torch.arange(0, spec.channels, 2, dtype=torch.float64) / spec.channels)
    scaling = spec.scaling
    amplitude = 1.0
    if scaling is not None:
        if isinstance(scaling, YarnScaling):
            unscaled = _yarn_unscaled_share(spec, scaling)
            amplitude = scaling.amplitude
        else:
            unscaled = _llama3_unscaled_share(inv_freq, scaling)
        inv_freq = inv_freq * (unscaled + (1 - unscaled) / scaling.factor)
    inv_freq /= spec.interpolation_factor
    angles = torch.arange(setup.seq_length, dtype=torch.float64)[:, None, None] * inv_freq
    dtype = accumulation_dtype(setup.kernels.dtype)
    cos, sin = ((amplitude * table).to(setup.mpu.device, dtype) for table in (angles.cos(), angles.sin()))
    return cos, sin


def _llama3_unscaled_share(inv_freq: Tensor, scaling: Llama3Scaling) -> Tensor:
    turns = inv_freq * scaling.original_length / (2 * math.pi)
    return ((turns - scaling.slow_turns) / (scaling.fast_turns - scaling.slow_turns)).clamp(0, 1)


def _yarn_unscaled_share(spec: RopeSpec, scaling: YarnScaling) -> Tensor:
    def pair_with(turns: float) -> float:
        return spec.channels * math.log(scaling.original_length / (2 * math.pi * turns)) / (2 * math.log(spec.base))

    first = pair_with(scaling.fast_turns)
    last = pair_with(scaling.slow_turns)
    if scaling.whole_channels:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, spec.channels - 1)  # not the last pair, but so YaRN's own code has it
    pairs = torch.arange(spec.channels // 2, dtype=torch.float64)
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
