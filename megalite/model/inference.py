"""Text from a GPT that one process holds whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megalite.core.units import Context, Microbatch
from megalite.model.gpt import GPT, NextTokenLoss


@dataclass(frozen=True)
class LanguageModel:
    gpt: GPT
    objective: NextTokenLoss

    @torch.no_grad()
    def logits(self, tokens: Sequence[int], start: int = 0, cache: dict | None = None, *, last: bool = False) -> Tensor:
        """A row for each token, or for the `last`. `cache` has the `start` tokens before these, and gains these."""
        ids = torch.tensor([tokens], device=self.gpt.parts.mpu.device)
        batch = {"tokens": ids, "position_ids": torch.arange(start, start + len(tokens), device=ids.device)[None]}
        inputs = replace(self.gpt.prepare(Microbatch(batch, 0), training=False), cache=cache)
        context, hidden = Context(batch=batch, inputs=inputs, mean_count=ids.new_ones(())), None
        for unit in self.gpt.units:
            hidden, _ = unit(hidden, context)
        assert hidden is not None
        return self.objective.output_layer.logits(hidden[-1:] if last else hidden)


def sample(
    model: LanguageModel, prompt: Sequence[int], vocab_size: int, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """An endless continuation of the prompt, from ids below `vocab_size`."""
    length, generator = model.gpt.parts.seq_length, torch.Generator().manual_seed(seed)
    choices = 1 if temperature == 0 else min(top_k or vocab_size, vocab_size)
    context, cached, cache = list(prompt[-length:]), 0, dict[object, object]()
    while True:
        if len(context) > length:  # positions have run out: drop the first token, which moves all others
            context, cached, cache = context[1:], 0, {}
        logits = model.logits(context[cached:], cached, cache, last=True)[0]
        logits, ids = logits[:vocab_size].cpu().double().topk(choices)
        weights = ((logits - logits[0]) / (temperature or 1)).exp()
        cached = len(context)
        context.append(int(ids[torch.multinomial(weights, 1, generator=generator)]))
        yield context[-1]
