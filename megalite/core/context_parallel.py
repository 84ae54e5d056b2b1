"""Context parallelism with zigzag sharding and all-gathered keys and values, as in Llama 3 (arXiv 2407.21783).

A sequence has 2 x CP chunks, and rank i holds chunks i and 2 x CP - 1 - i, so causal attention costs every rank the
same. Queries stay where they are. The gathered keys and values are freed after forward, and gathered again in backward.

The KV heads are taken in groups, whose results are independent. While one group attends, the next one's keys and values
are all-gathered and, in backward, the previous one's gradients are reduce-scattered.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels.attention import CausalAttention, DropoutKeys, kernel_input
from megalite.core.kernels.attention_choice import FLASH_KERNELS
from megalite.core.kernels.attention_mask import AttentionMask, QueryRanges
from megalite.core.mpu import MPU
from megalite.errors import UserError


def split_sequence(x: Tensor, mpu: MPU) -> Tensor:
    """Return this CP rank's tokens of a [samples, seq, ...] tensor."""
    if mpu.cp.size == 1:
        return x
    if x.dim() < 2 or x.shape[1] % (2 * mpu.cp.size):
        raise UserError(
            f"split_sequence: a tensor of shape {tuple(x.shape)} has no sequence to split in {2 * mpu.cp.size}"
        )
    chunks = x.chunk(2 * mpu.cp.size, dim=1)
    return torch.cat([chunks[mpu.cp.index], chunks[-1 - mpu.cp.index]], dim=1)


class AllGatherKVAttention:
    """`CausalAttention` for q, k and v that `split_sequence` has sharded."""

    def __init__(self, attention: CausalAttention, cp_group: Group) -> None:
        self._attention = attention
        self._cp = cp_group
        self._chunk_indices: dict[int, Tensor] = {}  # by batch size

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        dropout_keys: DropoutKeys | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        cp = self._cp
        batch_size = q.shape[0]
        chunk_size = q.shape[1] // 2
        own_chunks = (cp.index, 2 * cp.size - 1 - cp.index)
        ranges = tuple(range(chunk * chunk_size, (chunk + 1) * chunk_size) for chunk in own_chunks)
        if batch_size not in self._chunk_indices:
            self._chunk_indices[batch_size] = _visible_chunk_indices(own_chunks, batch_size, cp)
        kernel = self._attention.kernel_for(q, mask, dropout_keys, ranges, sinks=sinks is not None)
        call = _Call(self._attention, kernel, mask, dropout_keys, ranges, cp, self._chunk_indices[batch_size])
        return _OverlappedAttention.apply(q, k, v, sinks, call)


def _visible_chunk_indices(own_chunks: tuple[int, int], batch_size: int, cp: Group) -> Tensor:
    """For K and V, each sample and each of `own_chunks`, list the gathered chunks up to that one in sequence order."""
    gathered = torch.arange(cp.size * 2 * batch_size * 2, device=cp.device).view(cp.size, 2 * batch_size, 2)
    early, late = gathered.unbind(2)
    in_order = torch.cat([early, late.flip(0)])  # [2 x CP, K or V x batch]
    return torch.cat([in_order[: chunk + 1] for chunk in own_chunks]).t().flatten()


class _Call(NamedTuple):
    attention: CausalAttention
    kernel: str
    mask: AttentionMask
    dropout_keys: DropoutKeys | None
    ranges: QueryRanges  # this rank's two chunks
    cp: Group
    chunk_indices: Tensor

    def all_gather(self, k: Tensor, v: Tensor) -> Iterator[Tensor]:
        """Yield each group's [CP x (K or V) x tokens, kv heads, d], once the next one's all-gather has started."""
        _, _, kv_heads, head_size = k.shape
        groups = _head_groups(kv_heads)
        by_group = [x.reshape(-1, groups, kv_heads // groups, head_size).transpose(0, 1) for x in (k, v)]
        first, *later = torch.cat(by_group, dim=1).unbind()
        handle = self.cp.all_gather(first)
        for shard in later:
            gathered = handle.wait()
            handle = self.cp.all_gather(shard)
            yield gathered
        yield handle.wait()

    def visible_chunks(self, gathered: Tensor, heads: int, out: Tensor | None = None) -> Tensor:
        """Copy out, as [chunks, chunk size, kv heads, d], what this rank's queries can see."""
        chunks = kernel_input(self.kernel, gathered, heads).unflatten(0, (-1, len(self.ranges[0])))
        return torch.index_select(chunks, 0, self.chunk_indices, out=out)

    def attend(self, q: Tensor, chunks: Tensor, sinks: Tensor | None, first_head: int) -> list[Tensor]:
        """Return the kernel's outputs: one for both ranges of queries if it takes `cu_seqlens`, or one for each."""
        k, v = chunks.view(2, q.shape[0], -1, *chunks.shape[2:]).unbind()
        attend = self.attention.attend
        if self.kernel in FLASH_KERNELS:
            return [attend(self.kernel, q, k, v, self.mask, self.dropout_keys, self.ranges, first_head, sinks)]
        key_counts = [queries.stop for queries in self.ranges]
        by_range = zip(q.chunk(2, dim=1), k.split(key_counts, dim=1), v.split(key_counts, dim=1), strict=True)
        outputs = []
        for half, (half_q, half_k, half_v) in enumerate(by_range):
            keys = self.dropout_keys
            half_keys = keys and DropoutKeys(keys.tokens.chunk(2, dim=1)[half], keys.microbatch)
            ranges = (self.ranges[half],)
            outputs.append(attend(self.kernel, half_q, half_k, half_v, self.mask, half_keys, ranges, first_head, sinks))
        return outputs


def _head_groups(kv_heads: int) -> int:
    """Return the fewest equal groups above one. More would hide more traffic, but a kernel would not fill the GPU."""
    return next((groups for groups in range(2, kv_heads) if kv_heads % groups == 0), kv_heads)


class _GroupGraph(NamedTuple):
    """The autograd graph of one group's attention, from the leaves `q`, `gathered` and `sinks` to `outputs`."""

    q: Tensor
    gathered: Tensor
    sinks: Tensor | None
    chunks: Tensor
    outputs: list[Tensor]


class _OverlappedAttention(torch.autograd.Function):
    """Keeps a graph for each group, so that any kernel serves and backward can put collectives between the graphs.

    What a graph has saved is freed by shrinking its storage, which is filled again just before it is needed.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: _Call) -> Tensor:
        graphs = []
        heads = q.shape[2] // _head_groups(k.shape[2])
        for index, gathered in enumerate(call.all_gather(k, v)):
            group_q = q.detach().narrow(2, index * heads, heads).requires_grad_()
            group_sinks = None if sinks is None else sinks.detach().narrow(0, index * heads, heads).requires_grad_()
            gathered = gathered.detach().requires_grad_()
            with torch.enable_grad():
                chunks = call.visible_chunks(gathered, heads)
                _free(gathered)
                outputs = call.attend(group_q, chunks, group_sinks, index * heads)
                _free(chunks)
            graphs.append(_GroupGraph(group_q, gathered, group_sinks, chunks, outputs))

        out = _joined([_joined(graph.outputs, dim=1) for graph in graphs], dim=2).detach()
        # The next layer saves the joined output, so the kernels' own outputs can be made again from that.
        kernel_outputs = [output for graph in graphs for output in graph.outputs]
        if len(kernel_outputs) > 1:
            for output in kernel_outputs:
                _free(output)
        ctx.save_for_backward(k, v, out)
        ctx.call = call
        ctx.graphs = graphs
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        k, v, out = ctx.saved_tensors
        call: _Call = ctx.call
        groups = len(ctx.graphs)
        q_grads = []
        sink_grads: list[Tensor] = []
        reductions = []
        by_group = zip(call.all_gather(k, v), out.chunk(groups, dim=2), grad.chunk(groups, dim=2), strict=True)
        for gathered, group_out, group_grad in by_group:
            graph: _GroupGraph = ctx.graphs.pop(0)
            call.visible_chunks(gathered, graph.q.shape[2], out=_reallocated(graph.chunks))
            _free(gathered)
            for output, values in zip(graph.outputs, group_out.chunk(len(graph.outputs), dim=1), strict=True):
                if not output.untyped_storage().nbytes():
                    _reallocated(output).copy_(values)
            output_grads = group_grad.chunk(len(graph.outputs), dim=1)
            leaves = [x for x in (graph.q, graph.gathered, graph.sinks) if x is not None]
            q_grad, gathered_grad, *sink_grad = torch.autograd.grad(graph.outputs, leaves, output_grads)
            sink_grads += sink_grad
            q_grads.append(q_grad)
            reductions.append(call.cp.reduce_scatter(gathered_grad))
        q_grad = _joined(q_grads, dim=2)
        kv_grad = _joined([reduction.wait() for reduction in reductions], dim=1)
        k_grad, v_grad = kv_grad.view(2, *k.shape).unbind()
        return q_grad, k_grad, v_grad, _joined(sink_grads, dim=0) if sink_grads else None, None


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _free(x: Tensor) -> None:
    if x.untyped_storage().nbytes() == x.nbytes:  # a kernel's padding could not be made again
        x.untyped_storage().resize_(0)


def _reallocated(x: Tensor) -> Tensor:
    """Give a freed tensor storage again. Return an alias, through which a write does not count as a change to `x`."""
    x.untyped_storage().resize_(x.nbytes)
    return x.data
