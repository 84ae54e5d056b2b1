"""A run's tokenizer as a tokenizer.json, with settings under which AutoTokenizer runs it as it is."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import sentencepiece
import tokenizers

from megalite.config.tokenizer import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.conversion.families import QWEN2, Family, Settings
from megalite.conversion.files import fetch, read_json, write_json
from megalite.conversion.sentencepiece import convert_sentencepiece
from megalite.conversion.tiktoken import convert_tiktoken
from megalite.conversion.tokenizer_in import TOKENIZER_FILES
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.huggingface import GPT2_END
from megalite.errors import UserError

# What would make transformers change the pipeline of a tokenizer.json.
_OVERRIDES = ("auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "from_slow", "tokenizer_file")
_PROBES = ("The quick brown fox, it's 12345.", "  two  spaces,\ta tab\n\nand lines ", "naïve 日本語 🙂")
_QWEN_WORDS = r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"


@dataclass(frozen=True)
class ExportedTokenizer:
    ids: Settings = field(default_factory=lambda: dict.fromkeys(("bos_token_id", "eos_token_id")))
    backend: tokenizers.Tokenizer | None = None
    settings: Settings = field(default_factory=dict)  # tokenizer_config.json
    source: Path | None = None  # the folder of a Hugging Face tokenizer

    def suits(self, family: Family) -> bool:
        """Beside a qwen2 model, transformers 5 takes only the vocabulary and the merges from a tokenizer.json."""
        return family is not QWEN2 or self.backend is None or json.dumps(_QWEN_WORDS)[1:-1] in self.backend.to_str()

    def write(self, folder: Path) -> None:
        generation = read_json(self.source / "generation_config.json") if self.source else {}
        ends = generation.get("eos_token_id")  # a chat model stops at several
        kept = {"eos_token_id": ends} if isinstance(ends, list) and self.ids["eos_token_id"] in ends else {}
        write_json(folder / "generation_config.json", generation | self.ids | kept)
        if self.backend is None:
            return
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        prefix = bool(getattr(self.backend.pre_tokenizer, "add_prefix_space", False))
        plain = {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": prefix}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}  # generate() refuses token_type_ids
        write_json(folder / "tokenizer_config.json", self.settings | plain | inputs)
        if self.source and (template := self.source / "chat_template.jinja").is_file():
            shutil.copyfile(template, folder / template.name)


def export_tokenizer(
    config: TokenizerConfig, vocab_size: int, identity: str, report: Callable[[str], None]
) -> ExportedTokenizer:
    """`vocab_size` and `identity` are the checkpoint's."""
    try:
        ours = build_tokenizer(config)
        if ours.vocab_size > vocab_size or identity not in ("", ours.identity):
            raise UserError(f"the checkpoint was trained with another tokenizer than {ours.name}")
        backend, settings, source = _convert(config)
    except UserError as error:
        raise UserError(f"{error}; give the tokenizer's flags, or --no-tokenizer to export without one") from None
    if backend is None:
        report(f"no tokenizer is written, because {config.tokenizer_type} has no tokenizer.json")
        return ExportedTokenizer({"bos_token_id": None, "eos_token_id": ours.end_id})

    backend.no_truncation()
    backend.no_padding()
    if differing := [text for text in _PROBES if backend.encode(text).ids != ours.encode(text)]:
        report(f"warning: the exported tokenizer gives other ids than the run's for {differing[0]!r}")
    roles = {"eos_token": ours.end_id, "pad_token": ours.pad_id}
    tokens = {role: backend.id_to_token(index) for role, index in roles.items() if index is not None}
    settings |= {role: token for role, token in tokens.items() if token}  # the others are added by the settings
    bos = settings.get("bos_token")
    bos_id = backend.token_to_id(bos["content"] if isinstance(bos, dict) else bos) if bos else None
    ids = {"bos_token_id": bos_id, "eos_token_id": ours.end_id, "pad_token_id": ours.pad}
    return ExportedTokenizer(ids, backend, settings, source)


def _convert(config: TokenizerConfig) -> tuple[tokenizers.Tokenizer | None, Settings, Path | None]:
    if config.tokenizer_type in SENTENCEPIECE_TYPES:
        model = sentencepiece.SentencePieceProcessor(model_file=config.tokenizer_model)
        roles = {"bos_token": model.bos_id(), "unk_token": model.unk_id()}
        named = {role: model.id_to_piece(index) for role, index in roles.items() if index >= 0}
        return convert_sentencepiece(model), named, None
    if config.tokenizer_type == "GPT2BPETokenizer":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(config.vocab_file), str(config.merge_file)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([GPT2_END])
        return backend, {"bos_token": GPT2_END}, None
    if config.tokenizer_type == "TikTokenizer":
        return convert_tiktoken(config), {"bos_token": "<s>", "unk_token": "<unk>"}, None
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return _convert_huggingface(config)
    return None, {}, None


def _convert_huggingface(config: TokenizerConfig) -> tuple[tokenizers.Tokenizer, Settings, Path]:
    name = str(config.tokenizer_model)
    file = Path(name) if Path(name).is_file() else fetch(name, TOKENIZER_FILES) / "tokenizer.json"
    settings = read_json(file.with_name("special_tokens_map.json"))
    settings |= {key: v for key, v in read_json(file.with_name("tokenizer_config.json")).items() if v is not None}
    if config.trust_remote_code and "auto_map" in settings:
        raise UserError(f"the tokenizer {name} runs code of its own, which a tokenizer.json cannot express")
    if file.is_file() and not config.tokenizer_hf_no_use_fast:
        backend = tokenizers.Tokenizer.from_file(str(file))
    else:
        from transformers import AutoTokenizer  # the run's tokenizer has just been built with it

        loaded = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        if not loaded.is_fast:
            raise UserError(f"transformers cannot express the tokenizer {name} as a tokenizer.json")
        backend, settings = loaded.backend_tokenizer, settings | loaded.special_tokens_map
    bos_id = read_json(file.with_name("config.json")).get("bos_token_id")
    if "bos_token" not in settings and isinstance(bos_id, int) and bos_id in backend.get_added_tokens_decoder():
        settings["bos_token"] = backend.id_to_token(bos_id)
    if config.tokenizer_hf_no_include_special_tokens:
        backend.post_processor = None
    return backend, {key: value for key, value in settings.items() if key not in _OVERRIDES}, file.parent
