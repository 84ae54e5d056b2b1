"""What the units of a GPT are built from, and what they are given for each microbatch."""

import math
from dataclasses import dataclass

from torch import Tensor

from megalite.config.model import ModelConfig
from megalite.core.context_parallel import split_sequence
from megalite.core.kernels.attention import DropoutKeys
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.rng import DropoutMasks
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.norm import Norm


@dataclass(frozen=True, kw_only=True)
class Parts:
    config: ModelConfig
    vocab_size: int
    seq_length: int
    mpu: MPU
    kernels: Kernels

    @property
    def output_std(self) -> float:
        """Of the matrices that write to the residual stream, whose sum then does not grow with depth."""
        return self.config.init_method_std / math.sqrt(2 * self.config.num_layers)

    def own(self, x: Tensor) -> Tensor:
        """From a microbatch's [samples, seq], the samples and places that this rank computes on."""
        return split_sequence(self.mpu.row.shard(x), self.mpu)

    def norm(self, *, per_head: bool = False) -> Norm:
        config = self.config
        features, rms = config.head_size if per_head else config.hidden_size, config.normalization == "RMSNorm"
        return Norm(
            features,
            self.mpu,
            rms=rms,
            epsilon=config.norm_epsilon,
            zero_centered=config.apply_layernorm_1p,
            per_head=per_head,
            kernels=self.kernels,
        )

    def hidden_dropout(self, name: str) -> DropoutMasks:
        features = ActivationSharding(self.mpu).local_features(self.config.hidden_size)
        return DropoutMasks(name, self.config.hidden_dropout, features, self.mpu.device)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The samples that this rank computes on, end to end: each tensor has a row for each of its tokens."""

    batch_size: int
    tokens: Tensor
    positions: Tensor
    rotation: tuple[Tensor, Tensor] | None  # cosines and sines
    visibility: AttentionMask
    dropout: DropoutKeys | None  # None in evaluation
    own_token_keys: Tensor | None  # those of `dropout` for the tokens of this rank's residual stream
    cache: dict[object, tuple[Tensor, Tensor]] | None = None  # in sampling: each layer's earlier keys and values
