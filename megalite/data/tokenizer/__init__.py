"""Tokenizers under Megatron's names, giving Megatron's ids."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from megalite.config.flags import refuse
from megalite.config.tokenizer import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, gist, identify
from megalite.data.tokenizer.files import tokenizer_files, with_files_in
from megalite.data.tokenizer.huggingface import load_gpt2_bpe, load_huggingface
from megalite.data.tokenizer.sentencepiece import load_sentencepiece
from megalite.data.tokenizer.tiktoken import load_tiktoken
from megalite.errors import UserError

NULL_NAME = "NullTokenizer"

Ids = TypeVar("Ids")

__all__ = ["NULL_NAME", "Tokenizer", "build_tokenizer", "tokenizer_files", "with_files_in"]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    refuse(list(config.problems()))
    loaded = _load(config)
    tokenizer = dataclasses.replace(
        loaded,
        encode=_reporting_failure(loaded.encode),
        encode_array=_reporting_failure(loaded.encode_array) if loaded.encode_array else None,
    )
    # A retrained tokenizer.json can keep the post-processor of its parent, and with it the parent's BOS id.
    for marker in tokenizer.encode(""):
        if marker >= tokenizer.vocab_size:
            raise UserError(
                f"the tokenizer {tokenizer.name} adds the id {marker} to every text, but has only "
                f"{tokenizer.vocab_size:,} ids; correct the post_processor in its tokenizer.json, "
                "or give --tokenizer-hf-no-include-special-tokens"
            )
    return tokenizer


def _load(config: TokenizerConfig) -> Tokenizer:
    if config.tokenizer_type in SENTENCEPIECE_TYPES:
        return load_sentencepiece(config)
    if config.tokenizer_type == "GPT2BPETokenizer":
        return load_gpt2_bpe(config)
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return load_huggingface(config)
    if config.tokenizer_type == "TikTokenizer":
        return load_tiktoken(config)
    return _null_tokenizer(config)


def _reporting_failure(encode: Callable[[str], Ids]) -> Callable[[str], Ids]:
    """tiktoken's regex engine gives up on a million spaces, and a vocabulary without <unk> on an unknown word."""

    def checked(text: str) -> Ids:
        try:
            return encode(text)
        except (UserError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            raise UserError(f"the tokenizer fails on this text of {len(text):,} characters: {gist(error)}") from None

    return checked


def _null_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """The text is the ids themselves, in decimal with spaces between."""
    size, pad_id = config.vocab_size, config.null_tokenizer_pad_id
    assert size is not None
    end_id = size if config.null_tokenizer_eod_id is None else config.null_tokenizer_eod_id
    vocab_size = max(size, end_id + 1)
    stop_ids = tuple(config.null_tokenizer_stop_ids)
    if max(stop_ids, default=0) >= vocab_size:
        raise UserError(f"--null-tokenizer-stop-ids {max(stop_ids)} is not among the ids from 0 to {vocab_size - 1}")

    def encode(text: str) -> list[int]:
        words = text.split()
        for word in words:
            if not (word.isdecimal() and len(word) < 20 and int(word) < vocab_size):
                raise UserError(f"NullTokenizer reads ids from 0 to {vocab_size - 1}, not {word[:40]!r}")
        return [int(word) for word in words]

    return Tokenizer(
        name=NULL_NAME,
        vocab_size=vocab_size,
        encode=encode,
        decode=lambda ids: " ".join(str(int(token)) for token in ids),
        end_id=end_id,
        pad_id=None if pad_id == -1 else pad_id,
        identity=identify(vocab_size, end_id),
        declared_stop_ids=stop_ids,
    )
