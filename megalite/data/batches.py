"""From samples to one rank's microbatches, prepared ahead on another thread."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from megalite.config.batch_sizes import BatchSizes
from megalite.config.job import Config
from megalite.core.mpu import MPU
from megalite.core.units import Microbatch
from megalite.data.samples import Packed
from megalite.data.tokenizer import Tokenizer
from megalite.errors import UserError

STEPS_AHEAD = 2


class Dataset(Protocol):
    """An item is a mapping of tensors or arrays, or an array of seq + 1 token ids."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Collator:
    """Makes the tensors of a microbatch from its items."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, vocab_size: int = 0, row: int = 0) -> None:
        data = self._config = config.data
        self._dtype, self._row, self._rows = getattr(torch, config.compute.precision), row, config.parallel.grid[0]
        self._needs_eod, self._apart = data.needs_eod, data.dataloader_inter_document_masking
        if self._needs_eod and tokenizer is None:
            raise UserError("--eod-mask-loss and the --reset flags need a tokenizer, for its end-of-document id")
        self._eod = tokenizer.eod if tokenizer and self._needs_eod else -1
        self._pad, self._vocab_size = tokenizer.pad if tokenizer else None, vocab_size

    def __call__(self, items: list[Any]) -> dict[str, Tensor]:
        if isinstance(items[0], Packed):
            return self._from_ids([item.tokens for item in items], np.stack([item.starts[:-1] for item in items]))
        if self._apart:
            raise UserError(
                "--dataloader-inter-document-masking needs the document bounds of a .idx file; "
                "with a dataset function, give --reset-attention-mask and --reset-position-ids"
            )
        if not isinstance(items[0], Mapping):
            return self._from_ids(items)
        if self._needs_eod:
            raise UserError("--eod-mask-loss and the --reset flags apply only to a dataset whose items are token ids")
        tensors = {name: torch.stack([torch.as_tensor(item[name]) for item in items]) for name in items[0]}
        cast = [name for name, x in tensors.items() if x.is_floating_point() and name != "loss_mask"]
        return tensors | {name: tensors[name].to(self._dtype) for name in cast}

    def _from_ids(self, samples: list[Any], indexed_starts: np.ndarray | None = None) -> dict[str, Tensor]:
        config = self._config
        if any(np.shape(sample) != (config.seq_length + 1,) for sample in samples):
            raise UserError(f"a dataset's item must be a dict, or --seq-length + 1 = {config.seq_length + 1} token ids")
        text = np.stack(samples).astype(np.int64)
        if self._vocab_size and (outside := text[(text < 0) | (text >= self._vocab_size)]).size:
            raise UserError(f"the dataset has the id {outside[0]}, outside the vocabulary of {self._vocab_size}")
        tokens, labels = text[:, :-1].copy(), text[:, 1:].copy()
        is_eod = tokens == self._eod
        starts_document = np.ones_like(is_eod)  # a sample's first token, and each token after an end of document
        starts_document[:, 1:] = is_eod[:, :-1]
        if indexed_starts is not None:
            starts_document = indexed_starts

        positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
        if config.reset_position_ids or self._apart:
            positions -= np.maximum.accumulate(positions * starts_document, axis=1)
        loss_mask = ~is_eod if config.eod_mask_loss else np.ones_like(is_eod)
        if self._pad is not None:
            loss_mask &= labels != self._pad

        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": positions}
        if config.reset_attention_mask or self._apart:
            arrays["document_ids"] = starts_document.cumsum(axis=1)
            own = np.split(starts_document, self._rows)[self._row]  # a device could not cut the offsets without a wait
            arrays["document_offsets"] = np.append(np.flatnonzero(own), own.size).astype(np.int32)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def reader_thread(device: torch.device) -> ThreadPoolExecutor:
    # A thread that pins memory would otherwise open a context on GPU 0.
    choose_device = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, "batches", choose_device)


class BatchLoader:
    """A step reads the samples [consumed, consumed + global batch) in every layout, so that count is all its state."""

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
        self._sizes = sizes or BatchSizes.constant(config.global_batch_size)
        self._samples, self._collate, self._config, self._mpu = samples, collate, config, mpu
        self._ahead: dict[int, Future[list[Microbatch]]] = {}
        self._thread = thread or reader_thread(mpu.device)

    def __len__(self) -> int:
        return len(self._samples)

    def load(self, consumed: int) -> list[Microbatch]:
        """This rank's microbatches of the step that follows `consumed` samples, on the device."""
        starts = [self._sizes.samples_after(steps, consumed) for steps in range(1 + STEPS_AHEAD)]
        self._ahead = {start: self._ahead.get(start) or self._thread.submit(self._read, start) for start in starts}
        device = self._mpu.device
        return [
            Microbatch({name: x.to(device, non_blocking=True) for name, x in batch.tensors.items()}, batch.first_sample)
            for batch in self._ahead.pop(consumed).result()
        ]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _read(self, consumed: int) -> list[Microbatch]:
        size, dp = self._config.run.micro_batch_size, self._mpu.dp
        microbatches = []
        for number in range(self._sizes.at(consumed) // (size * dp.size)):
            first = consumed + (number * dp.size + dp.index) * size
            # Only reading ahead gets past the end.
            tensors = self._collate([self._samples[index % len(self)] for index in range(first, first + size)])
            if self._mpu.device.type == "cuda":
                tensors = {name: x.pin_memory() for name, x in tensors.items()}
            microbatches.append(Microbatch(tensors, first))
        return microbatches
