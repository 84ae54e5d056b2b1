"""Megatron's TikTokenizer: the special tokens come first, then the ranks of a JSON vocabulary."""

import base64
import dataclasses
import json
from functools import partial
from pathlib import Path

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, identify
from megalite.errors import UserError

_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SIGNS}+[\r\n]*|\s*[\r\n]|{_SPACES}",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}",
}
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
VOCAB_SIZE = 2**17


def special_tokens(config: TokenizerConfig) -> list[str]:
    """In the order of their ids. The legacy tokenizer names three, and so has no pad token."""
    default = SPECIAL_TOKENS[:3] if config.legacy_tokenizer else SPECIAL_TOKENS
    named = config.tiktoken_special_tokens or default
    return [*named, *(f"<SPECIAL_{token}>" for token in range(len(named), config.tiktoken_num_special_tokens))]


def load_tiktoken(config: TokenizerConfig) -> Tokenizer:
    import tiktoken

    path, size = str(config.tokenizer_model), config.vocab_size or VOCAB_SIZE
    reserved = config.tiktoken_num_special_tokens
    if reserved > size - 256:
        raise UserError(f"--tiktoken-num-special-tokens {reserved} must leave 256 ids of --vocab-size {size} for bytes")
    names = special_tokens(config)
    if len(names) > reserved:
        raise UserError(f"--tiktoken-num-special-tokens {reserved} must hold the {len(names)} named tokens")
    special = {name: token for token, name in enumerate(names)}
    if len(special) < reserved or not special.keys() >= set(SPECIAL_TOKENS[:3]):
        raise UserError("--tiktoken-special-tokens must include <unk> <s> </s>, and name no token twice")
    pieces = read_pieces(path)[: size - reserved]
    if reserved + len(pieces) < size:
        raise UserError(f"{path} has too few tokens for {size:,} ids; give --vocab-size {reserved + len(pieces)}")
    encoding = tiktoken.Encoding(
        path,
        pat_str=PATTERNS[config.tiktoken_pattern or "v2"],
        mergeable_ranks={piece: token for token, piece in enumerate(pieces, reserved)},
        special_tokens=special,
    )
    # The legacy tokenizer names some unused ids otherwise. They mean the same, so its identity is the same.
    usual_names = special_tokens(dataclasses.replace(config, legacy_tokenizer=False))
    return Tokenizer(
        name=path,
        vocab_size=size,
        encode=encoding.encode_ordinary if config.legacy_tokenizer else partial(encoding.encode, allowed_special="all"),
        decode=lambda ids: encoding.decode([int(token) for token in ids if reserved <= token < size]),
        end_id=special["</s>"],
        pad_id=special.get("<pad>"),
        identity=identify([usual_names, [piece.hex() for piece in pieces]], special["</s>"]),
    )


def read_pieces(path: str) -> list[bytes]:
    if not Path(path).is_file():
        raise UserError(f"--tokenizer-model {path}: no such file")
    try:
        entries = json.loads(Path(path).read_bytes())
        pieces = [base64.b64decode(entry["token_bytes"]) for entry in entries]
        ranked = [entry["rank"] for entry in entries] == list(range(len(entries)))
        if ranked and len(set(pieces)) == len(pieces) and pieces[:256] == [bytes([byte]) for byte in range(256)]:
            return pieces
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(
        f"--tokenizer-model {path} is not a TikTokenizer vocabulary: a JSON list of distinct objects with rank "
        "and token_bytes, in the order of their ranks, that begins with the 256 bytes"
    )
