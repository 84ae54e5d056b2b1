"""The output head, fused with its vocabulary-parallel cross-entropy and computed in chunks of tokens.

The logits of a whole microbatch never exist: each chunk's dgrad and wgrad are computed at once, in the forward pass.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.gemm import operand
from megalite.core.mpu import MPU
from megalite.core.replay import host_call
from megalite.core.sharding import round_up
from megalite.core.tensor_parallel.embedding import VocabParallelTable, check_ids
from megalite.core.units import Context, GradientSink, LoggedLoss, accumulation_dtype

LOGITS_PER_CHUNK = 2**26
MIN_GPU_CHUNK = 2048  # tokens. Each chunk's wgrad reads and writes the whole fp32 `main_grad`
_GEMM_TILE = 128


class LogitRule(NamedTuple):
    """What follows the head's GEMM."""

    multiplier: float = 1
    soft_cap: float | None = None
    z_loss_weight: float = 0  # of the squared log-sum-exp, as in PaLM (arXiv 2204.02311)


def _final_logits(products: Tensor, rule: LogitRule) -> Tensor:
    """Return them in at least fp32."""
    logits = products.to(accumulation_dtype(products.dtype))
    if rule.multiplier != 1:
        logits = logits * rule.multiplier
    return logits if rule.soft_cap is None else rule.soft_cap * torch.tanh(logits / rule.soft_cap)


def _mask_padding(logits: Tensor, classes: int) -> Tensor:
    """Put minus infinity past this shard's `classes` real columns."""
    if classes == logits.shape[-1]:
        return logits
    return torch.where(torch.arange(logits.shape[-1], device=logits.device) < classes, logits, -torch.inf)


def _lse_and_label_logit(logits: Tensor, labels: Tensor, vocab: range, rule: LogitRule) -> Tensor:
    """Return [1, 2, tokens]: this shard's log-sum-exp, and the label's logit if it is among the shard's ids."""
    lse = _mask_padding(_final_logits(logits, rule), len(vocab)).logsumexp(-1)
    columns = labels - vocab.start
    local_columns = columns.clamp(0, logits.shape[-1] - 1)
    label_logit = _final_logits(logits.gather(-1, local_columns.unsqueeze(-1)).squeeze(-1), rule)
    return torch.stack([lse, torch.where(local_columns == columns, label_logit, 0)]).unsqueeze(0)


def _token_losses(by_rank: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss and log-sum-exp, from all ranks' results of `_lse_and_label_logit`."""
    lse = by_rank[:, 0].logsumexp(0)
    return lse - by_rank[:, 1].sum(0), lse


def _overwrite_with_gradient(
    logits: Tensor, labels: Tensor, vocab: range, by_rank: Tensor, weights: Tensor, rule: LogitRule
) -> tuple[Tensor, ...]:
    """Return each token's loss and any z-loss, and replace the logits by the gradient of their weighted sum."""
    losses, lse = _token_losses(by_rank)
    final = _final_logits(logits, rule)
    probs = (_mask_padding(final, len(vocab)) - lse.unsqueeze(-1)).exp()
    if rule.z_loss_weight:
        probs = probs * (1 + 2 * rule.z_loss_weight * lse.unsqueeze(-1))
    is_label = torch.arange(logits.shape[-1], device=logits.device) == (labels - vocab.start).unsqueeze(-1)
    grad = torch.where(is_label, probs - 1, probs) * weights.unsqueeze(-1)
    if rule.soft_cap is not None:
        grad = grad * (1 - (final / rule.soft_cap).square())
    logits.copy_(grad if rule.multiplier == 1 else grad * rule.multiplier)
    return (losses, lse.square()) if rule.z_loss_weight else (losses,)


@host_call
def _times_loss_gradient(token_weights: Tensor, context: Context, ranks: int) -> Tensor:
    return token_weights * (context.loss_gradient * ranks)


@host_call
def _keep_token_losses(losses: Tensor, weights: Tensor, context: Context, mpu: MPU) -> None:
    if context.measurements is not None and "labels" in context.batch:
        samples = len(context.batch["labels"]) // mpu.row.size
        first = context.first_sample + mpu.row.index * samples
        context.measurements.token_losses.append((range(first, first + samples), losses, weights))


@host_call
def _check_loss_gradient(grad: Tensor, context: Context) -> None:
    torch._assert_async(grad == context.loss_gradient, "the head's loss was rescaled; scale its token weights instead")


class _PrecomputedGradient(torch.autograd.Function):
    """Attaches a loss to `x`, given the gradient that `x` gets when backward starts from `context.loss_gradient`.

    `weight` already has its gradient. It is an input so that the graph shows it as used.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, loss: Tensor, gradient: Tensor, context: Context) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.context = context
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_loss_gradient(grad, ctx.context)
        return ctx.saved_tensors[0], None, None, None, None


class VocabParallelHead(VocabParallelTable):
    def __init__(
        self, vocab_size: int, features: int, mpu: MPU, kernels: Kernels, *, std: float, align: int, rule: LogitRule
    ) -> None:
        super().__init__(vocab_size, features, mpu, std=std, align=align)
        self.gemm = kernels.gemm
        self._rule = rule
        self.z_loss = LoggedLoss("output z-loss") if rule.z_loss_weight else None
        self._lse_and_label_logit = kernels.compile(_lse_and_label_logit)
        self._overwrite_with_gradient = kernels.compile(_overwrite_with_gradient)

    def logits(self, x: Tensor) -> Tensor:
        """Return this rank's columns, for inference."""
        weight = self._weight_sharding.gather(self.weight)[: len(self._vocab)]
        return _final_logits(self.gemm.forward(self._activations.gather(x), weight), self._rule)

    def forward(
        self, x: Tensor, labels: Tensor, token_weights: Tensor, context: Context, *, is_next_token: bool = True
    ) -> Tensor:
        """Return the weighted sum of the tokens' losses, on every TP rank. Backward must start from it, unscaled.

        The z-loss is in its gradient, and not in its value. Multi-token prediction has none.
        """
        check_ids(labels, self.vocab_size)
        x = self._activations.gather(x)
        size = self._chunk_size(x)
        chunks = zip(x.detach().split(size), labels.split(size), strict=True)
        weight = operand(self._weight_sharding.gather(self.weight))
        if context.sink is None:
            losses = [_token_losses(self._forward_chunk(weight, *chunk)[1])[0] for chunk in chunks]
            return (torch.cat(losses) * token_weights).sum()

        # Every TP rank returns this loss, and all of their gradients reach this rank's logits.
        loss_grads = _times_loss_gradient(token_weights, context, self.mpu.tp.size)
        rule = self._rule if is_next_token else self._rule._replace(z_loss_weight=0)
        with torch.no_grad(), self._gathered_grad(context.sink) as main_grad:
            pairs = zip(chunks, loss_grads.split(size), strict=True)
            results = [self._train_chunk(weight, *chunk, chunk_grads, main_grad, rule) for chunk, chunk_grads in pairs]
        by_kind = [torch.cat(losses) for losses in zip(*(losses for losses, _ in results), strict=True)]
        loss, *z_loss = ((losses * token_weights).sum() for losses in by_kind)
        if is_next_token:
            _keep_token_losses(by_kind[0], token_weights, context, self.mpu)
        if z_loss and self.z_loss is not None:
            self.z_loss(*z_loss, context)
        dgrad = torch.cat([dgrad for _, dgrad in results])
        return _PrecomputedGradient.apply(x, self.weight, loss, dgrad, context)

    def _gathered_grad(self, sink: GradientSink) -> AbstractContextManager[Tensor | None]:
        if sink.is_frozen(self.weight):
            return nullcontext()
        return self._weight_sharding.gathered_grad(sink.main_grad(self.weight))

    def _chunk_size(self, x: Tensor) -> int:
        # At least two chunks, so that not even a small fp32 job holds the logits of a whole microbatch.
        count = max(2, math.ceil(len(x) * len(self.weight) / LOGITS_PER_CHUNK))
        if x.is_cpu:
            return math.ceil(len(x) / count)
        count = max(1, min(count, len(x) // MIN_GPU_CHUNK))
        return round_up(math.ceil(len(x) / count), _GEMM_TILE)

    def _forward_chunk(self, weight: Tensor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return this rank's logits, and all ranks' results of `_lse_and_label_logit`."""
        logits = self.gemm.forward(operand(x), weight)
        local = self._lse_and_label_logit(logits, labels, self._vocab, self._rule)
        return logits, self.mpu.tp.all_gather(local).wait()

    def _train_chunk(
        self, weight: Tensor, x: Tensor, labels: Tensor, loss_grads: Tensor, main_grad: Tensor | None, rule: LogitRule
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """Accumulate the wgrad, and return each token's losses and the dgrad."""
        logits, by_rank = self._forward_chunk(weight, x, labels)
        losses = self._overwrite_with_gradient(logits, labels, self._vocab, by_rank, loss_grads, rule)
        if main_grad is not None:
            self.gemm.accumulate_wgrad(main_grad, logits, x)
        return losses, self.gemm.dgrad(logits, weight).to(x.dtype)
