"""Sequences that are cut over the context ranks.

A sequence is cut in twice as many chunks as there are ranks, and rank i has the ith from each end, so that causal
attention costs every rank the same. Queries stay where they are; keys and values are gathered, and not kept.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels.attention import CausalAttention, DropoutKeys
from megalite.core.kernels.attention_mask import Visibility
from megalite.core.mappings import all_gather
from megalite.core.mpu import MPU
from megalite.errors import UserError


def split_sequence(x: Tensor, mpu: MPU) -> Tensor:
    """From [samples, seq, ...], the tokens that this context rank computes on."""
    if mpu.cp.size == 1:
        return x
    if x.dim() < 2 or x.shape[1] % (2 * mpu.cp.size):
        raise UserError(
            f"split_sequence: a tensor of shape {tuple(x.shape)} has no sequence to cut in {2 * mpu.cp.size}"
        )
    chunks = x.chunk(2 * mpu.cp.size, dim=1)
    return torch.cat([chunks[mpu.cp.index], chunks[-1 - mpu.cp.index]], dim=1)


class SharedAttention:
    """`CausalAttention` of q, k and v that `split_sequence` has cut."""

    def __init__(self, attend: CausalAttention, group: Group) -> None:
        self._attend, self._group = attend, group

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility, keys: DropoutKeys | None) -> Tensor:
        heads = q.shape[2]

        def prefixes(own: Tensor) -> list[Tensor]:
            """For each of the two chunks, the keys and values up to its end, as the kernel will save them."""
            early, late = zip(*(x.chunk(2, dim=2) for x in all_gather(own[None], self._group).unbind()), strict=True)
            in_order, index = [*early, *reversed(late)], self._group.index
            joined = (torch.cat(in_order[:count], dim=2) for count in (index + 1, len(in_order) - index))
            return [self._attend.prepared(x, heads, visibility) for x in joined]

        own = torch.stack([k, v])  # [2, batch, tokens, groups, d]
        gathered = prefixes(own)
        halves = [keys and DropoutKeys(keys.tokens.chunk(2, dim=1)[half], keys.microbatch) for half in (0, 1)]
        chunks = zip(q.chunk(2, dim=1), gathered, halves, strict=True)
        outs = [self._attend(x, k, v, visibility, half) for x, (k, v), half in chunks]
        # The next layer saves the joined output, so the kernel's own can be made again from that.
        derived = [x.data for x in (*gathered, *outs)]
        return _FreeUntilBackward.apply(torch.cat(outs, dim=1), own.detach(), derived, prefixes)


class _FreeUntilBackward(torch.autograd.Function):
    """Empties the storage of tensors that autograd has saved, and fills it again just before they are needed."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, own: Tensor, derived: list[Tensor], prefixes: Callable[[Tensor], list[Tensor]]
    ) -> Tensor:
        ctx.save_for_backward(out, own)
        ctx.rest = derived, prefixes
        for x in derived:
            if x.untyped_storage().nbytes() == x.nbytes:  # a kernel's padding could not be made again
                x.untyped_storage().resize_(0)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (out, own), (derived, prefixes), ctx.rest = ctx.saved_tensors, ctx.rest, None
        for x, values in zip(derived, [*prefixes(own), *out.chunk(2, dim=1)], strict=True):
            if not x.untyped_storage().nbytes():
                x.untyped_storage().resize_(x.nbytes)
                x.copy_(values)
        return grad, None, None, None
