"""GPT-2 in plain torch, with Hugging Face's module names. It is the peer where transformers is not installed."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Shape


class _Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        width = shape.hidden
        self.heads = shape.heads
        self.drop = nn.Dropout(dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p, is_causal=True)
        x = x + self.drop(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(x))


class _Body(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.wte = nn.Embedding(shape.padded_vocabulary, shape.hidden)
        self.wpe = nn.Embedding(shape.sequence, shape.hidden)
        self.h = nn.Sequential(*(_Block(shape, dropout) for _ in range(shape.layers)))
        self.drop = nn.Dropout(dropout)
        self.ln_f = nn.LayerNorm(shape.hidden)

    def forward(self, input_ids: Tensor) -> SimpleNamespace:
        x = self.wte(input_ids) + self.wpe(torch.arange(input_ids.shape[1], device=input_ids.device))
        return SimpleNamespace(last_hidden_state=self.ln_f(self.h(self.drop(x))))


def plain_gpt2(shape: Shape, dropout: float) -> SimpleNamespace:
    body = _Body(shape, dropout)
    head = nn.Linear(shape.hidden, shape.padded_vocabulary, bias=False)
    head.weight = body.wte.weight
    for weight in body.parameters():
        if weight.dim() == 2:
            nn.init.normal_(weight, std=0.02)
    return SimpleNamespace(base_model=body, lm_head=head)
