"""A checkpoint's model, whole, in one process."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from megalite.checkpoint.compatibility import check_stock_gpt
from megalite.checkpoint.folder import find_checkpoint
from megalite.checkpoint.load import load_checkpoint, open_checkpoint
from megalite.checkpoint.tokenizer import stored_tokenizer_flags
from megalite.cluster.device import choose_device, warn_of_unused_gpus
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.core.kernels.backends import Kernels
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.zero.store import ParameterStore
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError
from megalite.model.builder import Parts
from megalite.model.gpt import GPT, NextTokenLoss
from megalite.model.inference import LanguageModel


def load_for_inference(folder: str, given: Mapping[str, Any]) -> tuple[LanguageModel, Tokenizer]:
    """In fp32, without apex. Tokenizer flags that are `given` override the stored ones, for files that have moved."""
    path = find_checkpoint(Path(folder))
    if path is None:
        raise UserError(f"--load {folder} holds no checkpoint")
    source = open_checkpoint(path)
    allowed = given.get("allow_model_mismatch", False)
    check_stock_gpt(source, partial(print, file=sys.stderr), allow_mismatch=allowed)  # stdout is for the text
    run = source.run
    tokenizer = build_tokenizer(build(TokenizerConfig, {**stored_tokenizer_flags(source, given), **given}))
    if tokenizer.identity != (run.tokenizer or tokenizer.identity) or tokenizer.vocab_size > run.vocab_size:
        raise UserError(f"{path} was trained with another tokenizer")

    mpu = MPU(Layout(), 0, choose_device())
    warn_of_unused_gpus(mpu.device)
    parts = Parts(
        config=build(ModelConfig, run.flags),
        vocab_size=run.vocab_size,
        seq_length=run.flags["seq_length"],
        mpu=mpu,
        kernels=Kernels(ComputeConfig(no_compile=True, no_persist_layer_norm=True, no_fused_adam=True), mpu.device),
    )
    gpt = GPT(parts, seed=0)
    objective = NextTokenLoss(parts, None if parts.config.untie_embeddings_and_output_weights else gpt.embedding)
    store = ParameterStore([[*gpt.units, objective]], mpu, parts.kernels.dtype, ParallelConfig())
    load_checkpoint(source, store, ["weight"], mpu.world)
    return LanguageModel(gpt, objective), tokenizer
