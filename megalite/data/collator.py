"""From a dataset's items to the tensors of a microbatch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.data.gpt_dataset import AnnotatedSample, annotated, first_invalid_token
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError

ON_HOST = "longest_document"  # the host gives it to the attention kernels, and could not read it back without a sync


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
        self._rows = config.parallel.tp_grid[0]

    def __call__(self, items: list[Any]) -> dict[str, Tensor]:
        if self._config.dataloader_inter_document_masking and not isinstance(items[0], AnnotatedSample):
            raise UserError(
                "--dataloader-inter-document-masking needs the document bounds of a .idx file; "
                "with a dataset function, give --reset-attention-mask and --reset-position-ids"
            )
        if not isinstance(items[0], Mapping):
            return self._from_token_ids([annotated(item) for item in items])
        if self._config.needs_eod:
            raise UserError("--eod-mask-loss and the --reset flags apply only to a dataset whose items are token ids")
        tensors = {}
        for name in items[0]:
            tensor = torch.stack([torch.as_tensor(item[name]) for item in items])
            tensors[name] = tensor.to(self._dtype) if tensor.is_floating_point() and name != "loss_mask" else tensor
        if "document_ids" in tensors and tensors["document_ids"].dim() == 2:
            for name, tensor in self._bounds_of_own_documents(tensors["document_ids"]).items():
                tensors.setdefault(name, tensor)
        return tensors

    def _bounds_of_own_documents(self, document_ids: Tensor) -> dict[str, Tensor]:
        starts_document = torch.ones_like(document_ids, dtype=torch.bool)
        starts_document[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
        bounds = self._document_bounds(starts_document.numpy())
        documents = sum(len(sample.unique()) for sample in document_ids)
        if documents < starts_document.sum():  # a document goes on after another one, which only a mask can express
            del bounds["document_offsets"]
        return bounds

    def _document_bounds(self, starts_document: np.ndarray) -> dict[str, Tensor]:
        """Return cu_seqlens of this rank's samples, and each sample's max_seqlen. On the device they need a sync."""
        local_starts = np.split(starts_document, self._rows)[self._row]
        offsets = np.append(np.flatnonzero(local_starts), local_starts.size).astype(np.int32)
        longest = [np.diff(np.flatnonzero(starts), append=len(starts)).max() for starts in starts_document]
        return {"document_offsets": torch.from_numpy(offsets), ON_HOST: torch.from_numpy(np.array(longest))}

    def _from_token_ids(self, samples: list[AnnotatedSample]) -> dict[str, Tensor]:
        config = self._config
        if any(np.shape(sample.tokens) != (config.seq_length + 1,) for sample in samples):
            raise UserError(f"a dataset's item must be a dict, or --seq-length + 1 = {config.seq_length + 1} token ids")
        text = np.stack([sample.tokens for sample in samples]).astype(np.int64)  # [batch, seq + 1]
        invalid = first_invalid_token(text, self._vocab_size) if self._vocab_size else None
        if invalid is not None:
            raise UserError(
                f"the dataset has the id {text.flat[invalid]}, outside the vocabulary of {self._vocab_size}"
            )
        tokens = text[:, :-1].copy()
        labels = text[:, 1:].copy()
        is_eod = tokens == self._eod
        starts_document = np.ones_like(is_eod)  # a sample's first token, and each token after an EOD
        starts_document[:, 1:] = is_eod[:, :-1]
        loss_mask = ~is_eod if config.eod_mask_loss else np.ones_like(is_eod)
        if self._pad is not None:
            loss_mask &= labels != self._pad
        for row, sample in enumerate(samples):
            if sample.starts_document is not None:
                starts_document[row] = sample.starts_document[:-1]
            if sample.has_loss is not None:
                loss_mask[row] &= sample.has_loss[1:]

        positions = np.tile(np.arange(config.seq_length), (len(tokens), 1))
        if config.reset_position_ids or config.dataloader_inter_document_masking:
            positions -= np.maximum.accumulate(np.where(starts_document, positions, 0), axis=1)

        arrays = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": positions}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if config.masks_documents:
            tensors["document_ids"] = torch.from_numpy(starts_document.cumsum(axis=1))
            tensors |= self._document_bounds(starts_document)
        return tensors
