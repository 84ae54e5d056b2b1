"""A run's tokenizer as a tokenizer.json, with settings under which other programs tokenize and stop as it does."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor

from megalite.config.tokenizer import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.data.tokenizer import Tokenizer, build_tokenizer
from megalite.data.tokenizer.huggingface import (
    ADDED_TOKEN_OPTIONS,
    GPT2_END,
    ROLES,
    add_declared_tokens,
    auto_tokenizer,
    find_tokenizer_json,
    gpt2_backend,
    model_settings,
    needs_transformers,
    runs_own_code,
    token_content,
    tokenizer_settings,
)
from megalite.data.tokenizer.sentencepiece import legacy_special_tokens
from megalite.errors import UserError
from megalite.hf import llama_cpp
from megalite.hf.families import QWEN2, Family, Settings
from megalite.hf.files import read_json, write_json
from megalite.hf.sentencepiece import convert_sentencepiece
from megalite.hf.tiktoken import convert_tiktoken

# What would make transformers change the pipeline of a tokenizer.json.
_OVERRIDES = (
    *("auto_map", "from_slow", "tokenizer_file", "fix_mistral_regex", "split_special_tokens"),
    *("add_bos_token", "add_eos_token", "add_prefix_space"),
)
_PROBES = ("The quick brown fox, it's 12345.", "two  spaces,\ta tab\n\nand lines ", "naïve ﬁ 日本語 🙂", "  indented")
_QWEN_WORDS = r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class ExportedTokenizer:
    ids: Settings = field(default_factory=lambda: dict.fromkeys(("bos_token_id", "eos_token_id")))  # of both configs
    backend: tokenizers.Tokenizer | None = None
    settings: Settings = field(default_factory=dict)  # tokenizer_config.json
    generation: Settings = field(default_factory=dict)  # the source's generation_config.json
    files: dict[str, bytes] = field(default_factory=dict)  # any others, by name

    def suits(self, family: Family) -> bool:
        """Beside a qwen2 model, transformers 5 takes only the vocabulary and the merges from a tokenizer.json."""
        return family is not QWEN2 or self.backend is None or json.dumps(_QWEN_WORDS)[1:-1] in self.backend.to_str()

    def write(self, folder: Path) -> None:
        write_json(folder / "generation_config.json", self.generation | self.ids)
        if self.backend is None:
            return
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        write_json(folder / "tokenizer_config.json", self.settings)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)


@dataclass
class _Converted:
    """A tokenizer of any type in the terms of `tokenizers`, with what came beside it."""

    backend: tokenizers.Tokenizer
    settings: Settings
    sentencepiece: bytes | None = None  # a tokenizer.model
    generation: Settings = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    model_bos_id: int | None = None  # Qwen's config.json has one, though its tokenizer has no BOS


def export_tokenizer(
    config: TokenizerConfig, vocab_size: int, identity: str, report: Callable[[str], None]
) -> ExportedTokenizer:
    """`vocab_size` and `identity` are the checkpoint's. Every file is read before this returns."""
    try:
        ours = build_tokenizer(config)
        if ours.vocab_size > vocab_size or identity not in ("", ours.identity):
            raise UserError(f"the checkpoint was trained with another tokenizer than {ours.name}")
        converted = _convert(config)
    except UserError as error:
        raise UserError(f"{error}; give the tokenizer's flags, or --no-tokenizer to export without one") from None
    eos_ids = list(ours.stop_ids) if len(ours.stop_ids) > 1 else next(iter(ours.stop_ids), None)
    if converted is None:
        report(f"no tokenizer is written, because {config.tokenizer_type} has no tokenizer.json")
        return ExportedTokenizer({"bos_token_id": None, "eos_token_id": eos_ids})

    backend = converted.backend
    backend.no_truncation()
    backend.no_padding()
    probes = _probe(ours)
    if differing := [text for text, ids in probes.items() if backend.encode(text).ids != ids]:
        report(f"warning: the exported tokenizer gives other ids than the run's for {differing[0]!r}")
    word = next(iter(probes), "")
    dummy_prefix = llama_cpp.adds_dummy_prefix(backend, word)
    settings = _special_token_settings(backend, converted.settings, ours)
    settings |= _marker_settings(backend, settings, word)
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # transformers 4 sets a ByteLevel pre-tokenizer to this, and llama.cpp its dummy prefix.
        "add_prefix_space": getattr(backend.pre_tokenizer, "add_prefix_space", dummy_prefix),
        "model_input_names": ["input_ids", "attention_mask"],  # generate() refuses token_type_ids
    }

    bos_id = backend.token_to_id(settings["bos_token"]) if settings["bos_token"] else None
    if bos_id is not None and bos_id not in (ours.end_id, *ours.encode("")):
        report(
            f"warning: the tokenizer declares the BOS {settings['bos_token']} but does not add it; unless the model "
            f"was trained on it, give lm-evaluation-harness prefix_token_id={ours.end_id} in its --model_args"
        )
    files = dict(converted.files)
    if model := llama_cpp.tokenizer_model(backend, converted.sentencepiece, list(probes), dummy_prefix, report):
        files["tokenizer.model"] = model
    for warning in llama_cpp.stop_warnings(backend, ours.stop_ids):
        report(warning)
    ids = {
        "bos_token_id": converted.model_bos_id if bos_id is None else bos_id,
        "eos_token_id": eos_ids,
        "pad_token_id": ours.pad,
    }
    return ExportedTokenizer(ids, backend, settings, converted.generation, files)


def _probe(ours: Tokenizer) -> dict[str, list[int]]:
    probes = {}
    for text in _PROBES:
        with suppress(UserError):  # a vocabulary of words without an unknown token
            probes[text] = ours.encode(text)
    return probes


def _special_token_settings(backend: tokenizers.Tokenizer, source: Settings, ours: Tokenizer) -> Settings:
    """`source` with its special tokens in the one form that transformers 4 and 5 and llama.cpp all read."""
    settings = {key: value for key, value in source.items() if key not in _OVERRIDES}
    settings |= {role: token_content(source[role]) for role in ROLES if source.get(role)}
    settings.setdefault("bos_token", None)
    for role, token in (("eos_token", ours.end_id), ("pad_token", ours.pad_id)):
        if token is not None:
            settings[role] = backend.id_to_token(token)

    # transformers 5 calls the list extra_special_tokens. 4 keeps that name for a dict, and fails on a list.
    listed = settings.pop("additional_special_tokens", None) or []
    extras = settings.pop("extra_special_tokens", None) or {}
    if isinstance(extras, list):
        listed, extras = [*listed, *extras], {}
    known = backend.get_vocab()  # transformers would give any other token an id that the model lacks
    listed = [token for token in map(token_content, listed) if token in known]
    extras = {name: token_content(token) for name, token in extras.items() if token_content(token) in known}
    if listed:
        settings["additional_special_tokens"] = list(dict.fromkeys(listed))
    if extras:
        settings["extra_special_tokens"] = extras

    # llama.cpp finds the end token among the added tokens, and takes those beyond tokenizer.model from the settings.
    add_declared_tokens(backend, settings)
    settings["added_tokens_decoder"] = {
        str(index): {option: getattr(token, option) for option in ("content", *ADDED_TOKEN_OPTIONS)}
        for index, token in sorted(backend.get_added_tokens_decoder().items())
    }
    return settings


def _marker_settings(backend: tokenizers.Tokenizer, settings: Settings, text: str) -> Settings:
    """Say what the post-processor puts around a text. Unless told, llama.cpp adds a BOS to most vocabularies."""
    encoding = backend.encode(text)
    added = encoding.special_tokens_mask
    begins = bool(added) and added[0] == 1
    ends = bool(added) and added[-1] == 1 and encoding.tokens[-1] == settings.get("eos_token")
    markers: Settings = {"add_bos_token": begins, "add_eos_token": ends}
    if begins:
        markers["bos_token"] = backend.id_to_token(encoding.ids[0])
    return markers


def _convert(config: TokenizerConfig) -> _Converted | None:
    """Only a BOS that the data holds is declared, because lm-evaluation-harness conditions each text on it."""
    if config.tokenizer_type in SENTENCEPIECE_TYPES:
        return _convert_sentencepiece(config)
    if config.tokenizer_type == "GPT2BPETokenizer":
        return _Converted(gpt2_backend(config), {"bos_token": GPT2_END})  # the end token precedes each document
    if config.tokenizer_type == "TikTokenizer":
        return _Converted(convert_tiktoken(config), {"unk_token": "<unk>"})
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return _convert_huggingface(config)
    return None


def _convert_sentencepiece(config: TokenizerConfig) -> _Converted:
    model = SentencePieceProcessor(model_file=config.tokenizer_model)
    backend = convert_sentencepiece(model)
    if config.appends_special_tokens:
        special_tokens = legacy_special_tokens(model, config.vocab_extra_ids)
        backend.add_special_tokens([tokenizers.AddedToken(token, normalized=False) for token in special_tokens])
    elif config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer":
        bos = model.id_to_piece(model.bos_id())
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, model.bos_id())]
        )
    return _Converted(backend, {"unk_token": model.id_to_piece(model.unk_id())}, model.serialized_model_proto())


def _convert_huggingface(config: TokenizerConfig) -> _Converted:
    name = str(config.tokenizer_model)
    file = find_tokenizer_json(name)
    folder = file.parent
    settings = tokenizer_settings(folder)
    if runs_own_code(config, folder):
        raise UserError(f"the tokenizer {name} runs code of its own, which a tokenizer.json cannot express")
    if needs_transformers(config, file):
        loaded = auto_tokenizer(config)
        if not loaded.is_fast:
            raise UserError(f"transformers cannot express the tokenizer {name} as a tokenizer.json")
        backend = loaded.backend_tokenizer
        settings |= loaded.special_tokens_map
    else:
        backend = tokenizers.Tokenizer.from_file(str(file))
        add_declared_tokens(backend, settings)

    converted = _Converted(backend, settings, generation=read_json(folder / "generation_config.json"))
    if (folder / _TEMPLATE).is_file():
        converted.files[_TEMPLATE] = (folder / _TEMPLATE).read_bytes()
    if (folder / "tokenizer.model").is_file():
        converted.sentencepiece = (folder / "tokenizer.model").read_bytes()
    model = model_settings(folder)
    bos_id = model.get("bos_token_id")
    if isinstance(bos_id, int) and bos_id in backend.get_added_tokens_decoder():
        converted.model_bos_id = bos_id
    gpt2_class = model.get("model_type") == "gpt2" and "tokenizer_class" not in settings
    if gpt2_class and backend.token_to_id(GPT2_END) is not None:
        settings.setdefault("bos_token", GPT2_END)  # OpenAI's files leave it to their class
    if config.tokenizer_hf_no_include_special_tokens:
        _drop_markers(converted)
    return converted


def _drop_markers(converted: _Converted) -> None:
    """The run's data had no BOS. A chat template that needs one keeps it declared."""
    backend, settings = converted.backend, converted.settings
    markers = backend.encode("").tokens
    backend.post_processor = None
    templates = json.dumps(settings.get("chat_template")).encode() + converted.files.get(_TEMPLATE, b"")
    bos = token_content(settings.get("bos_token") or "")
    if bos in markers and b"bos_token" not in templates:
        settings["bos_token"] = None
        converted.model_bos_id = None
