"""Megatron's three SentencePiece tokenizers.

Since Megatron 0.15 all three are the bare model: no BOS, no added tokens, and EOS ends a document. Before, and under
--legacy-tokenizer, only GPTSentencePieceTokenizer was. Llama2Tokenizer began each text with BOS, and
SentencePieceTokenizer appended special tokens to the vocabulary, of which <EOD> ended a document.
"""

import dataclasses
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, identify
from megalite.errors import UserError


def load_sentencepiece(config: TokenizerConfig) -> Tokenizer:
    path = str(config.tokenizer_model)
    if not Path(path).is_file():
        raise UserError(f"--tokenizer-model {path}: no such file")
    try:
        model = SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError, ValueError):
        raise UserError(
            f"--tokenizer-model {path} is not a SentencePiece model (a tokenizer.json needs HuggingFaceTokenizer)"
        ) from None
    if config.appends_special_tokens:
        return _with_special_tokens(model, path, config.vocab_extra_ids)
    if config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer":
        return _with_bos(model, path)
    return _bare(model, path)


def legacy_special_tokens(model: SentencePieceProcessor, extra_ids: int) -> list[str]:
    """Those of the legacy SentencePieceTokenizer. The ones that the model lacks get new ids, in this order."""
    roles = {"<PAD>": model.pad_id(), "<BOS>": model.bos_id(), "<EOS>": model.eos_id()}
    own = [model.id_to_piece(token) if token >= 0 else default for default, token in roles.items()]
    extras = [f"<extra_id_{number}>" for number in range(extra_ids)]
    return ["<CLS>", "<SEP>", "<EOD>", "<MASK>", *own, *extras]


def _vocabulary(model: SentencePieceProcessor) -> dict[str, int]:
    return {model.id_to_piece(token): token for token in range(len(model))}


def _bare(model: SentencePieceProcessor, path: str) -> Tokenizer:
    size = len(model)
    end_id = model.eos_id() if model.eos_id() >= 0 else None
    return Tokenizer(
        name=path,
        vocab_size=size,
        encode=model.encode,
        encode_array=partial(model.encode, return_type="numpy") if hasattr(model, "EncodeAsNumpy") else None,
        decode=lambda ids: model.decode([int(token) for token in ids if token < size]) or "",
        end_id=end_id,
        pad_id=model.pad_id() if model.pad_id() >= 0 else None,
        identity=identify(_vocabulary(model), end_id),
    )


def _with_bos(model: SentencePieceProcessor, path: str) -> Tokenizer:
    bos_id = model.bos_id()
    if bos_id < 0:
        raise UserError(
            f"with --legacy-tokenizer, Llama2Tokenizer begins each text with BOS, but {path} has none; "
            "give --tokenizer-type GPTSentencePieceTokenizer"
        )
    # Megatron's class gives the dataset no pad id, whatever the model declares.
    return dataclasses.replace(
        _bare(model, path), encode=lambda text: [bos_id, *model.encode(text)], encode_array=None, pad_id=None
    )


def _with_special_tokens(model: SentencePieceProcessor, path: str, extra_ids: int) -> Tokenizer:
    vocabulary = _vocabulary(model)
    special_tokens = legacy_special_tokens(model, extra_ids)
    for token in special_tokens:
        vocabulary.setdefault(token, len(vocabulary))
    special_ids = {vocabulary[token] for token in special_tokens}
    spellings = re.compile("(" + "|".join(map(re.escape, special_tokens)) + ")")

    def encode(text: str) -> list[int]:
        ids = []
        for index, part in enumerate(spellings.split(text)):  # text and special tokens take turns
            if index % 2:
                ids.append(vocabulary[part])
            else:
                ids += model.encode(part)
        return ids

    def decode(ids: Sequence[int]) -> str:
        return model.decode([int(token) for token in ids if token < len(model) and token not in special_ids]) or ""

    end_id = vocabulary["<EOD>"]
    return Tokenizer(
        name=path,
        vocab_size=len(vocabulary),
        encode=encode,
        decode=decode,
        end_id=end_id,
        pad_id=model.pad_id() if model.pad_id() >= 0 else vocabulary["<PAD>"],
        identity=identify(vocabulary, end_id),
    )
