"""CPU offload: pinned host memory, and the H2D and D2H streams. Only this file makes CUDA streams."""

import mmap
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalite.core.mpu import MPU
from megalite.errors import UserError


class CopyHandle:
    """A copy in flight on a side stream. On a CPU the copy is done, or is `checked_work` of the sanitizer."""

    def __init__(self, stream: torch.cuda.Stream | None = None, checked_work: Any = None) -> None:
        self._stream = stream
        self._checked_work = checked_work
        self._event = stream.record_event() if stream else None

    def wait(self) -> None:
        """Order the current stream's later work after the copy."""
        if self._checked_work is not None:
            self._checked_work.wait()
            self._checked_work = None
        if self._event is not None:
            self._event.wait()

    def synchronize(self) -> None:
        """Block the host, which may then read or overwrite its end of the copy."""
        self.wait()
        if self._event is not None:
            self._event.synchronize()

    def ordering_collectives(self) -> AbstractContextManager[object]:
        """Collectives started in this context wait for the copy, so that the compute stream does not have to."""
        if self._stream is None:
            self.wait()
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream())  # whose freed memory the collective may be writing to
        return torch.cuda.stream(self._stream)


class OffloadStreams:
    """Device tensors are allocated on the compute stream, and must not be freed before their copy's `wait`."""

    def __init__(self, mpu: MPU) -> None:
        self._sanitizer = mpu.sanitizer
        self._on_gpu = mpu.device.type == "cuda"
        self._h2d = torch.cuda.Stream(mpu.device) if self._on_gpu else None
        self._d2h = torch.cuda.Stream(mpu.device) if self._on_gpu else None

    def host_zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return pinned_zeros(size, dtype) if self._on_gpu else torch.zeros(size, dtype=dtype, device="cpu")

    def upload(self, source: Tensor, target: Tensor) -> CopyHandle:
        return self._start_copy(source, target, self._h2d)

    def download(self, source: Tensor, target: Tensor) -> CopyHandle:
        return self._start_copy(source, target, self._d2h)

    def _start_copy(self, source: Tensor, target: Tensor, stream: torch.cuda.Stream | None) -> CopyHandle:
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())  # which may still be using the device's end
            with torch.cuda.stream(stream):
                _copy(source, target)
            return CopyHandle(stream)
        if self._sanitizer is not None:
            return CopyHandle(checked_work=self._sanitizer.start("copy", _copy, source, target))
        _copy(source, target)
        return CopyHandle()


def _copy(source: Tensor, target: Tensor) -> None:
    target.copy_(source, non_blocking=True)


def pinned_zeros(size: int, dtype: torch.dtype) -> Tensor:
    """Allocate pinned host memory by registering it, because torch's `pin_memory` rounds up to a power of two.

    No allocator keeps it alive for a copy in flight: the caller waits for its copies before it lets go.
    """
    nbytes = size * dtype.itemsize
    if not nbytes:
        return torch.zeros(0, dtype=dtype)
    # Pages of its own, since no page can be registered twice. A fork must not move them by copy-on-write.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)
    memory = np.frombuffer(pages, np.uint8)
    cudart = torch.cuda.cudart()
    try:
        torch.cuda.check_error(int(cudart.cudaHostRegister(memory.ctypes.data, nbytes, 0)))
    except RuntimeError as error:
        raise UserError(
            f"cannot pin {nbytes / 2**30:.1f} GiB more of host memory: {error}\n"
            "Give the job more memory, offload less, or drop --async-save"
        ) from None
    weakref.finalize(memory, cudart.cudaHostUnregister, memory.ctypes.data).atexit = False
    return torch.from_numpy(memory).view(dtype)
