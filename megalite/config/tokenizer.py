"""Flags for the tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import OnResume, flag, flag_name

SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")

# The fields that each type of tokenizer cannot do without.
TOKENIZER_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(SENTENCEPIECE_TYPES, ("tokenizer_model",)),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "TikTokenizer": ("tokenizer_model",),
    "NullTokenizer": ("vocab_size",),
}


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """Tokenizer."""

    RESUME: ClassVar[OnResume] = "checked"  # by the tokenizer's identity, which covers only the vocabulary

    tokenizer_type: str = flag("GPT2BPETokenizer", f"one of {', '.join(TOKENIZER_NEEDS)}")
    tokenizer_model: str | None = flag(None, "SentencePiece model, or Hugging Face name, folder or tokenizer.json")
    vocab_file: str | None = flag(None, "vocab.json of GPT2BPETokenizer")
    merge_file: str | None = flag(None, "merges.txt of GPT2BPETokenizer")
    vocab_size: int | None = flag(
        None, "NullTokenizer's last id, which ends a document; TikTokenizer's size", at_least=1
    )
    null_tokenizer_eod_id: int | None = flag(None, "NullTokenizer's end-of-document id", at_least=0)
    null_tokenizer_pad_id: int = flag(
        -1, "NullTokenizer's id that gets no loss; -1 means none", at_least=-1, resume="listed"
    )
    null_tokenizer_stop_ids: tuple[int, ...] = flag(
        (), "NullTokenizer's other ids that end generation", at_least=0, replaceable=True, resume="free"
    )
    legacy_tokenizer: bool = flag(
        False, "give the ids of Megatron's tokenizers up to 0.14", replaceable=True, resume="listed"
    )
    vocab_extra_ids: int = flag(
        0, "<extra_id_N> tokens that the legacy SentencePieceTokenizer appends", at_least=0, replaceable=True
    )
    tiktoken_pattern: str | None = flag(
        None, "how TikTokenizer cuts text into words (v2)", choices=("v1", "v2"), resume="listed"
    )
    tiktoken_num_special_tokens: int = flag(1000, "ids that TikTokenizer keeps for special tokens", at_least=1)
    tiktoken_special_tokens: tuple[str, ...] = flag((), "the first of them, which must include <unk> <s> </s>")
    tokenizer_hf_include_special_tokens: bool = flag(False, "let HuggingFaceTokenizer add BOS and the like (default)")
    tokenizer_hf_no_include_special_tokens: bool = flag(
        False, "stop HuggingFaceTokenizer adding BOS and the like", resume="listed"
    )
    tokenizer_hf_use_fast: bool = flag(False, "run HuggingFaceTokenizer on the tokenizers library (default)")
    tokenizer_hf_no_use_fast: bool = flag(False, "load HuggingFaceTokenizer through transformers, with use_fast=False")
    trust_remote_code: bool = flag(False, "let a Hugging Face tokenizer run the code that comes with it")

    @property
    def appends_special_tokens(self) -> bool:
        """Whether <EOD> and the like follow the vocabulary. Only then has --vocab-extra-ids an effect."""
        return self.legacy_tokenizer and self.tokenizer_type == "SentencePieceTokenizer"

    def problems(self) -> Iterator[str]:
        if self.tokenizer_type not in TOKENIZER_NEEDS:
            yield f"--tokenizer-type {self.tokenizer_type} is not supported; choose from {', '.join(TOKENIZER_NEEDS)}"
        elif missing := [flag_name(name) for name in TOKENIZER_NEEDS[self.tokenizer_type] if not getattr(self, name)]:
            yield f"--tokenizer-type {self.tokenizer_type} needs {' and '.join(missing)}"
        for choice in ("include_special_tokens", "use_fast"):
            on, off = f"tokenizer_hf_{choice}", f"tokenizer_hf_no_{choice}"
            if getattr(self, on) and getattr(self, off):
                yield f"{flag_name(on)} contradicts {flag_name(off)}"
