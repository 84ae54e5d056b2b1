"""Megatron's own tokenizer types: SentencePiece, GPT-2 BPE, tiktoken and NullTokenizer.

They give the ids of Megatron 0.15 and later, or with --legacy-tokenizer those of Megatron up to 0.14.
"""

import base64
import dataclasses
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor

from megalite.config.data import TokenizerConfig
from megalite.config.flags import flag_name
from megalite.data.tokenizer.base import STORED_FILE_NAMES, Tokenizer, vocabulary_hash
from megalite.data.tokenizer.huggingface import GPT2_END, wrap_backend
from megalite.errors import UserError

NULL_NAME = "NullTokenizer"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
TIKTOKEN_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SIGNS}+[\r\n]*|\s*[\r\n]|{_SPACES}",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}",
}
_TIKTOKEN_REQUIRED_TOKENS = ("<unk>", "<s>", "</s>")
_TIKTOKEN_DEFAULT_TOKENS = (*_TIKTOKEN_REQUIRED_TOKENS, "<mask>", "<pad>", "<cls>", "<sep>")
_TIKTOKEN_VOCAB_SIZE = 2**17


def load_sentencepiece(config: TokenizerConfig) -> Tokenizer:
    """Load any of the three SentencePiece types. Without --legacy-tokenizer, all are the bare model."""
    _check_files_exist(config)
    path = str(config.tokenizer_model)
    try:
        model = SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError, ValueError):
        raise UserError(
            f"--tokenizer-model {path} is not a SentencePiece model (a tokenizer.json needs HuggingFaceTokenizer)"
        ) from None
    size = len(model)
    vocabulary = {model.id_to_piece(token): token for token in range(size)}
    end_id = model.eos_id() if model.eos_id() >= 0 else None
    bare = Tokenizer(
        name=path,
        vocab_size=size,
        encode=model.encode,
        encode_array=partial(model.encode, return_type="numpy") if hasattr(model, "EncodeAsNumpy") else None,
        decode=lambda ids: model.decode([int(token) for token in ids if token < size]) or "",
        end_id=end_id,
        pad_id=model.pad_id() if model.pad_id() >= 0 else None,
        identity=vocabulary_hash(vocabulary, end_id),
        vocabulary=vocabulary,
        read_files=partial(_read_files, config),
        backend=model,
    )
    if config.appends_special_tokens:
        return _with_special_tokens(bare, vocabulary, legacy_special_tokens(model, config.vocab_extra_ids))
    if config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer":
        return _with_bos(bare, model.bos_id())
    return bare


def legacy_special_tokens(model: SentencePieceProcessor, num_extra_ids: int) -> list[str]:
    """Return the legacy SentencePieceTokenizer's special tokens. Those that the model lacks get ids in this order."""
    tokens = ["<CLS>", "<SEP>", "<EOD>", "<MASK>"]
    for default, token in (("<PAD>", model.pad_id()), ("<BOS>", model.bos_id()), ("<EOS>", model.eos_id())):
        tokens.append(model.id_to_piece(token) if token >= 0 else default)
    return tokens + [f"<extra_id_{number}>" for number in range(num_extra_ids)]


def _with_bos(bare: Tokenizer, bos_id: int) -> Tokenizer:
    """Make the legacy Llama2Tokenizer, which begins each text with BOS and has no pad id, whatever the model says."""
    if bos_id < 0:
        raise UserError(
            f"with --legacy-tokenizer, Llama2Tokenizer begins each text with BOS, but {bare.name} has none; "
            "give --tokenizer-type GPTSentencePieceTokenizer"
        )
    return dataclasses.replace(
        bare,
        encode=lambda text: [bos_id, *bare.encode(text)],
        encode_without_added=bare.encode,
        encode_array=None,
        pad_id=None,
    )


def _with_special_tokens(bare: Tokenizer, vocabulary: dict[str, int], special_tokens: list[str]) -> Tokenizer:
    """Make the legacy SentencePieceTokenizer, which appends special tokens and ends a document with <EOD>."""
    for token in special_tokens:
        vocabulary.setdefault(token, len(vocabulary))
    special_ids = {token: vocabulary[token] for token in special_tokens}
    special_pattern = re.compile("(" + "|".join(map(re.escape, special_tokens)) + ")")

    def encode(text: str) -> list[int]:
        ids = []
        for part in special_pattern.split(text):
            ids += [special_ids[part]] if part in special_ids else bare.encode(part)
        return ids

    def decode(ids: Sequence[int]) -> str:
        hidden = set(special_ids.values())
        return bare.decode([token for token in ids if token not in hidden])

    end_id = vocabulary["<EOD>"]
    return dataclasses.replace(
        bare,
        vocab_size=len(vocabulary),
        encode=encode,
        encode_array=None,
        decode=decode,
        end_id=end_id,
        pad_id=vocabulary["<PAD>"] if bare.pad_id is None else bare.pad_id,
        identity=vocabulary_hash(vocabulary, end_id),
    )


def load_gpt2_bpe(config: TokenizerConfig) -> Tokenizer:
    _check_files_exist(config)
    vocab_file = str(config.vocab_file)
    merge_file = str(config.merge_file)
    try:
        vocabulary, merges = tokenizers.models.BPE.read_file(vocab_file, merge_file)
        if config.legacy_tokenizer:
            # Megatron dropped the first line as a header, and whatever follows the last newline.
            lines = Path(merge_file).read_text(encoding="utf-8").split("\n")[1:-1]
            merges = [(first, second) for first, second in map(str.split, lines)]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{vocab_file} and {merge_file} are not a vocab.json and its merges.txt: {error}") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([GPT2_END])
    backend.encode_special_tokens = config.legacy_tokenizer  # if set, a special token in a text is plain text
    end_id = backend.token_to_id(GPT2_END)
    return wrap_backend(backend, vocab_file, end_id=end_id, read_files=partial(_read_files, config))


def load_tiktoken(config: TokenizerConfig) -> Tokenizer:
    """Load a TikTokenizer: the special tokens have the first ids, and the ranks of a JSON vocabulary follow."""
    import tiktoken

    _check_files_exist(config)
    path = str(config.tokenizer_model)
    size = config.vocab_size or _TIKTOKEN_VOCAB_SIZE
    reserved = config.tiktoken_num_special_tokens
    if reserved > size - 256:
        raise UserError(f"--tiktoken-num-special-tokens {reserved} must leave 256 ids of --vocab-size {size} for bytes")
    names = tiktoken_special_tokens(config)
    if len(names) > reserved:
        raise UserError(f"--tiktoken-num-special-tokens {reserved} must hold the {len(names)} named tokens")
    special_ids = {name: token for token, name in enumerate(names)}
    if len(special_ids) < reserved or not special_ids.keys() >= set(_TIKTOKEN_REQUIRED_TOKENS):
        raise UserError("--tiktoken-special-tokens must include <unk> <s> </s>, and name no token twice")
    pieces = _read_tiktoken_pieces(path)[: size - reserved]
    if reserved + len(pieces) < size:
        raise UserError(f"{path} has too few tokens for {size:,} ids; give --vocab-size {reserved + len(pieces)}")
    encoding = tiktoken.Encoding(
        path,
        pat_str=TIKTOKEN_PATTERNS[config.tiktoken_pattern or "v2"],
        mergeable_ranks={piece: token for token, piece in enumerate(pieces, reserved)},
        special_tokens=special_ids,
    )
    # The legacy tokenizer has other names for some unused ids. They mean the same, so the hash is the same.
    current_names = tiktoken_special_tokens(dataclasses.replace(config, legacy_tokenizer=False))
    return Tokenizer(
        name=path,
        vocab_size=size,
        encode=encoding.encode_ordinary if config.legacy_tokenizer else partial(encoding.encode, allowed_special="all"),
        decode=lambda ids: encoding.decode([int(token) for token in ids if reserved <= token < size]),
        end_id=special_ids["</s>"],
        pad_id=special_ids.get("<pad>"),
        identity=vocabulary_hash([current_names, [piece.hex() for piece in pieces]], special_ids["</s>"]),
        vocabulary=special_ids,
        read_files=partial(_read_files, config),
        backend=encoding,
    )


def tiktoken_special_tokens(config: TokenizerConfig) -> list[str]:
    """Return the special tokens in the order of their ids. The legacy tokenizer names three, and no pad token."""
    default = _TIKTOKEN_REQUIRED_TOKENS if config.legacy_tokenizer else _TIKTOKEN_DEFAULT_TOKENS
    named = config.tiktoken_special_tokens or default
    unnamed = [f"<SPECIAL_{token}>" for token in range(len(named), config.tiktoken_num_special_tokens)]
    return [*named, *unnamed]


def _read_tiktoken_pieces(path: str) -> list[bytes]:
    try:
        entries = json.loads(Path(path).read_bytes())
        pieces = [base64.b64decode(entry["token_bytes"]) for entry in entries]
        in_order = [entry["rank"] for entry in entries] == list(range(len(entries)))
        if in_order and len(set(pieces)) == len(pieces) and pieces[:256] == [bytes([byte]) for byte in range(256)]:
            return pieces
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(
        f"--tokenizer-model {path} is not a TikTokenizer vocabulary: a JSON list of distinct objects with rank "
        "and token_bytes, in the order of their ranks, that begins with the 256 bytes"
    )


def load_null(config: TokenizerConfig) -> Tokenizer:
    """Make a NullTokenizer, whose text is the ids themselves, in decimal with spaces between."""
    assert config.vocab_size is not None
    end_id = config.vocab_size if config.null_tokenizer_eod_id is None else config.null_tokenizer_eod_id
    vocab_size = max(config.vocab_size, end_id + 1)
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
        pad_id=None if config.null_tokenizer_pad_id == -1 else config.null_tokenizer_pad_id,
        identity=vocabulary_hash(vocab_size, end_id),
        read_files=partial(_read_files, config),
        declared_stop_ids=stop_ids,
    )


def _check_files_exist(config: TokenizerConfig) -> None:
    for field in STORED_FILE_NAMES[config.tokenizer_type]:
        if not Path(getattr(config, field)).is_file():
            raise UserError(f"{flag_name(field)} {getattr(config, field)}: no such file")


def _read_files(config: TokenizerConfig) -> dict[str, bytes]:
    names = STORED_FILE_NAMES[config.tokenizer_type]
    return {name: Path(getattr(config, field)).read_bytes() for field, name in names.items()}
