"""What the rest of megalite knows about a tokenizer."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from megalite.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    name: str  # for messages
    vocab_size: int  # above every id, added tokens included
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]  # leaves out special tokens, and ids that the vocabulary lacks
    end_id: int | None
    pad_id: int | None
    identity: str  # see `identify`
    encode_array: Callable[[str], Any] | None = None  # the same ids as a numpy int32 array, where that is faster
    declared_stop_ids: tuple[int, ...] = ()  # by the model's configs, such as a chat model's end of turn

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Every id that ends generation, once each. The end token comes first."""
        ends = () if self.end_id is None else (self.end_id,)
        return tuple(dict.fromkeys((*ends, *self.declared_stop_ids)))

    @property
    def eod(self) -> int:
        """The id that ends a document."""
        if self.end_id is None:
            raise UserError(
                f"the tokenizer {self.name} has no end-of-document token; train a SentencePiece model with an eos_id, "
                "or name a Hugging Face tokenizer's eos_token in its tokenizer_config.json"
            )
        return self.end_id

    @property
    def pad(self) -> int | None:
        """The id that gets no loss. Padding that shares the end token's id would hide every real ending."""
        return None if self.pad_id == self.end_id else self.pad_id


def identify(vocabulary: object, end_id: int | None) -> str:
    """Hash what the ids mean. File names, file layout and library versions do not enter."""
    return hashlib.sha256(json.dumps([vocabulary, end_id], sort_keys=True).encode()).hexdigest()


def gist(error: BaseException) -> str:
    """A library's message on one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__
