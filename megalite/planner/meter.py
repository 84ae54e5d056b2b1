"""Measures code that runs on meta tensors: the bytes that are alive, and the time that a GPU and its host would take.

`Meter` sees every torch operator. What meta tensors cannot run has a stand-in here that allocates the results and
charges the meter: collectives, fused attention and compiled functions.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from megalite.config.job import Config
from megalite.core.comm import AsyncHandle, Group
from megalite.core.kernels.backends import Function, Kernels, Packages
from megalite.core.kernels.gemm import Gemm
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.planner.hardware import Cluster, CommCost

META = torch.device("meta")
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}  # the factors are the last two tensors
_FACTORS_FIRST_MATMULS = {"_grouped_mm", "_scaled_mm", "_scaled_mm_v2"}  # offsets or scales follow
_LOOKUPS = {"embedding", "index", "index_select", "gather", "index_add_"}  # they touch a part of their first argument


@dataclass
class Usage:
    """What a stretch of code took. Bytes are counted from what was alive at its start."""

    seconds: float = 0  # of the GPU, if the host keeps ahead
    host_seconds: float = 0
    stall_seconds: float = 0  # for which a host sync leaves the GPU idle
    peak_bytes: int = 0
    net_bytes: int = 0
    traffic: Counter[str] = field(default_factory=Counter)  # bytes sent, by axis
    lags: list[float] = field(default_factory=list)  # `host_seconds - seconds` at each call of the host
    dispatch: int | None = None  # the index there of the first all-to-all of tokens


class Meter(TorchDispatchMode):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster
        self.replayed = False  # whether the trainer would replay the code that runs
        self._usage = Usage()
        self._start_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._busy_until: dict[Group, float] = defaultdict(float)  # each communicator has a stream
        self._result_cache: dict[object, tuple[Any, ...]] = {}
        self._recording = False

    @property
    def live_bytes(self) -> int:
        """The sum is taken anew each time, because a storage can be resized with no operator."""
        return sum(storage.nbytes() for storage in self._storages)

    @contextmanager
    def measure(self) -> Iterator[Usage]:
        self._usage = Usage()
        self._start_bytes = self.live_bytes
        self._busy_until.clear()
        with self.recording():
            yield self._usage
        self._usage.net_bytes = self.live_bytes - self._start_bytes

    @contextmanager
    def recording(self, enabled: bool = True) -> Iterator[None]:
        previous = self._recording
        self._recording = enabled
        try:
            yield
        finally:
            self._recording = previous

    def charge(self, seconds: float) -> None:
        self._usage.seconds += seconds

    def charge_host(self, kind: str) -> None:
        usage = self._usage
        usage.host_seconds += self.cluster.host_call(kind, replayed=self.replayed)
        usage.lags.append(usage.host_seconds - usage.seconds)

    def charge_kernel(self, kind: str, moved: float, flops: float = 0, itemsize: int = 2) -> None:
        self.charge_host(kind)
        self.charge(self.cluster.kernel(moved, flops, itemsize))

    def note_dispatch(self) -> None:
        if self._usage.dispatch is None:
            self._usage.dispatch = len(self._usage.lags)

    def start_collective(self, group: Group, axis: str, cost: CommCost) -> Callable[[], None]:
        """Queue a collective on its group's stream, beside the kernels. Return the function that waits for it."""
        self.charge_host("CP collective" if axis == "CP" else "collective")
        self._usage.traffic.update(cost.traffic(axis))
        end = max(self._busy_until[group], self._usage.seconds) + cost.seconds
        self._busy_until[group] = end

        def wait() -> None:
            self._usage.seconds = max(self._usage.seconds, end)

        return wait

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        name = func.overloadpacket.__name__
        if not self._recording or func.is_view or name == "_unsafe_view":
            return result
        inputs = list(_tensors_in(args))
        outputs = list(_tensors_in(result))
        if not func._schema.is_mutable:
            self._storages.update(x.untyped_storage() for x in outputs)
            self._usage.peak_bytes = max(self._usage.peak_bytes, self.live_bytes - self._start_bytes)
        if name in _MATMULS or name in _FACTORS_FIRST_MATMULS:
            a, b = inputs[-2:] if name in _MATMULS else inputs[:2]
            self.charge_kernel("layer kernel", bytes_of(inputs + outputs), 2 * a.numel() * b.shape[-1], a.itemsize)
        elif name in _LOOKUPS:
            self.charge_kernel("operator", 2 * bytes_of(inputs[1:] if name.endswith("_") else outputs))
        elif "empty" not in name:
            self.charge_kernel("operator", bytes_of(outputs if "zeros" in name else inputs + outputs))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator. Torch works out most meta results in Python, which is slow, so they are cached."""
        if func is torch.ops.aten.addmm.dtype_out:  # on meta tensors, torch 2.11 takes its dtype for beta
            return kwargs["out"]
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, _signature(args), _signature(list(kwargs.items()))
        cached = self._result_cache.get(key)
        if cached:
            shape, stride, dtype = cached
            return torch.empty_strided(shape, stride, dtype=dtype, device=META)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and func is not torch.ops.aten._unsafe_view.default:
            self._result_cache[key] = result.shape, result.stride(), result.dtype
        return result


def bytes_of(tensors: Any) -> int:
    return sum(x.numel() * x.itemsize for x in _tensors_in(tensors))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta, value.requires_grad
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class MeteredMPU(MPU):
    """The first rank of a pipeline stage. Its collectives move nothing, and only take time."""

    def __init__(self, layout: Layout, meter: Meter) -> None:
        self.meter = meter
        super().__init__(replace(layout, pp=1), 0, META, detached=True)

    def _shared_group(self, ranks: tuple[int, ...]) -> Group:
        if self._by_ranks.get(ranks) is self.world:  # the one group that `_new_group` did not make
            del self._by_ranks[ranks]
        return super()._shared_group(ranks)

    def _new_group(self, ranks: tuple[int, ...]) -> Group:
        return _MeteredGroup(ranks, 0, META, process_group=self)


class _MeteredGroup(Group):
    def all_to_all(self, rows: Tensor, *args: Any, **kwargs: Any) -> AsyncHandle:
        meter: Meter = self.process_group.meter
        if rows.is_floating_point():  # tokens, and not their counts
            meter.note_dispatch()
        meter.charge_host("token dispatch")
        return super().all_to_all(rows, *args, **kwargs)

    def _start(self, kind: str, launch: Any, source: Tensor, out: Tensor, peer: int | None = None) -> AsyncHandle:
        mpu: MeteredMPU = self.process_group
        axis = "TP" if self in (mpu.tp, mpu.row, mpu.group("row", "tp")) else "CP"
        if kind == "all-to-all":
            axis = "EP"
        cost = mpu.meter.cluster.collective(kind, self.ranks, max(bytes_of(source), bytes_of(out)))
        return AsyncHandle(out, SimpleNamespace(wait=mpu.meter.start_collective(self, axis, cost)), source)


class MeteredKernels(Kernels):
    """The kernels that the flags would choose on a GPU."""

    def __init__(self, config: Config, meter: Meter) -> None:
        compute = config.compute
        self._meter = meter
        self._graphs: dict[object, _CompiledGraph] = {}
        super().__init__(compute, META)
        self.fused_attention = compute.attention_backend not in ("unfused", "local") and not compute.fp64
        self.fused_attention_dropout = self.fused_attention and not compute.deterministic_mode
        # All fused kernels are like flash-attn's, but for the one that takes documents and windows as a mask in fp32.
        has_windows = any(getattr(spec.mixer, "window", None) for spec in config.model.layer_specs)
        if self.dtype.itemsize == 2 or not (has_windows or config.data.masks_documents):
            package = SimpleNamespace(flash_attn_func=self._flash_attn, flash_attn_varlen_func=self._flash_attn_varlen)
            self.flash_attn = cast(Any, package)

    def _compiler_works(self) -> bool:
        return True

    def _choose_gemm(self, packages: Packages) -> Gemm:
        config = self.config
        grouped_mm = self._meter.cluster.grouped_mm and config.bf16 and not config.no_moe_grouped_gemm
        return Gemm(addmm_wgrad=not config.no_gradient_accumulation_fusion, grouped_mm=grouped_mm)

    def _flash_attn(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._causal_attention(q, k, v, q.shape[1], k.shape[1], options, not options.get("dropout_p"))

    def _flash_attn_varlen(self, q: Tensor, k: Tensor, v: Tensor, *lengths: Any, **options: Any) -> Tensor:
        """Attend as if each sample were one document, which is the most work."""
        _, _, max_seqlen_q, _ = lengths
        sequences = len(q) / max_seqlen_q
        return self._causal_attention(q, k, v, max_seqlen_q, len(k) / sequences, options, False)

    def _causal_attention(
        self, q: Tensor, k: Tensor, v: Tensor, queries: int, keys: float, options: dict[str, Any], static: bool
    ) -> Any:
        """A sequence has so many `queries` and, on average, `keys`."""
        keys_per_query = keys - queries / 2
        if "window_size" in options:
            keys_per_query = min(keys_per_query, options["window_size"][0])
        out = _FusedAttention.apply(q, k, v, keys, keys_per_query, static, self._meter)
        if not options.get("return_attn_probs"):
            return out
        with self._meter.recording(False):  # the kernel's own log-sum-exp is counted
            return out, q.new_empty(q.shape[:-1], dtype=torch.float32).mT

    def compile(self, function: Function, **options: Any) -> Function:
        return cast(Function, lambda *args: self._run_compiled(function, args)) if self.compiled else function

    def _run_compiled(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        leaves, structure = tree_flatten(args)
        key = function, torch.is_grad_enabled(), _signature(leaves)
        if key not in self._graphs:
            with self._meter.recording(False):
                self._graphs[key] = _compiled_graph(lambda *flat: function(*tree_unflatten(flat, structure)), leaves)
        graph = self._graphs[key]
        if not graph.outputs:  # it works in place
            self._meter.charge_kernel("layer kernel", 2 * bytes_of(leaves))
            return None
        outputs = _CompiledFunction.apply(graph, self._meter, *leaves)
        return outputs[0] if graph.returns_tensor else outputs


class MeteredSDPA(TorchFunctionMode):
    """On meta tensors SDPA would save its scores. The GPU's kernel for masks does not, but it skips no key."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        q, k, v = (x.transpose(1, 2) for x in args[:3])
        return _FusedAttention.apply(q, k, v, k.shape[1], k.shape[1], False, self._meter).transpose(1, 2)


class _FusedAttention(torch.autograd.Function):
    """q is [..., heads, d]. Like flash-attn, it saves its inputs, its output and a log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, keys: float, keys_per_query: float, static: bool, meter: Meter
    ) -> Tensor:
        cluster = meter.cluster
        out = q.new_empty(q.shape)
        ctx.save_for_backward(q, k, v, out, q.new_empty(q.shape[:-1], dtype=torch.float32))
        if cluster.flash_attention:
            matmul = cluster.kernel(bytes_of([q, k]), 2 * q.numel() * keys_per_query, q.itemsize, attention=True)
            seconds = 2 * matmul
            ctx.backward_seconds = 5 * matmul
        else:  # Megatron's unfused kernels, with selective recomputation
            scores = q.shape[:-1].numel() * keys
            score_bytes = scores * q.itemsize
            matmul = cluster.kernel(score_bytes + bytes_of([q, k]), 2 * q.numel() * keys, q.itemsize)
            dropout = cluster.kernel(2 * score_bytes + scores)  # its mask has a byte for each score
            seconds = 2 * matmul + cluster.kernel(2 * score_bytes) + dropout
            ctx.backward_seconds = seconds + 4 * matmul + cluster.kernel(3 * score_bytes) + dropout
        ctx.host_call = "layer kernel" if static else "dynamic attention"
        meter.charge_host(ctx.host_call)
        meter.charge(seconds)
        ctx.meter = meter
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.meter.charge_host(ctx.host_call)
        ctx.meter.charge(ctx.backward_seconds)
        return *(x.new_empty(x.shape) for x in ctx.saved_tensors[:3]), None, None, None, None


class _CompiledGraph(NamedTuple):
    outputs: list[tuple[torch.Size, torch.dtype, bool]]  # the last says whether it requires a gradient
    returns_tensor: bool  # and not a tuple
    returns_views: bool  # of its inputs, and so moves no bytes
    saved_inputs: list[int]
    saved_intermediate_bytes: int


def _compiled_graph(function: Callable[..., Any], leaves: list[Any]) -> _CompiledGraph:
    """Run a function eagerly, and estimate what torch.compile would save for backward.

    It saves no mask, and in place of wide intermediate values the one tensor that they can be recomputed from.
    """
    saved: list[Tensor] = []
    inputs = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves]
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x)
    with hooks if torch.is_grad_enabled() else nullcontext():  # or it may be a backward, with a graph of its own
        result = function(*inputs)
    saved_storages = {x.untyped_storage() for x in saved if x.is_floating_point()}
    saved.clear()  # the graph holds the hook, which holds this list: a cycle that Python cannot collect
    input_storages = {index: x.untyped_storage() for index, x in enumerate(inputs) if isinstance(x, Tensor)}
    saved_inputs = [index for index, storage in input_storages.items() if storage in saved_storages]
    intermediate_bytes = sum(storage.nbytes() for storage in saved_storages - set(input_storages.values()))
    widest = max(map(bytes_of, inputs))
    if intermediate_bytes >= widest / 2:  # a gate is half as wide as its input
        saved_inputs = [index for index in input_storages if bytes_of(inputs[index]) == widest]
        intermediate_bytes = 0
        if len(saved_inputs) != 1:  # as in a residual add, whose sum is saved
            saved_inputs = []
            intermediate_bytes = widest
    outputs = [(x.shape, x.dtype, x.requires_grad) for x in _tensors_in(result)]
    returns_views = all(x.untyped_storage() in input_storages.values() for x in _tensors_in(result))
    return _CompiledGraph(outputs, isinstance(result, Tensor), returns_views, saved_inputs, intermediate_bytes)


class _CompiledFunction(torch.autograd.Function):
    """One kernel each way, with no temporaries."""

    @staticmethod
    def forward(ctx: Any, graph: _CompiledGraph, meter: Meter, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = tuple(torch.empty(shape, dtype=dtype, device=META) for shape, dtype, _ in graph.outputs)
        ctx.mark_non_differentiable(*(x for x, (*_, grad) in zip(outputs, graph.outputs, strict=True) if not grad))
        intermediates = torch.empty(graph.saved_intermediate_bytes, dtype=torch.uint8, device=META)
        ctx.save_for_backward(intermediates, *(inputs[index] for index in graph.saved_inputs))
        ctx.meter = meter
        ctx.grad_types = [(x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs]
        meter.charge_kernel("layer kernel", 0 if graph.returns_views else bytes_of([inputs, outputs]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        input_grads = [torch.empty(like[0], dtype=like[1], device=META) if like else None for like in ctx.grad_types]
        ctx.meter.charge_kernel("layer kernel", bytes_of([grads, ctx.saved_tensors, input_grads]))
        return None, None, *input_grads
