"""Copies between the device and pinned host memory. Only this file makes CUDA streams."""

import mmap
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalite.core.mpu import MPU
from megalite.errors import UserError


class Transfer:
    """A copy in flight on a stream of its own; or, on a CPU, one that is done or that the strict mode holds back."""

    def __init__(self, stream: torch.cuda.Stream | None = None, held_back: Any = None) -> None:
        self._stream, self._held_back = stream, held_back
        self._event = stream.record_event() if stream else None

    def wait(self) -> None:
        """Order the device's later work after the copy."""
        if self._held_back is not None:
            self._held_back.wait()
            self._held_back = None
        if self._event is not None:
            self._event.wait()

    def finish(self) -> None:
        """Block the host, which may then read or overwrite its end."""
        self.wait()
        if self._event is not None:
            self._event.synchronize()

    def following(self) -> AbstractContextManager[object]:
        """Collectives started inside wait for the copy, which the compute stream does not have to."""
        if self._stream is None:
            self.wait()
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream())  # whose freed memory the collective may be writing to
        return torch.cuda.stream(self._stream)


class HostLink:
    """Device tensors are allocated on the compute stream, and must not be freed before their transfer's `wait`."""

    def __init__(self, mpu: MPU) -> None:
        self._monitor, self._on_gpu = mpu.sanitizer, mpu.device.type == "cuda"
        self._up, self._down = (torch.cuda.Stream(mpu.device) if self._on_gpu else None for _ in range(2))

    def host_zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return pinned_zeros(size, dtype) if self._on_gpu else torch.zeros(size, dtype=dtype, device="cpu")

    def upload(self, source: Tensor, target: Tensor) -> Transfer:
        return self._copy(source, target, self._up)

    def download(self, source: Tensor, target: Tensor) -> Transfer:
        return self._copy(source, target, self._down)

    def _copy(self, source: Tensor, target: Tensor, stream: torch.cuda.Stream | None) -> Transfer:
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())  # which may still be using the device's end
            with torch.cuda.stream(stream):
                _copy(source, target)
            return Transfer(stream)
        if self._monitor is not None:
            return Transfer(held_back=self._monitor.start("copy", _copy, source, target))
        _copy(source, target)
        return Transfer()


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source, non_blocking=True)


# Large buffers of pinned host memory.


def pinned_zeros(size: int, dtype: torch.dtype) -> Tensor:
    """Registered in place, because torch's `pin_memory` rounds each tensor up to a power of two.

    No allocator keeps it alive for a copy in flight: the caller waits for its copies before it lets go.
    """
    nbytes = size * dtype.itemsize
    if not nbytes:
        return torch.zeros(0, dtype=dtype)
    # Pages of its own, since no page can be registered twice. A fork must not move them by copy-on-write.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)
    memory = np.frombuffer(pages, np.uint8)
    address, cudart = memory.ctypes.data, torch.cuda.cudart()
    try:
        torch.cuda.check_error(int(cudart.cudaHostRegister(address, nbytes, 0)))
    except RuntimeError as error:
        raise UserError(
            f"cannot pin {nbytes / 2**30:.1f} GiB more of host memory: {error}\n"
            "Give the job more memory, offload less, or drop --async-save"
        ) from None
    weakref.finalize(memory, cudart.cudaHostUnregister, address).atexit = False
    return torch.from_numpy(memory).view(dtype)
