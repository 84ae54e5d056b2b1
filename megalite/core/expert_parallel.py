"""Expert parallelism (EP) and expert tensor parallelism (ETP): dropless all-to-all token dispatch and grouped GEMMs.

An MLP that is sharded along its width is the sum of its shards. So a token goes to every ETP shard of its experts, and
one all-to-all serves both axes. Every rank makes the same calls, whatever it is sent.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.kernels.gemm import Gemm
from megalite.core.mappings import all_to_all
from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import GradientSink, weight_gradient


class _Permutation(NamedTuple):
    """Repeats each row `copies` times, and sorts the copies."""

    order: Tensor
    inverse: Tensor
    copies: int

    @staticmethod
    def sorting(keys: Tensor) -> "_Permutation":
        """Sort stably by `keys`, which are [rows, copies]."""
        order = keys.flatten().argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return _Permutation(order, inverse, keys.shape[1])


class _Permute(torch.autograd.Function):
    """Permutes, or with `unpermute` undoes that and sums the copies. Both gather, so neither needs atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: _Permutation, unpermute: bool) -> Tensor:
        ctx.permutation = permutation
        ctx.unpermute = unpermute
        if not unpermute:
            return x.index_select(0, permutation.order // permutation.copies)
        x = x.index_select(0, permutation.inverse)
        return x if permutation.copies == 1 else x.unflatten(0, (-1, permutation.copies)).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Permute.apply(grad, ctx.permutation, not ctx.unpermute), None, None


class TokenDispatcher:
    """Moves one microbatch's tokens to their experts and back. `expert_ids` are the router's [tokens, k] choices."""

    def __init__(self, expert_ids: Tensor, num_experts: int, mpu: MPU) -> None:
        self._group = mpu.group("ep", "etp")
        self._etp = mpu.layout.etp
        ranks = self._group.size
        local_experts = num_experts // mpu.layout.ep
        device = expert_ids.device

        # A destination is a rank and one of its experts. Each token has k x ETP of them.
        first_ranks = expert_ids // local_experts * self._etp
        target_ranks = first_ranks.unsqueeze(-1) + torch.arange(self._etp, device=device)
        destinations = (target_ranks * local_experts + (expert_ids % local_experts).unsqueeze(-1)).flatten(1)
        self._send_order = _Permutation.sorting(destinations)

        sent = count_values(destinations, ranks * local_experts).view(ranks, local_experts)
        received = self._group.all_to_all(sent, [1] * ranks, [1] * ranks).wait()
        if expert_ids.is_meta:  # the planner has no values to read, and assumes an even load
            sent_counts = received_counts = _even_counts(destinations.numel(), ranks, local_experts)
        else:
            sent_counts, received_counts = torch.stack([sent, received]).tolist()  # the layer's one host sync
        self._send_splits = [sum(counts) for counts in sent_counts]
        self._receive_splits = [sum(counts) for counts in received_counts]

        self.tokens_per_expert = [sum(counts) for counts in zip(*received_counts, strict=True)]
        self.expert_offsets = received.sum(0).cumsum(0, dtype=torch.int32)
        # Rows arrive by rank, and within a rank by expert. The grouped GEMM needs them by expert.
        experts = torch.arange(local_experts, device=device).repeat(ranks)
        self.expert_of_row = experts.repeat_interleave(received.flatten(), output_size=sum(self.tokens_per_expert))
        self._expert_order = None
        if ranks > 1 and local_experts > 1:
            self._expert_order = _Permutation.sorting(self.expert_of_row[:, None])
            self.expert_of_row = self.expert_of_row[self._expert_order.order]

    def dispatch(self, x: Tensor) -> Tensor:
        """Map this rank's [tokens, hidden] to the rows that its experts get, sorted by expert."""
        return self._send(_Permute.apply(x, self._send_order, False))

    def dispatch_probs(self, probs: Tensor) -> Tensor:
        """Map the [tokens, k] routing weights to one for each dispatched row."""
        per_destination = probs.unsqueeze(-1).expand(-1, -1, self._etp).flatten()
        return self._send(_Permute.apply(per_destination, self._send_order._replace(copies=1), False))

    def combine(self, rows: Tensor) -> Tensor:
        """Send the experts' outputs back, and sum those of each token."""
        if self._expert_order:
            rows = _Permute.apply(rows, self._expert_order, True)
        rows = all_to_all(rows, self._group, self._receive_splits, self._send_splits)
        return _Permute.apply(rows, self._send_order, True)

    def _send(self, rows: Tensor) -> Tensor:
        rows = all_to_all(rows, self._group, self._send_splits, self._receive_splits)
        return _Permute.apply(rows, self._expert_order, False) if self._expert_order else rows


def _even_counts(rows: int, ranks: int, local_experts: int) -> list[list[int]]:
    destinations = ranks * local_experts
    return [[(rows + e * ranks + rank) // destinations for e in range(local_experts)] for rank in range(ranks)]


def count_values(values: Tensor, bins: int) -> Tensor:
    """Do what `bincount` does, without its host sync."""
    values = values.flatten()
    return values.new_zeros(bins).index_add_(0, values, torch.ones_like(values))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, counts: list[int], offsets: Tensor, gemm: Gemm, sink: GradientSink | None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.args = weight, counts, offsets, gemm, sink
        return gemm.grouped_forward(x, weight.flatten(1, -2), counts, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, counts, offsets, gemm, sink = ctx.args

        def wgrad(main_grad: Tensor) -> None:  # expert by expert, because no grouped kernel adds into fp32
            by_expert = zip(main_grad.flatten(1, -2), grad.split(counts), x.split(counts), strict=True)
            for expert_main_grad, expert_grad, expert_x in by_expert:
                if len(expert_x):
                    gemm.accumulate_wgrad(expert_main_grad, expert_grad, expert_x)

        dgrad = gemm.grouped_dgrad(grad.contiguous(), weight.flatten(1, -2), counts, offsets)
        return dgrad, weight_gradient(weight, wgrad, sink), None, None, None, None


class GroupedLinear(ShardedModule):
    """A weight of shape (*outputs, inputs) for each expert. ETP shards its inputs if `row_parallel`, or its outputs."""

    def __init__(
        self, experts: int, shape: tuple[int, ...], mpu: MPU, gemm: Gemm, *, row_parallel: bool, bias: bool, std: float
    ) -> None:
        super().__init__(mpu)
        self.gemm = gemm
        shape = (experts, *shape)
        sharding = {"ep": 0, "etp": len(shape) - (1 if row_parallel else 2)}
        self.weight = self.declare("weight", ParamSpec(shape=shape, kind="matrix", sharding=sharding, std=std))
        bias_spec = ParamSpec(shape=shape[:-1], kind="vector", sharding={"ep": 0} if row_parallel else sharding)
        self.bias = self.declare("bias", bias_spec) if bias else None

    def forward(self, rows: Tensor, dispatcher: TokenDispatcher, sink: GradientSink | None) -> Tensor:
        """The caller adds the bias."""
        counts = dispatcher.tokens_per_expert
        return _GroupedLinear.apply(rows, self.weight, counts, dispatcher.expert_offsets, self.gemm, sink)
