"""Large buffers of pinned host memory."""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from megalite.errors import UserError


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
