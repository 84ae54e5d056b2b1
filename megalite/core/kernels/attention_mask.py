"""Which keys a query sees: itself and earlier ones, of its own document, within the layer's window."""

import torch
from torch import Tensor


class Visibility:
    """Of one microbatch, in the form that each attention path wants. All layers share it."""

    def __init__(self, device: torch.device, documents: Tensor | None = None, offsets: Tensor | None = None) -> None:
        self._device = device
        self.documents = documents  # [batch, seq], equal within a document
        self._offsets = {} if documents is None else {range(documents.shape[1]): offsets}
        self._biases: dict[object, Tensor] = {}

    def offsets(self, places: range) -> Tensor:
        """int32: where each document starts, and the last ends, if only these places of each sample are flattened."""
        assert self.documents is not None
        length = self.documents.shape[1]
        if (offsets := self._offsets.get(places)) is None:  # documents outside the places become empty
            whole = self.offsets(range(length))
            offsets = whole // length * len(places) + (whole % length - places.start).clamp(0, len(places))
            self._offsets[places] = offsets
        return offsets

    def mask(self, queries: range, keys: range, window: int | None) -> Tensor:
        """[batch or 1, queries, keys], for these places in the sequence."""
        rows, columns = (torch.arange(each.start, each.stop, device=self._device) for each in (queries, keys))
        distance = (rows[:, None] - columns)[None]
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        if (ids := self.documents) is not None:
            visible = visible & (ids[:, queries.start : queries.stop, None] == ids[:, None, keys.start : keys.stop])
        return visible

    def band(self, queries: range, keys: range, window: int | None, dtype: torch.dtype) -> Tensor:
        """[batch or 1, queries, the last keys]: 0 or minus infinity. No earlier key is hidden."""
        if self.documents is not None or window is not None:
            return _as_bias(self.mask(queries, keys, window), dtype)
        if (key := len(queries)) not in self._biases:
            self._biases[key] = _as_bias(self.mask(queries, queries, None), dtype)
        return self._biases[key]

    def bias(self, queries: range, window: int | None, dtype: torch.dtype) -> Tensor:
        """[batch or 1, 1, queries, keys up to the last query]. From a mask, each layer would make and keep its own."""
        if (key := (queries, window)) not in self._biases:
            self._biases[key] = _as_bias(self.mask(queries, range(queries.stop), window).unsqueeze(1), dtype)
        return self._biases[key]


def _as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
