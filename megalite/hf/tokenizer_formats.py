"""Tokenizers between formats: SentencePiece and tiktoken to tokenizer.json, and tokenizer.json to llama.cpp's model.

transformers' converters are not used. Given a bare SentencePiece model, they apply Llama's settings in place of the
model's own, which gives other ids.

llama.cpp's converter takes a SentencePiece-style vocabulary from tokenizer.model. Without that file it gives every
piece one score, and so merges in the wrong order. Whatever the file's settings are, llama.cpp runs it as plain BPE.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece import sentencepiece_model_pb2 as pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from megalite.errors import Report, UserError

SPACE = "▁"  # as SentencePiece writes it

_ModelProto: Any = pb2.ModelProto  # type: ignore[attr-defined]
_TrainerSpec: Any = pb2.TrainerSpec  # type: ignore[attr-defined]
_Piece = _ModelProto.SentencePiece


def sentencepiece_to_hf(model: SentencePieceProcessor) -> Tokenizer:
    proto = _ModelProto.FromString(model.serialized_model_proto())
    trainer = proto.trainer_spec
    if trainer.model_type not in (_TrainerSpec.UNIGRAM, _TrainerSpec.BPE) or trainer.treat_whitespace_as_suffix:
        raise UserError("tokenizer.json can express only SentencePiece's unigram and BPE, with spaces as prefixes")
    scores = {piece.piece: piece.score for piece in proto.pieces}
    pieces = defaultdict(list)  # by type
    for piece in proto.pieces:
        pieces[piece.type].append(piece.piece)
    byte_fallback = bool(pieces[_Piece.BYTE])
    user_defined = sorted(pieces[_Piece.USER_DEFINED], key=len, reverse=True)

    if trainer.model_type == _TrainerSpec.UNIGRAM:
        backend = Tokenizer(models.Unigram(list(scores.items()), model.unk_id(), byte_fallback=byte_fallback))
    else:
        bpe = models.BPE(
            {piece: token for token, piece in enumerate(scores)},
            _merges(sorted(pieces[_Piece.NORMAL], key=lambda piece: -scores[piece])),
            unk_token=pieces[_Piece.UNKNOWN][0],
            fuse_unk=True,
            byte_fallback=byte_fallback,
            ignore_merges=bool(user_defined),
        )
        backend = Tokenizer(bpe)
    backend.normalizer = _normalizer(proto.normalizer_spec)
    if user_defined:  # these are never split or merged
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, user_defined))), "isolated")
    decoder_steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        decoder_steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoder_steps)
    add_special_tokens(backend, pieces[_Piece.UNKNOWN] + pieces[_Piece.CONTROL])
    return backend


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    if spec.escape_whitespaces:
        steps.append(normalizers.Replace(" ", SPACE))
    return normalizers.Sequence(steps)


def tiktoken_to_hf(special_tokens: list[str], pieces: list[bytes], pattern: str) -> Tokenizer:
    """Convert a TikTokenizer, whose ids are `special_tokens` and then `pieces`."""
    # ByteLevel writes a printable byte as itself, and the others as the code points from 256 on, in order.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
    words = ["".join(letters[byte] for byte in piece) for piece in pieces]
    vocabulary = {word: token for token, word in enumerate(special_tokens + words)}
    backend = Tokenizer(models.BPE(vocabulary, _merges(words), ignore_merges=True))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    backend.decoder = decoders.ByteLevel()
    add_special_tokens(backend, special_tokens)
    return backend


def _merges(ranked_pieces: list[str]) -> list[tuple[str, str]]:
    """Return the merges of SentencePiece and tiktoken, which join any two neighbours that make a piece, best first."""
    known = set(ranked_pieces)
    pairs = ((piece[:split], piece[split:]) for piece in ranked_pieces for split in range(1, len(piece)))
    return [pair for pair in pairs if known.issuperset(pair)]


def add_special_tokens(backend: Tokenizer, tokens: list[str]) -> None:
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in tokens])


def llama_cpp_model(
    backend: Tokenizer, original: bytes | None, probes: Sequence[str], dummy_prefix: bool, report: Report
) -> bytes | None:
    """Return the tokenizer.model that llama.cpp needs, if any, and report where llama.cpp will give other ids.

    `original` is the tokenizer.model that came with the tokenizer. Ids are compared on the texts of `probes`.
    """
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        # Given a unigram tokenizer.model, the converter would go on, and llama.cpp would give other ids.
        report(f"llama.cpp's converter will refuse this model, because its tokenizer is {model['type']} and not BPE")
        return None
    if SPACE not in model["vocab"]:
        return None  # byte-level BPE, which the converter reads from tokenizer.json
    rebuilt = _bpe_to_sentencepiece(backend, model, dummy_prefix)
    try:
        plain_bpe = SentencePieceProcessor(model_proto=rebuilt)  # tokenizes as llama.cpp does
    except RuntimeError:  # no unknown token, a gap in the ids, or only some of the bytes
        report("warning: SentencePiece cannot express this tokenizer, so llama.cpp will refuse it or give other ids")
        return None
    if original is not None and not _has_same_pieces(original, backend):
        original = None

    for text in probes:
        if plain_bpe.encode(text) != backend.encode(text, add_special_tokens=False).ids:
            report(
                "warning: llama.cpp runs this tokenizer without its rules for spaces and Unicode, "
                f"and gives other ids for {text!r}"
            )
            break
    if not model.get("byte_fallback"):
        report("warning: this tokenizer has no byte fallback, so llama.cpp fails on a character that it lacks")
    if not dummy_prefix:
        report(
            "warning: this tokenizer puts no space before a text; for a Qwen family, llama.cpp must be told so "
            "with --override-kv tokenizer.ggml.add_space_prefix=bool:false"
        )
    elif original and any(piece.type == _Piece.USER_DEFINED for piece in _ModelProto.FromString(original).pieces):
        report("warning: llama.cpp puts a space after each user-defined symbol, which SentencePiece does not")
    return original or rebuilt


def _bpe_to_sentencepiece(backend: Tokenizer, bpe: dict[str, Any], dummy_prefix: bool) -> bytes:
    """Return a SentencePiece model that makes the merges of `bpe`, tokenizer.json's "model", and normalizes nothing."""
    scores: dict[str, float] = {}
    for merge in bpe["merges"]:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        scores.setdefault("".join(pair), -len(scores))
    special_tokens = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    byte_fallback = bool(bpe.get("byte_fallback"))
    proto = _ModelProto(
        trainer_spec={"model_type": _TrainerSpec.BPE, "byte_fallback": byte_fallback},
        normalizer_spec={"add_dummy_prefix": dummy_prefix, "remove_extra_whitespaces": False},
    )
    for token in range(len(bpe["vocab"])):
        piece = backend.id_to_token(token) or ""
        if piece == bpe["unk_token"]:
            kind = _Piece.UNKNOWN
        elif piece in special_tokens:
            kind = _Piece.CONTROL
        elif byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            kind = _Piece.BYTE
        else:
            kind = _Piece.NORMAL
        proto.pieces.add(piece=piece, score=scores.get(piece, -len(scores)), type=kind)
    return proto.SerializeToString()


def _has_same_pieces(serialized: bytes, backend: Tokenizer) -> bool:
    """Check a tokenizer.model, which can be left over beside a tokenizer.json that was retrained or extended."""
    try:
        model = SentencePieceProcessor(model_proto=serialized)
    except RuntimeError:  # Llama 3's file of this name holds tiktoken's ranks
        return False
    if len(model) != backend.get_vocab_size(with_added_tokens=False):
        return False
    return all(model.id_to_piece(token) == backend.id_to_token(token) for token in range(len(model)))
