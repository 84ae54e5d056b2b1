"""What a model is built from: its flags, its ranks and its kernels."""

import argparse
import functools
import math
from typing import TYPE_CHECKING, Any

import torch

from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import accumulation_dtype
from megalite.errors import UserError

if TYPE_CHECKING:
    from megalite.data.tokenizer.base import Tokenizer


def residual_dtype(model: ModelConfig, param_dtype: torch.dtype) -> torch.dtype:
    return accumulation_dtype(param_dtype) if model.fp32_residual_connection else param_dtype


class ModelSetup:
    """This is enough for GPT's modules, so that conversion and generation need no training job."""

    def __init__(
        self, model: ModelConfig, compute: ComputeConfig, mpu: MPU, *, vocab_size: int, seq_length: int, seed: int = 0
    ) -> None:
        self.model_config = model
        self.mpu = mpu
        self.seq_length = seq_length
        self.seed = seed
        self.packs_documents = False  # whether a sample is several sequences, as Megatron's `cu_seqlens` make it
        self.rope_tables: dict[object, Any] = {}  # shared by the layers
        self._compute = compute
        self._vocab_size = vocab_size

    @property
    def vocab_size(self) -> int:
        if not self._vocab_size:
            raise UserError("the model needs a vocabulary: give --vocab-size, or the tokenizer's flags")
        return self._vocab_size

    @functools.cached_property
    def kernels(self) -> Kernels:
        return Kernels(self._compute, self.mpu.device)

    @property
    def has_fp32_residual(self) -> bool:
        """Whether the residual stream is wider than the weights."""
        return residual_dtype(self.model_config, self.kernels.dtype) != self.kernels.dtype

    @property
    def embedding_std(self) -> float:
        config = self.model_config
        return config.init_method_std if config.embedding_init_method_std is None else config.embedding_init_method_std

    @property
    def hidden_std(self) -> float:
        return self.model_config.init_method_std / math.sqrt(self.model_config.mup_width_multiplier)

    @property
    def output_std(self) -> float:
        """GPT-2's scaled initialization of the matrices that write to the residual stream."""
        return self.hidden_std / math.sqrt(2 * self.model_config.num_layers)

    def norm(self, *, head_size: int | None = None, epsilon: float | None = None) -> Norm:
        """Build the norm that the flags describe, for the residual stream or for heads or latents of that size."""
        config = self.model_config
        return Norm(
            head_size or config.hidden_size,
            self.mpu,
            rms=config.normalization == "RMSNorm",
            epsilon=epsilon or config.norm_epsilon,
            zero_centered=config.apply_layernorm_1p,
            per_head=head_size is not None,
            narrows=self.has_fp32_residual and head_size is None,
            kernels=self.kernels,
        )


class Setup(ModelSetup):
    """What the functions given to `megalite.pretrain` get. docs/api.md says which members are public."""

    def __init__(self, config: Config, mpu: MPU, tokenizer: "Tokenizer | None", vocab_size: int) -> None:
        seq_length = config.data.seq_length
        super().__init__(
            config.model, config.compute, mpu, vocab_size=vocab_size, seq_length=seq_length, seed=config.run.seed
        )
        self.tokenizer = tokenizer
        self.packs_documents = config.data.dataloader_inter_document_masking
        derived = {"global_batch_size": config.global_batch_size, "ffn_hidden_size": config.model.ffn_size}
        self.flags = argparse.Namespace(**config.builtin_flags() | derived | dict(config.script_flags))
        self._given_flags = {name: getattr(self.flags, name) for name in config.builtin_flags()}

    def assigned_flags(self) -> dict[str, Any]:
        """Return those of megalite's flags to which the script has assigned another value, with that value."""
        given = self._given_flags
        return {name: value for name, value in vars(self.flags).items() if name in given and value != given[name]}
