"""The attention mask: causal, within a packed document, and within a layer's sliding window."""

import torch
from torch import Tensor


class AttentionMask:
    """One microbatch's mask, in the form that each attention kernel takes. All layers share it and its caches.

    `queries` and `keys` are ranges of positions in the sequence.
    """

    def __init__(
        self, device: torch.device, document_ids: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> None:
        self._device = device
        self.document_ids = document_ids  # [batch, seq], equal within a document
        self._cu_seqlens: dict[range, Tensor] = {}
        if document_ids is not None and cu_seqlens is not None:
            self._cu_seqlens[range(document_ids.shape[1])] = cu_seqlens
        self._biases: dict[object, Tensor] = {}

    def cu_seqlens(self, positions: range) -> Tensor:
        """Return the int32 document boundaries, if only these positions of each sample are flattened."""
        assert self.document_ids is not None
        if positions not in self._cu_seqlens:  # documents outside the positions become empty
            length = self.document_ids.shape[1]
            full = self._cu_seqlens[range(length)]
            sample_starts = full // length * len(positions)
            within_sample = (full % length - positions.start).clamp(0, len(positions))
            self._cu_seqlens[positions] = sample_starts + within_sample
        return self._cu_seqlens[positions]

    def chunk_bias(self, queries: range, keys: range, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return 0 or minus infinity for the last keys, as [batch or 1, queries, n]. No earlier key is masked."""
        if self.document_ids is not None or window is not None:
            return _as_bias(self._visible(queries, keys, window), dtype)
        if len(queries) not in self._biases:
            self._biases[len(queries)] = _as_bias(self._visible(queries, queries, None), dtype)
        return self._biases[len(queries)]

    def sdpa_bias(self, queries: range, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return [batch or 1, 1, queries, keys]. Given a boolean mask, SDPA would make and keep this in each layer."""
        if (queries, window) not in self._biases:
            visible = self._visible(queries, range(queries.stop), window)
            self._biases[queries, window] = _as_bias(visible.unsqueeze(1), dtype)
        return self._biases[queries, window]

    def _visible(self, queries: range, keys: range, window: int | None) -> Tensor:
        """Return booleans, as [batch or 1, queries, keys]."""
        rows = torch.arange(queries.start, queries.stop, device=self._device)
        columns = torch.arange(keys.start, keys.stop, device=self._device)
        distance = (rows[:, None] - columns)[None]
        visible = distance >= 0
        if window is not None:
            visible = visible & (distance < window)
        if self.document_ids is not None:
            query_documents = self.document_ids[:, queries.start : queries.stop, None]
            key_documents = self.document_ids[:, None, keys.start : keys.stop]
            visible = visible & (query_documents == key_documents)
        return visible


def _as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
