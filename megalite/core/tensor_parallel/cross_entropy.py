"""The output head, fused with its vocabulary-parallel cross-entropy and computed in chunks of tokens.

The logits of a whole microbatch never exist: each chunk's dgrad and wgrad are computed at once, in the forward pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.gemm import operand
from megalite.core.mpu import MPU
from megalite.core.tensor_parallel.embedding import VocabParallelTable, check_ids
from megalite.core.units import Context, accumulation_dtype

LOGITS_PER_CHUNK = 2**26


def _mask_padding(logits: Tensor, classes: int) -> Tensor:
    """Return the logits in at least fp32, with minus infinity past this shard's `classes` real columns."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    if classes == logits.shape[-1]:
        return logits
    return torch.where(torch.arange(logits.shape[-1], device=logits.device) < classes, logits, -torch.inf)


def _lse_and_label_logit(logits: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return [tokens, 2]: this shard's log-sum-exp, and the label's logit if it is in this shard."""
    lse = _mask_padding(logits, classes).logsumexp(-1)
    local_labels = labels.clamp(0, logits.shape[-1] - 1)
    label_logit = logits.gather(-1, local_labels.unsqueeze(-1)).squeeze(-1).to(lse.dtype)
    return torch.stack([lse, torch.where(local_labels == labels, label_logit, 0)], dim=-1)


def _overwrite_with_gradient(logits: Tensor, labels: Tensor, classes: int, lse: Tensor, weights: Tensor) -> None:
    probs = (_mask_padding(logits, classes) - lse.unsqueeze(-1)).exp()
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels.unsqueeze(-1)
    logits.copy_(torch.where(is_label, probs - 1, probs) * weights.unsqueeze(-1))


class _PrecomputedGradient(torch.autograd.Function):
    """Attaches a loss to `x`, given the gradient that `x` gets when backward starts from the loss with `scale`.

    `weight` already has its gradient. It is an input so that the graph shows it as used.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, loss: Tensor, gradient: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(grad == ctx.scale, "the head's loss was rescaled; scale its token weights instead")
        return ctx.saved_tensors[0], None, None, None, None


class VocabParallelHead(VocabParallelTable):
    def __init__(self, vocab_size: int, features: int, mpu: MPU, kernels: Kernels, *, std: float, align: int) -> None:
        super().__init__(vocab_size, features, mpu, std=std, align=align)
        self.gemm = kernels.gemm
        self._lse_and_label_logit = kernels.compile(_lse_and_label_logit)
        self._overwrite_with_gradient = kernels.compile(_overwrite_with_gradient)

    def logits(self, x: Tensor) -> Tensor:
        """Return this rank's columns, for inference."""
        weight = self._weight_sharding.gather(self.weight)[: self._local_vocab_size]
        return self.gemm.forward(self._activations.gather(x), weight)

    def forward(self, x: Tensor, labels: Tensor, token_weights: Tensor, context: Context) -> Tensor:
        """Return the weighted sum of the tokens' losses, on every TP rank. Backward must start from it, unscaled."""
        check_ids(labels, self.vocab_size)
        x = self._activations.gather(x)
        # At least two chunks, so that not even a small fp32 job holds the logits of a whole microbatch.
        count = max(2, math.ceil(len(x) * len(self.weight) / LOGITS_PER_CHUNK))
        chunks = zip(x.detach().chunk(count), labels.chunk(count), token_weights.chunk(count), strict=True)
        weight = operand(self._weight_sharding.gather(self.weight))
        if context.sink is None:
            return torch.stack([self._run_chunk(weight, *chunk)[0] for chunk in chunks]).sum()

        # Every TP rank returns this loss, and all of their gradients reach this rank's logits.
        scale = context.loss_gradient * self.mpu.tp.size
        with torch.no_grad(), self._weight_sharding.gathered_grad(context.sink.main_grad(self.weight)) as main_grad:
            results = [self._run_chunk(weight, *chunk, main_grad, scale) for chunk in chunks]
        losses, dgrads = zip(*results, strict=True)
        loss = torch.stack(losses).sum()
        return _PrecomputedGradient.apply(x, self.weight, loss, torch.cat(dgrads), context.loss_gradient)

    def _run_chunk(
        self,
        weight: Tensor,
        x: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        main_grad: Tensor | None = None,
        scale: float = 1,
    ) -> tuple[Tensor, Any]:
        """Return the loss. Given a `main_grad`, accumulate the wgrad into it, and return the dgrad too."""
        logits = self.gemm.forward(operand(x), weight)
        labels = labels - self._vocab_start
        local = self._lse_and_label_logit(logits, labels, self._local_vocab_size)
        by_rank = self.mpu.tp.all_gather(local.unsqueeze(0)).wait()  # [tp, tokens, 2]
        lse = by_rank[..., 0].logsumexp(0)
        label_logit = by_rank[..., 1].sum(0)
        loss = ((lse - label_logit) * token_weights).sum()
        if main_grad is None:
            return loss, None
        self._overwrite_with_gradient(logits, labels, self._local_vocab_size, lse, token_weights * scale)
        self.gemm.accumulate_wgrad(main_grad, logits, x)
        return loss, self.gemm.dgrad(logits, weight).to(x.dtype)
