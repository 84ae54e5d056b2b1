"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from megalite.config.model import ModelConfig
from megalite.core.units import accumulation_dtype


class RotaryTable:
    """Computed in fp64 and rounded once, to no less than fp32: late positions need every digit of the frequency."""

    def __init__(self, config: ModelConfig, length: int, dtype: torch.dtype, device: torch.device) -> None:
        channels = config.rotary_channels
        frequencies = config.rotary_base ** (-torch.arange(0, channels, 2, dtype=torch.float64) / channels)
        if config.use_rope_scaling:
            frequencies = _slow_down_long_waves(frequencies, config.rope_scaling_factor)
        frequencies /= config.rotary_seq_len_interpolation_factor or 1
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * frequencies
        self._cos, self._sin = (table.to(device, accumulation_dtype(dtype)) for table in (angles.cos(), angles.sin()))

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, 1, rotary channels / 2]."""
        return self._cos[positions], self._sin[positions]


def _slow_down_long_waves(frequencies: Tensor, factor: float) -> Tensor:
    """Llama 3's rule, by the turns that a pair makes in 8,192 tokens: from 4 on it is kept, up to 1 slowed."""
    kept = ((frequencies * 8192 / (2 * math.pi) - 1) / (4 - 1)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / factor)
