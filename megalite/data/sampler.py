"""Which sample a split gives after so many consumed samples."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

from megalite.data.plan import BlendPhase, CyclicLayout


class Dataset(Protocol):
    """An item is a mapping of tensors or arrays, or an array of seq + 1 token ids."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Sampler:
    """Item i is the sample that is read after i consumed samples, in any parallel layout.

    It gives the orders of Megatron's `MegatronPretrainingSampler` (--dataloader-type single) and
    `MegatronPretrainingRandomSampler` (cyclic). It takes the phases that are still to be read, with their datasets.
    """

    def __init__(self, phases: Sequence[BlendPhase], datasets: Sequence[Dataset], length: int) -> None:
        self._phases = phases
        self._datasets = datasets
        self._length = max(length, phases[-1].start + phases[-1].size)
        self._permutation = lru_cache(maxsize=2)(_permutation)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, consumed: int) -> Any:
        dataset, index = self.find(consumed)
        return dataset[index]

    def find(self, consumed: int) -> tuple[Any, int]:
        """Return the dataset that holds a sample, and its index there."""
        number = max(bisect.bisect_right(self._phases, consumed, key=lambda phase: phase.start) - 1, 0)
        phase = self._phases[number]
        position = consumed - phase.start
        index = self._cyclic_index(position, phase.size, phase.cycle) if phase.cycle else position % phase.size
        return self._datasets[number], index

    def _cyclic_index(self, position: int, size: int, cycle: CyclicLayout) -> int:
        cycle_size = cycle.cycle_size(size)
        per_rank = cycle_size // cycle.dp_size
        epoch, position = divmod(position, cycle_size)
        round_index, position = divmod(position, cycle.round_size)
        rank, row = divmod(position, cycle.micro_batch_size)
        local_index = round_index * cycle.micro_batch_size + row  # among this DP rank's samples of the epoch
        if cycle.data_sharding:
            return rank * per_rank + int(self._permutation(per_rank, epoch)[local_index])
        shuffled = size - size % cycle.micro_batch_size
        # A rank that is dealt a whole microbatch more than the others reads it in place of the next epoch's first.
        has_spare = cycle_size + cycle.round_size - cycle.dp_size + rank < shuffled
        if has_spare and round_index == 0 and epoch > 0 and (cycle_size > cycle.round_size or epoch % 2 == 1):
            epoch -= 1
            local_index += per_rank
        return int(self._permutation(shuffled, epoch)[local_index * cycle.dp_size + rank])


def _permutation(size: int, epoch: int) -> Tensor:
    """As in Megatron, --seed does not enter."""
    dtype = torch.int32 if size < 2**31 else torch.int64
    return torch.randperm(size, generator=torch.Generator().manual_seed(epoch), dtype=dtype, device="cpu")
