"""A SentencePiece model as a pipeline of the `tokenizers` library, and the reverse.

Given the bare model, transformers applies Llama's settings in place of the model's own, which gives other ids.
"""

import re
import struct
from collections import defaultdict
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from megalite.errors import UserError

# Field numbers and values of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _BYTE_FALLBACK = 1, 2, 35
_PIECE_TYPE, _NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 3, 1, 2, 3, 4, 6
_MODEL_TYPE, _UNIGRAM, _BPE, _SPACE_AS_SUFFIX = 3, 1, 2, 24
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5

SPACE = "▁"


def convert_sentencepiece(model: SentencePieceProcessor) -> Tokenizer:
    proto = _fields(model.serialized_model_proto())
    trainer, rules = (_message(b"".join(proto[part])) for part in (_TRAINER, _NORMALIZER))
    kind = trainer.get(_MODEL_TYPE, _UNIGRAM)
    if kind not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise UserError("tokenizer.json can express only SentencePiece's unigram and BPE, with spaces as prefixes")
    scores = {model.id_to_piece(index): model.get_score(index) for index in range(len(model))}
    pieces = defaultdict(list)
    for piece, entry in zip(scores, proto[_PIECES], strict=True):
        pieces[_message(entry).get(_PIECE_TYPE, _NORMAL)].append(piece)

    if kind == _UNIGRAM:
        backend = Tokenizer(models.Unigram(list(scores.items()), model.unk_id(), byte_fallback=bool(pieces[_BYTE])))
    else:
        backend = Tokenizer(_bpe(scores, pieces))
    backend.normalizer = _normalizer(rules)
    if symbols := sorted(pieces[_USER_DEFINED], key=len, reverse=True):  # these are never split or merged
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    strip = [decoders.Strip(" ", left=1)] if rules.get(_DUMMY_PREFIX, True) else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in pieces[_UNKNOWN] + pieces[_CONTROL]])
    return backend


def has_user_defined_symbols(serialized: bytes) -> bool:
    return any(_message(entry).get(_PIECE_TYPE) == _USER_DEFINED for entry in _fields(serialized)[_PIECES])


def sentencepiece_of_bpe(backend: Tokenizer, bpe: dict[str, Any], dummy_prefix: bool) -> bytes | None:
    """A model that makes the merges of `bpe`, tokenizer.json's "model", and normalizes nothing.

    None if SentencePiece cannot hold the vocabulary.
    """
    scores: dict[str, float] = {}
    for merge in bpe["merges"]:
        halves = merge.split(" ") if isinstance(merge, str) else merge
        scores.setdefault("".join(halves), -len(scores))
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    byte_fallback = bool(bpe.get("byte_fallback"))
    serialized = []
    for index in range(len(bpe["vocab"])):
        piece = backend.id_to_token(index) or ""
        if piece == bpe["unk_token"]:
            kind = _UNKNOWN
        elif piece in special:
            kind = _CONTROL
        elif byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            kind = _BYTE
        else:
            kind = _NORMAL
        score = float(scores.get(piece, -len(scores)))
        entry = _serialize({_PIECE_TEXT: piece.encode(), _PIECE_SCORE: score, _PIECE_TYPE: kind})
        serialized.append(_serialize({_PIECES: entry}))
    trainer = _serialize({_MODEL_TYPE: _BPE, _BYTE_FALLBACK: byte_fallback})
    rules = _serialize({_DUMMY_PREFIX: dummy_prefix, _REMOVE_EXTRA_SPACES: False})
    model = b"".join(serialized) + _serialize({_TRAINER: trainer, _NORMALIZER: rules})
    try:
        SentencePieceProcessor(model_proto=model)
    except RuntimeError:  # no unknown token, a gap in the ids, or only some of the bytes
        return None
    return model


def _bpe(scores: dict[str, float], pieces: dict[int, list[str]]) -> models.BPE:
    """SentencePiece joins any two neighbours that make a piece, the piece of the best score first."""
    normal = set(pieces[_NORMAL])
    ranked = sorted(pieces[_NORMAL], key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return models.BPE(
        {piece: index for index, piece in enumerate(scores)},
        [pair for pair in halves if normal.issuperset(pair)],
        unk_token=pieces[_UNKNOWN][0],
        fuse_unk=True,
        byte_fallback=bool(pieces[_BYTE]),
        ignore_merges=bool(pieces[_USER_DEFINED]),
    )


def _normalizer(rules: dict[int, Any]) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if rules.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(rules[_CHARACTER_MAP]))
    if rules.get(_REMOVE_EXTRA_SPACES, True):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if rules.get(_DUMMY_PREFIX, True):
        steps.append(normalizers.Prepend(" "))
    if rules.get(_ESCAPE_SPACES, True):
        steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)


def _message(data: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _fields(data).items()}


def _fields(data: bytes) -> dict[int, list[Any]]:
    """The fields of a protobuf message that SentencePiece itself has just written. It spares us a dependency."""
    fields, position = defaultdict(list), 0
    while position < len(data):
        key, position = _varint(data, position)
        if key % 8 == 0:
            value, position = _varint(data, position)
            fields[key // 8].append(value)
        else:
            size, position = _varint(data, position) if key % 8 == 2 else ({1: 8, 5: 4}[key % 8], position)
            fields[key // 8].append(data[position : position + size])  # type: ignore[arg-type]
            position += size
    return fields


def _varint(data: bytes, position: int) -> tuple[int, int]:
    end = next(index for index in range(position, len(data)) if data[index] < 128) + 1
    return sum((byte & 127) << 7 * place for place, byte in enumerate(data[position:end])), end


def _serialize(fields: dict[int, bytes | float | int]) -> bytes:
    parts = []
    for number, value in fields.items():
        if isinstance(value, bytes):
            parts += [_as_varint(number * 8 + 2), _as_varint(len(value)), value]
        elif isinstance(value, float):
            parts += [_as_varint(number * 8 + 5), struct.pack("<f", value)]
        else:
            parts += [_as_varint(number * 8), _as_varint(value)]
    return b"".join(parts)


def _as_varint(value: int) -> bytes:
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])
