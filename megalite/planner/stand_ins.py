"""What only a cluster has, for meta tensors: communicators, fused attention and compiled regions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from megalite.config.job import Config
from megalite.core.comm import AsyncHandle, Group
from megalite.core.kernels.backends import Function, Kernels
from megalite.core.kernels.gemm import Gemm
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.planner.meter import Meter, bytes_of, signature, tensors_in

META = torch.device("meta")


@dataclass(frozen=True, eq=False)
class _MeteredGroup(Group):
    def _start(self, kind: str, launch: Any, source: Tensor, out: Tensor, peer: int | None = None) -> AsyncHandle:
        mpu: MeteredMPU = self.process_group
        seconds, sent = mpu.meter.cluster.collective(kind, self.ranks, max(bytes_of(source), bytes_of(out)))
        tensor = self in (mpu.tp, mpu.row, mpu.group("row", "tp"))
        end = mpu.meter.start(self, "EP" if kind == "all-to-all" else "TP" if tensor else "CP", seconds, sent)
        return AsyncHandle(out, SimpleNamespace(wait=lambda: mpu.meter.wait_until(end)), source)


class MeteredMPU(MPU):
    """The first rank of a stage. Its collectives only take time."""

    def __init__(self, layout: Layout, meter: Meter) -> None:
        self.meter = meter
        super().__init__(replace(layout, pp=1), 0, META, detached=True)

    def _shared_group(self, ranks: tuple[int, ...]) -> Group:
        if self._by_ranks.get(ranks) is self.world:
            del self._by_ranks[ranks]
        return super()._shared_group(ranks)

    def _new_group(self, ranks: tuple[int, ...]) -> Group:
        return _MeteredGroup(ranks, 0, META, self)


class MeteredKernels(Kernels):
    """The choices that the flags would lead to on a GPU."""

    def __init__(self, config: Config, meter: Meter) -> None:
        super().__init__(replace(config.compute, no_compile=True), META)
        self._meter, self._fuses = meter, not config.compute.no_compile
        self._traces: dict[object, _Trace] = {}
        self.fused_attention &= not config.compute.fp64
        self.fused_attention_dropout = self.fused_attention and not config.compute.deterministic_mode
        self.gemm = Gemm(addmm_wgrad=not config.compute.no_gradient_accumulation_fusion)
        masks = config.data.reset_attention_mask or config.data.dataloader_inter_document_masking
        asked = config.compute.asks_for_flash_attn
        if asked or not (masks or config.model.window_size):  # with no mask, SDPA's kernel is like flash-attn's
            self.flash_attn = cast(Any, SimpleNamespace(flash_attn_func=self._flash, flash_attn_varlen_func=self._rows))

    def compile(self, function: Function, **options: Any) -> Function:
        return cast(Function, lambda *args: self._fused(function, args)) if self._fuses else function

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, window_size: Any = None, **options: Any) -> Tensor:
        seen = k.shape[1] - q.shape[1] / 2
        return _Attention.apply(q, k, v, min(seen, window_size[0]) if window_size else seen, self._meter)

    def _rows(self, q: Tensor, k: Tensor, v: Tensor, *places: Any, **options: Any) -> Tensor:
        """As if each sample were one document, which is the most work."""
        queries, keys = places[2:]
        return self._flash(q.unflatten(0, (-1, queries)), *(x.unflatten(0, (-1, keys)) for x in (k, v)), **options)

    def _fused(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        leaves, structure = tree_flatten(args)
        if (key := (function, torch.is_grad_enabled(), signature(leaves))) not in self._traces:
            with self._meter.watching(False):
                self._traces[key] = _trace(lambda *flat: function(*tree_unflatten(flat, structure)), leaves)
        trace = self._traces[key]
        if not trace.outputs:  # it works in place
            return self._meter.spend(self._meter.cluster.kernel(2 * bytes_of(leaves)))
        outputs = _Region.apply(trace, self._meter, *leaves)
        return outputs[0] if trace.single else outputs


class MaskedAttention(TorchFunctionMode):
    """On meta tensors SDPA would keep its scores. The GPU's kernel for masks does not, but it skips no key."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        q, k, v = (x.transpose(1, 2) for x in args[:3])
        return _Attention.apply(q, k, v, k.shape[1], self._meter).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """q is [batch, queries, heads, d], and a query meets `seen` keys on average."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, seen: float, meter: Meter) -> Tensor:
        out, cluster = q.new_empty(q.shape), meter.cluster
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32))
        if cluster.flash_attention:  # two products forward, and five backward
            product = cluster.kernel(bytes_of([q, k]), 2 * q.numel() * seen, q.itemsize, attention=True)
            forward, backward = 2 * product, 5 * product
        else:  # Megatron's kernels, with selective recomputation. A dropout mask has a byte for each score.
            count = q.shape[:-1].numel() * k.shape[1]
            scores = count * q.itemsize
            product = cluster.kernel(scores + bytes_of([q, k]), 2 * q.numel() * k.shape[1], q.itemsize)
            dropout = cluster.kernel(2 * scores + count)
            forward = 2 * product + cluster.kernel(2 * scores) + dropout
            backward = forward + 4 * product + cluster.kernel(3 * scores) + dropout
        meter.spend(forward)
        ctx.rest = meter, backward
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        meter, seconds = ctx.rest
        meter.spend(seconds)
        return *(x.new_empty(x.shape) for x in ctx.saved_tensors[:3]), None, None


@dataclass(frozen=True)
class _Trace:
    outputs: list[tuple[torch.Size, torch.dtype, bool]]  # and whether each has a gradient
    single: bool
    kept_inputs: list[int]
    kept_bytes: int  # of values that the region works out


def _trace(function: Callable[..., Any], leaves: list[Any]) -> _Trace:
    """The compiler saves no mask, and in place of wide intermediate values the one tensor that they follow from."""
    saved: list[Tensor] = []
    inputs = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        result = function(*inputs)
    storages = {x.untyped_storage() for x in saved if x.is_floating_point()}
    saved.clear()  # the graph holds the hook, which holds this list: a cycle that Python cannot collect
    places = {index: x.untyped_storage() for index, x in enumerate(inputs) if isinstance(x, Tensor)}
    kept = [index for index, storage in places.items() if storage in storages]
    derived = sum(storage.nbytes() for storage in storages - set(places.values()))
    widest = max(map(bytes_of, inputs))
    if derived >= widest / 2:  # a gate is half as wide as its input
        wide = [index for index in places if bytes_of(inputs[index]) == widest]
        kept, derived = (wide, 0) if len(wide) == 1 else ([], widest)
    outputs = [(x.shape, x.dtype, x.requires_grad) for x in tensors_in(result)]
    return _Trace(outputs, isinstance(result, Tensor), kept, derived)


class _Region(torch.autograd.Function):
    """One pass over memory each way, with no temporaries."""

    @staticmethod
    def forward(ctx: Any, trace: _Trace, meter: Meter, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = tuple(torch.empty(shape, dtype=dtype, device=META) for shape, dtype, _ in trace.outputs)
        ctx.mark_non_differentiable(*(x for x, (*_, flows) in zip(outputs, trace.outputs, strict=True) if not flows))
        derived = torch.empty(trace.kept_bytes, dtype=torch.uint8, device=META)
        ctx.save_for_backward(derived, *(inputs[index] for index in trace.kept_inputs))
        ctx.rest = meter, [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]
        meter.spend(meter.cluster.kernel(bytes_of([inputs, outputs])))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        meter, wanted = ctx.rest
        results = [like and torch.empty(like[0], dtype=like[1], device=META) for like in wanted]
        meter.spend(meter.cluster.kernel(bytes_of([grads, ctx.saved_tensors, results])))
        return None, None, *results
