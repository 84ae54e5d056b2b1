"""The output head and its cross-entropy, over a vocabulary that is cut over the tensor ranks."""

import math
from typing import Any

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels
from megalite.core.kernels.gemm import matmul, operand
from megalite.core.mpu import MPU
from megalite.core.tensor_parallel.embedding import VocabularyTable, check_ids
from megalite.core.units import Context, accumulation_dtype

LOGITS_PER_CHUNK = 2**26


def _unpadded(logits: Tensor, classes: int) -> Tensor:
    """Logits in at least fp32, and minus infinity past this shard's `classes` real columns."""
    logits = logits.to(accumulation_dtype(logits.dtype))
    if classes == logits.shape[-1]:
        return logits
    return torch.where(torch.arange(logits.shape[-1], device=logits.device) < classes, logits, -torch.inf)


def _shard_statistics(logits: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[tokens, 2]: the log-sum-exp of this shard, and the label's logit if it is here. Labels count from the shard."""
    log_sum = _unpadded(logits, classes).logsumexp(-1)
    own_labels = labels.clamp(0, logits.shape[-1] - 1)
    at_label = logits.gather(-1, own_labels.unsqueeze(-1)).squeeze(-1).to(log_sum.dtype)
    return torch.stack([log_sum, torch.where(own_labels == labels, at_label, 0)], dim=-1)


def _overwrite_with_gradient(logits: Tensor, labels: Tensor, classes: int, log_sum: Tensor, weights: Tensor) -> None:
    probabilities = (_unpadded(logits, classes) - log_sum.unsqueeze(-1)).exp()
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels.unsqueeze(-1)
    logits.copy_(torch.where(is_label, probabilities - 1, probabilities) * weights.unsqueeze(-1))


class _KnownGradient(torch.autograd.Function):
    """Attaches a loss to `x`, given the gradient that `x` gets when backward starts from the loss with `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, gradient: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        torch._assert_async(grad == ctx.scale, "the head's loss was rescaled; scale its token weights instead")
        return ctx.saved_tensors[0], None, None, None


class VocabParallelHead(VocabularyTable):
    """Logits exist for one chunk of tokens at a time: its gradients are computed at once, in the forward pass."""

    def __init__(self, vocab_size: int, features: int, mpu: MPU, kernels: Kernels, *, std: float, align: int) -> None:
        super().__init__(vocab_size, features, mpu, std=std, align=align)
        self._matmuls = kernels.gemm
        self._shard_statistics = kernels.region(_shard_statistics)
        self._overwrite_with_gradient = kernels.region(_overwrite_with_gradient)

    def logits(self, x: Tensor) -> Tensor:
        """This rank's columns, for inference."""
        return matmul(self._stream.gather(x), self._cut.gather(self.weight)[: self._own_ids].t())

    def forward(self, x: Tensor, labels: Tensor, weights: Tensor, context: Context) -> Tensor:
        """The weighted sum of the tokens' losses, on every "tp" rank. Backward must start from it as it is."""
        check_ids(labels, self.vocab_size)
        x = self._stream.gather(x)
        # At least two chunks, so that not even a small fp32 job holds the logits of a whole microbatch.
        count = max(2, math.ceil(len(x) * len(self.weight) / LOGITS_PER_CHUNK))
        chunks = zip(x.detach().chunk(count), labels.chunk(count), weights.chunk(count), strict=True)
        table = operand(self._cut.gather(self.weight))
        if context.sink is None:
            return torch.stack([self._run_chunk(table, *chunk)[0] for chunk in chunks]).sum()

        # Every "tp" rank returns this loss, and all of their gradients reach this rank's logits.
        scale = context.loss_gradient * self.mpu.tp.size
        results: list[tuple[Tensor, Tensor]] = []

        def run_chunks(total: Tensor) -> None:
            results.extend(self._run_chunk(table, *chunk, total, scale) for chunk in chunks)

        with torch.no_grad():
            context.sink.accumulate_wgrad(
                self.weight, self._cut.scattering(run_chunks)
            )  # sinks defer only during backward
        losses, gradients = zip(*results, strict=True)
        return _KnownGradient.apply(x, torch.stack(losses).sum(), torch.cat(gradients), context.loss_gradient)

    def _run_chunk(
        self, table: Tensor, x: Tensor, labels: Tensor, weights: Tensor, total: Tensor | None = None, scale: float = 1
    ) -> tuple[Tensor, Any]:
        """Return the loss and, if there is a `total` to add the table's gradient to, the gradient of `x`."""
        logits, labels = operand(x) @ table.t(), labels - self._first_id
        statistics = self._shard_statistics(logits, labels, self._own_ids)
        statistics = self.mpu.tp.all_gather(statistics.unsqueeze(0)).wait()  # [tp, tokens, 2]
        log_sum = statistics[..., 0].logsumexp(0)
        loss = ((log_sum - statistics[..., 1].sum(0)) * weights).sum()
        if total is None:
            return loss, None
        self._overwrite_with_gradient(logits, labels, self._own_ids, log_sum, weights * scale)
        self._matmuls.add_product(total, logits.t(), x)
        return loss, (logits @ table).to(x.dtype)
