"""Watches code that runs on meta tensors: the bytes that are alive, and the time that a GPU would take."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megalite.planner.cluster import Cluster

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "index_add_"}  # they touch a part of their first argument


@dataclass
class Reading:
    """Of a stretch of code. Bytes are counted from what was alive at its start."""

    seconds: float = 0
    peak: int = 0
    change: int = 0
    traffic: Counter[str] = field(default_factory=Counter)  # bytes sent, by axis


class Meter(TorchDispatchMode):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster, self._reading, self._base = cluster, Reading(), 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._busy_until: dict[object, float] = {}  # each communicator has a stream
        self._results: dict[object, tuple[Any, ...]] = {}
        self._watching = False

    @property
    def live(self) -> int:
        """Summed anew each time, because a storage can be resized with no operator."""
        return sum(storage.nbytes() for storage in self._storages)

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        self._reading, self._base, self._busy_until = Reading(), self.live, {}
        with self.watching():
            yield self._reading
        self._reading.change = self.live - self._base

    @contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        before, self._watching = self._watching, on
        try:
            yield
        finally:
            self._watching = before

    def spend(self, seconds: float) -> None:
        self._reading.seconds += seconds

    def start(self, stream: object, axis: str, seconds: float, sent: float) -> float:
        """Queue a collective beside the kernels, and return when it ends."""
        self._reading.traffic[axis] += int(sent)
        self._busy_until[stream] = max(self._busy_until.get(stream, 0), self._reading.seconds) + seconds
        return self._busy_until[stream]

    def wait_until(self, end: float) -> None:
        self._reading.seconds = max(self._reading.seconds, end)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs or {})
        name = func.overloadpacket.__name__
        if not self._watching or func.is_view or name == "_unsafe_view":
            return result
        inputs, outputs = list(tensors_in(args)), list(tensors_in(result))
        if not func._schema.is_mutable:
            self._storages.update(x.untyped_storage() for x in outputs)
            self._reading.peak = max(self._reading.peak, self.live - self._base)
        if name in _PRODUCTS:
            a, b = inputs[-2:]
            self.spend(self.cluster.kernel(bytes_of(inputs + outputs), 2 * a.numel() * b.shape[-1], a.itemsize))
        elif name in _LOOKUPS:
            self.spend(self.cluster.kernel(2 * bytes_of(inputs[1:] if name.endswith("_") else outputs)))
        elif "empty" not in name:
            self.spend(self.cluster.kernel(bytes_of(outputs if "zeros" in name else inputs + outputs)))
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch works out most meta results in Python, which is slow, so they are remembered."""
        if func is torch.ops.aten.addmm.dtype_out:  # on meta tensors, torch 2.11 takes its dtype for beta
            return kwargs["out"]
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, signature(args), signature(list(kwargs.items()))
        if known := self._results.get(key):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and func is not torch.ops.aten._unsafe_view.default:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta, value.requires_grad
    return tuple(map(signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def bytes_of(tensors: Any) -> int:
    return sum(x.numel() * x.itemsize for x in tensors_in(tensors))
