"""Generation with a KV cache, from a checkpoint's GPT that one process holds whole."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.compatibility import check_stock_gpt
from megalite.checkpoint.load import load_checkpoint, open_latest
from megalite.checkpoint.tokenizer import stored_tokenizer_flags
from megalite.cluster.device import choose_device, warn_of_unused_gpus
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.optimizer.update_rules import FROZEN
from megalite.core.units import Context
from megalite.core.zero.store import ParameterStore
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError
from megalite.model.gpt import NextTokenLoss, build_gpt
from megalite.model.setup import ModelSetup


class LanguageModel:
    def __init__(self, setup: ModelSetup) -> None:
        self.seq_length = setup.seq_length
        self._device = setup.mpu.device
        self._gpt = build_gpt(setup)
        self._objective = NextTokenLoss(setup, self._gpt)
        units = [*self._gpt.units, self._objective]
        self.store = ParameterStore(
            [units], setup.mpu, setup.kernels.dtype, ParallelConfig(), param_group_of=lambda spec: FROZEN
        )

    @torch.no_grad()
    def logits(
        self, tokens: Sequence[int], start: int = 0, kv_cache: dict | None = None, *, last: bool = False
    ) -> Tensor:
        """Return a row for each token, or for the `last`. `kv_cache` has `start` earlier tokens, and gains these."""
        batch = {
            "tokens": torch.tensor([tokens], device=self._device),
            "position_ids": torch.arange(start, start + len(tokens), device=self._device)[None],
        }
        context = Context(batch=batch, kv_cache=kv_cache)
        hidden: Any = None
        for unit in self._gpt.units:
            if not unit.is_mtp_layer:
                hidden, _ = unit(hidden, context)
        return self._objective.output_layer.logits(hidden[-1:] if last else hidden)


def load_for_inference(folder: str, given: Mapping[str, Any]) -> tuple[LanguageModel, Tokenizer]:
    """Load in fp32, without apex. Tokenizer flags that are `given` override the stored ones, for moved files."""
    checkpoint = open_latest("--load", folder)
    run = checkpoint.run
    allow_mismatch = given.get("allow_model_mismatch", False)
    check_stock_gpt(checkpoint, partial(print, file=sys.stderr), allow_mismatch=allow_mismatch)  # stdout has the text
    tokenizer = build_tokenizer(build(TokenizerConfig, {**stored_tokenizer_flags(checkpoint, given), **given}))
    if (run.tokenizer and run.tokenizer != tokenizer.identity) or tokenizer.vocab_size > run.vocab_size:
        raise UserError(f"{checkpoint.path} was trained with another tokenizer")

    mpu = MPU(Layout(), 0, choose_device())
    warn_of_unused_gpus(mpu.device)
    compute = ComputeConfig(no_compile=True, no_persist_layer_norm=True, no_fused_adam=True)
    config = build(ModelConfig, run.flags)
    model = LanguageModel(
        ModelSetup(config, compute, mpu, vocab_size=run.vocab_size, seq_length=run.flags["seq_length"])
    )
    load_checkpoint(checkpoint, model.store, ["weight"], mpu.world)
    return model, tokenizer


def sample(
    model: LanguageModel, prompt: Sequence[int], vocab_size: int, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """Yield an endless continuation of the prompt, from ids below `vocab_size`."""
    generator = torch.Generator().manual_seed(seed)
    choices = 1 if temperature == 0 else min(top_k or vocab_size, vocab_size)
    tokens = list(prompt[-model.seq_length :])
    kv_cache: dict = {}
    cached = 0
    while True:
        if len(tokens) > model.seq_length:  # positions have run out: drop the first token, which moves all others
            tokens = tokens[1:]
            kv_cache = {}
            cached = 0
        logits = model.logits(tokens[cached:], cached, kv_cache, last=True)[0]
        cached = len(tokens)
        logits, ids = logits[:vocab_size].cpu().double().topk(choices)
        weights = ((logits - logits[0]) / (temperature or 1)).exp()
        tokens.append(int(ids[torch.multinomial(weights, 1, generator=generator)]))
        yield tokens[-1]
