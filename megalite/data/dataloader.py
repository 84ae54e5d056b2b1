"""The sampler, the collator and the prefetching loader that turn a split's samples into one rank's microbatches."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from megalite.config.batch_sizes import BatchSizes
from megalite.config.job import Config
from megalite.core.mpu import MPU
from megalite.core.units import Microbatch
from megalite.data.gpt_dataset import PackedSample, first_invalid_token
from megalite.data.plan import BlendPhase, CyclicLayout
from megalite.data.tokenizer import Tokenizer
from megalite.errors import UserError

PREFETCH_STEPS = 2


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
        self._permutation = functools.lru_cache(maxsize=2)(_permutation)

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


class Collator:
    """Stacks items into a microbatch. For token ids it adds labels, the loss mask, positions and document bounds."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, vocab_size: int = 0, row: int = 0) -> None:
        """`row` is this rank's index on the second axis of 2D TP, which shards the microbatch."""
        if config.data.needs_eod and tokenizer is None:
            raise UserError("--eod-mask-loss and the --reset flags need a tokenizer, for its end-of-document id")
        self._config = config.data
        self._dtype = getattr(torch, config.compute.precision)
        self._eod = tokenizer.eod if tokenizer and config.data.needs_eod else -1
        self._pad = tokenizer.pad if tokenizer else None
        self._vocab_size = vocab_size
        self._row = row
        self._rows = config.parallel.grid[0]

    def __call__(self, items: list[Any]) -> dict[str, Tensor]:
        if isinstance(items[0], PackedSample):
            starts_document = np.stack([item.starts_document[:-1] for item in items])
            return self._from_token_ids([item.tokens for item in items], starts_document)
        if self._config.dataloader_inter_document_masking:
            raise UserError(
                "--dataloader-inter-document-masking needs the document bounds of a .idx file; "
                "with a dataset function, give --reset-attention-mask and --reset-position-ids"
            )
        if not isinstance(items[0], Mapping):
            return self._from_token_ids(items)
        if self._config.needs_eod:
            raise UserError("--eod-mask-loss and the --reset flags apply only to a dataset whose items are token ids")
        tensors = {}
        for name in items[0]:
            tensor = torch.stack([torch.as_tensor(item[name]) for item in items])
            tensors[name] = tensor.to(self._dtype) if tensor.is_floating_point() and name != "loss_mask" else tensor
        return tensors

    def _from_token_ids(self, samples: list[Any], starts_document: np.ndarray | None = None) -> dict[str, Tensor]:
        config = self._config
        if any(np.shape(sample) != (config.seq_length + 1,) for sample in samples):
            raise UserError(f"a dataset's item must be a dict, or --seq-length + 1 = {config.seq_length + 1} token ids")
        text = np.stack(samples).astype(np.int64)  # [batch, seq + 1]
        invalid = first_invalid_token(text, self._vocab_size) if self._vocab_size else None
        if invalid is not None:
            raise UserError(
                f"the dataset has the id {text.flat[invalid]}, outside the vocabulary of {self._vocab_size}"
            )
        tokens = text[:, :-1].copy()
        labels = text[:, 1:].copy()
        is_eod = tokens == self._eod
        if starts_document is None:
            starts_document = np.ones_like(is_eod)  # a sample's first token, and each token after an EOD
            starts_document[:, 1:] = is_eod[:, :-1]

        positions = np.tile(np.arange(config.seq_length), (len(tokens), 1))
        if config.reset_position_ids or config.dataloader_inter_document_masking:
            positions -= np.maximum.accumulate(np.where(starts_document, positions, 0), axis=1)
        loss_mask = ~is_eod if config.eod_mask_loss else np.ones_like(is_eod)
        if self._pad is not None:
            loss_mask &= labels != self._pad

        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": positions}
        if config.reset_attention_mask or config.dataloader_inter_document_masking:
            arrays["document_ids"] = starts_document.cumsum(axis=1)
            # cu_seqlens of this rank's samples. Computing them on the device would need a host sync.
            local_starts = np.split(starts_document, self._rows)[self._row]
            arrays["document_offsets"] = np.append(np.flatnonzero(local_starts), local_starts.size).astype(np.int32)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def prefetch_thread(device: torch.device) -> ThreadPoolExecutor:
    # A thread that pins memory would otherwise open a context on GPU 0.
    set_device = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, "batches", set_device)


class BatchLoader:
    """A step reads the samples [consumed, consumed + global batch) in every layout, so there is no state to save."""

    def __init__(
        self,
        samples: Dataset,
        collate: Collator,
        config: Config,
        mpu: MPU,
        sizes: BatchSizes | None = None,
        thread: ThreadPoolExecutor | None = None,
    ) -> None:
        """Without `sizes`, every step has the full global batch, as in an evaluation. Loaders may share a `thread`."""
        self._samples = samples
        self._collate = collate
        self._micro_batch_size = config.run.micro_batch_size
        self._mpu = mpu
        self._sizes = sizes or BatchSizes.constant(config.global_batch_size)
        self._thread = thread or prefetch_thread(mpu.device)
        self._prefetched: dict[int, Future[list[Microbatch]]] = {}  # by consumed samples

    def __len__(self) -> int:
        return len(self._samples)

    def load(self, consumed: int) -> list[Microbatch]:
        """Return this rank's microbatches of the step that follows `consumed` samples, on the device."""
        starts = [self._sizes.samples_after(steps, consumed) for steps in range(1 + PREFETCH_STEPS)]
        self._prefetched = {
            start: self._prefetched.get(start) or self._thread.submit(self._read, start) for start in starts
        }
        microbatches = []
        for batch in self._prefetched.pop(consumed).result():
            tensors = {name: x.to(self._mpu.device, non_blocking=True) for name, x in batch.tensors.items()}
            microbatches.append(Microbatch(tensors, batch.first_sample))
        return microbatches

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, consumed: int) -> list[Microbatch]:
        size = self._micro_batch_size
        dp = self._mpu.dp
        microbatches = []
        for number in range(self._sizes.at(consumed) // (size * dp.size)):
            first = consumed + (number * dp.size + dp.index) * size
            # Only prefetching gets past the end.
            tensors = self._collate([self._samples[index % len(self)] for index in range(first, first + size)])
            if self._mpu.device.type == "cuda":
                tensors = {name: x.pin_memory() for name, x in tensors.items()}
            microbatches.append(Microbatch(tensors, first))
        return microbatches
