"""What llama.cpp needs of an exported tokenizer, and where it will not follow it.

Its converter takes a SentencePiece-style vocabulary from tokenizer.model. Without that file it gives every piece one
score, and so merges in the wrong order. Whatever the file's settings are, llama.cpp runs it as plain BPE.
"""

import json
from collections.abc import Callable, Iterator, Sequence

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from megalite.hf.sentencepiece import SPACE, has_user_defined_symbols, sentencepiece_of_bpe

# The converter keeps one end token. Beside it, llama.cpp stops at tokens with these spellings, among others.
_KNOWN_STOPS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
)


def adds_dummy_prefix(backend: Tokenizer, text: str) -> bool:
    """Whether a word at the start of a text is tokenized as if a space came before it."""
    tokens = backend.encode(text, add_special_tokens=False).tokens
    return "".join(tokens).startswith(SPACE)


def tokenizer_model(
    backend: Tokenizer,
    original: bytes | None,
    probes: Sequence[str],
    dummy_prefix: bool,
    report: Callable[[str], None],
) -> bytes | None:
    """The content of tokenizer.model, if the tokenizer needs one. `probes` are texts to compare ids on."""
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        # Given a unigram tokenizer.model, the converter would go on, and llama.cpp would give other ids.
        report(f"llama.cpp's converter will refuse this model, because its tokenizer is {model['type']} and not BPE")
        return None
    if SPACE not in model["vocab"]:
        return None  # byte-level BPE, which the converter reads from tokenizer.json
    rebuilt = sentencepiece_of_bpe(backend, model, dummy_prefix)
    if rebuilt is None:
        report("warning: SentencePiece cannot express this tokenizer, so llama.cpp will refuse it or give other ids")
        return None
    if original is not None and not _has_same_pieces(original, backend):
        original = None

    plain = SentencePieceProcessor(model_proto=rebuilt)  # tokenizes as llama.cpp does
    differing = [text for text in probes if plain.encode(text) != backend.encode(text, add_special_tokens=False).ids]
    if differing:
        report(
            "warning: llama.cpp runs this tokenizer without its rules for spaces and Unicode, "
            f"and gives other ids for {differing[0]!r}"
        )
    if not model.get("byte_fallback"):
        report("warning: this tokenizer has no byte fallback, so llama.cpp fails on a character that it lacks")
    if original is not None and dummy_prefix and has_user_defined_symbols(original):
        report("warning: llama.cpp puts a space after each user-defined symbol, which SentencePiece does not")
    if not dummy_prefix:
        report(
            "warning: this tokenizer puts no space before a text; for a Qwen family, llama.cpp must be told so "
            "with --override-kv tokenizer.ggml.add_space_prefix=bool:false"
        )
    return original or rebuilt


def stop_warnings(backend: Tokenizer, stop_ids: Sequence[int]) -> Iterator[str]:
    for token in stop_ids[1:]:
        spelling = backend.id_to_token(token)
        if spelling not in _KNOWN_STOPS:
            yield (
                f"warning: llama.cpp's converter keeps one end token; to stop at {spelling} too, "
                f"run llama.cpp with --override-kv tokenizer.ggml.eot_token_id=int:{token}"
            )


def _has_same_pieces(serialized: bytes, backend: Tokenizer) -> bool:
    """A tokenizer.model can be left over beside a tokenizer.json that was retrained or extended."""
    try:
        model = SentencePieceProcessor(model_proto=serialized)
    except RuntimeError:  # Llama 3's file of this name holds tiktoken's ranks
        return False
    if len(model) != backend.get_vocab_size(with_added_tokens=False):
        return False
    return all(model.id_to_piece(token) == backend.id_to_token(token) for token in range(len(model)))
