"""Tokenizers under Megatron's --tokenizer-type names, giving Megatron's ids."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megalite.config.data import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.config.flags import refuse
from megalite.data.tokenizer.base import STORED_FILE_NAMES, Tokenizer, error_summary
from megalite.data.tokenizer.huggingface import load_huggingface
from megalite.data.tokenizer.megatron import NULL_NAME, load_gpt2_bpe, load_null, load_sentencepiece, load_tiktoken
from megalite.errors import UserError

__all__ = ["NULL_NAME", "Tokenizer", "build_tokenizer", "with_files_in"]

_LOADERS = {
    **dict.fromkeys(SENTENCEPIECE_TYPES, load_sentencepiece),
    "GPT2BPETokenizer": load_gpt2_bpe,
    "HuggingFaceTokenizer": load_huggingface,
    "TikTokenizer": load_tiktoken,
    "NullTokenizer": load_null,
}


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    refuse(list(config.problems()))
    tokenizer = _LOADERS[config.tokenizer_type](config)
    tokenizer = dataclasses.replace(
        tokenizer,
        encode=_with_user_errors(tokenizer.encode),
        encode_array=_with_user_errors(tokenizer.encode_array) if tokenizer.encode_array else None,
    )
    # A retrained tokenizer.json can keep the post-processor of its parent, and with it the parent's BOS id.
    for added_id in tokenizer.encode(""):
        if added_id >= tokenizer.vocab_size:
            raise UserError(
                f"the tokenizer {tokenizer.name} adds the id {added_id} to every text, but has only "
                f"{tokenizer.vocab_size:,} ids; correct the post_processor in its tokenizer.json, "
                "or give --tokenizer-hf-no-include-special-tokens"
            )
    return tokenizer


def with_files_in(config: TokenizerConfig, folder: Path) -> TokenizerConfig:
    """Return the config that loads the same tokenizer offline, from `Tokenizer.read_files()` saved in `folder`."""
    folder = folder.absolute()  # so that a missing folder is never taken for a name on the Hub
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return dataclasses.replace(config, tokenizer_model=str(folder))
    paths = {field: str(folder / name) for field, name in STORED_FILE_NAMES[config.tokenizer_type].items()}
    return dataclasses.replace(config, **paths)  # type: ignore[arg-type]


def _with_user_errors(encode: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap `encode`, which can fail: tiktoken on a million spaces, a vocabulary without <unk> on an unknown word."""

    def checked_encode(text: str) -> Any:
        try:
            return encode(text)
        except (UserError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            cause = error_summary(error)
            raise UserError(f"the tokenizer fails on this text of {len(text):,} characters: {cause}") from None

    return checked_encode
