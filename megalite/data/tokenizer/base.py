"""The interface that every type of tokenizer has."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.config.data import SENTENCEPIECE_TYPES
from megalite.errors import UserError

# For the types whose flags name single files: config field -> the file's name in a checkpoint.
STORED_FILE_NAMES: dict[str, dict[str, str]] = {
    **{kind: {"tokenizer_model": "tokenizer.model"} for kind in SENTENCEPIECE_TYPES},
    "GPT2BPETokenizer": {"vocab_file": "vocab.json", "merge_file": "merges.txt"},
    "TikTokenizer": {"tokenizer_model": "tiktoken.json"},
    "NullTokenizer": {},
}


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    name: str  # for messages
    vocab_size: int  # above every id, added tokens included
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]  # leaves out special tokens, and ids that the vocabulary lacks
    end_id: int | None
    pad_id: int | None
    identity: str  # see `vocabulary_hash`
    read_files: Callable[[], dict[str, bytes]]  # by file name; for a checkpoint to store, and for other ranks to load
    vocabulary: Mapping[str, int] | None = None  # ids by token; of tiktoken only the special ones, and None for no text
    encode_without_added: Callable[[str], list[int]] | None = None  # if `encode` may add ids, such as BOS
    encode_array: Callable[[str], Any] | None = None  # the same ids as a numpy int32 array, where that is faster
    declared_stop_ids: tuple[int, ...] = ()  # from the model's configs, such as a chat model's end of turn
    backend: Any = None  # for export: the object of sentencepiece, tiktoken, tokenizers or transformers
    folder: Path | None = None  # for export: where a Hugging Face tokenizer's files are

    def encode_plain(self, text: str) -> list[int]:
        """Return the ids of a part of a document, with no BOS or the like."""
        return (self.encode_without_added or self.encode)(text)

    def extends(self, identity: str, vocab_size: int, end_id: int | None) -> bool:
        """Whether this is the tokenizer of that identity, size and end token, with further tokens after its last."""
        if vocab_size >= self.vocab_size:
            return False
        if self.vocabulary is None:  # only the end token tells what the ids of a NullTokenizer mean
            return end_id == self.end_id and identity == vocabulary_hash(vocab_size, end_id)
        earlier_tokens = {token: number for token, number in self.vocabulary.items() if number < vocab_size}
        return identity == vocabulary_hash(earlier_tokens, end_id)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Return every id that ends generation, once each. The end-of-document token comes first."""
        end_ids = () if self.end_id is None else (self.end_id,)
        return tuple(dict.fromkeys(end_ids + self.declared_stop_ids))

    @property
    def eod(self) -> int:
        """Return the end-of-document id, for callers that cannot do without one."""
        if self.end_id is None:
            raise UserError(
                f"the tokenizer {self.name} has no end-of-document token; train a SentencePiece model with an eos_id, "
                "or name a Hugging Face tokenizer's eos_token in its tokenizer_config.json"
            )
        return self.end_id

    @property
    def pad(self) -> int | None:
        """Return the id that gets no loss. A pad id that is also the end id would mask every real ending."""
        return None if self.pad_id == self.end_id else self.pad_id


def vocabulary_hash(vocabulary: object, end_id: int | None) -> str:
    """Hash what the ids mean. File names, file layout and library versions do not enter."""
    return hashlib.sha256(json.dumps([vocabulary, end_id], sort_keys=True).encode()).hexdigest()


def error_summary(error: BaseException) -> str:
    """Return a library's message as one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__
