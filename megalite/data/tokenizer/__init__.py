"""Tokenizers under Megatron's names, giving Megatron's ids."""

from functools import partial
from pathlib import Path

import sentencepiece

from megalite.config.flags import refuse
from megalite.config.tokenizer import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, identify
from megalite.data.tokenizer.files import tokenizer_files, with_files_in
from megalite.data.tokenizer.huggingface import load_gpt2_bpe, load_huggingface
from megalite.data.tokenizer.tiktoken import load_tiktoken
from megalite.errors import UserError

NULL_NAME = "NullTokenizer"

__all__ = ["NULL_NAME", "Tokenizer", "build_tokenizer", "tokenizer_files", "with_files_in"]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    refuse(list(config.problems()))
    tokenizer = _load(config)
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
        return _load_sentencepiece(str(config.tokenizer_model))
    if config.tokenizer_type == "GPT2BPETokenizer":
        return load_gpt2_bpe(str(config.vocab_file), str(config.merge_file))
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return load_huggingface(config)
    if config.tokenizer_type == "TikTokenizer":
        return load_tiktoken(config)
    assert config.vocab_size is not None
    return _null_tokenizer(config.vocab_size, config.null_tokenizer_eod_id, config.null_tokenizer_pad_id)


def _load_sentencepiece(path: str) -> Tokenizer:
    """All three of Megatron's names mean the bare model: no BOS, no added tokens, and EOS ends a document."""
    if not Path(path).is_file():
        raise UserError(f"--tokenizer-model {path}: no such file")
    try:
        model = sentencepiece.SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError, ValueError):
        raise UserError(
            f"--tokenizer-model {path} is not a SentencePiece model (a tokenizer.json needs HuggingFaceTokenizer)"
        ) from None
    size = model.get_piece_size()
    end_id, pad_id = (token if token >= 0 else None for token in (model.eos_id(), model.pad_id()))
    return Tokenizer(
        name=path,
        vocab_size=size,
        encode=model.encode,
        encode_array=partial(model.encode, return_type="numpy") if hasattr(model, "EncodeAsNumpy") else None,
        decode=lambda ids: model.decode([int(token) for token in ids if token < size]) or "",
        end_id=end_id,
        pad_id=pad_id,
        identity=identify({model.id_to_piece(token): token for token in range(size)}, end_id),
    )


def _null_tokenizer(size: int, end_id: int | None, pad_id: int | None) -> Tokenizer:
    """The text is the ids themselves, in decimal with spaces between."""
    end_id = size if end_id is None else end_id
    vocab_size = max(size, end_id + 1)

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
    )
