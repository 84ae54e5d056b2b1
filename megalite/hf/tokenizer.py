"""The tokenizer of a converted model.

Import copies its files. Export writes a tokenizer.json, with settings under which transformers 4 and 5,
lm-evaluation-harness and llama.cpp tokenize and stop as the run did.
"""

import dataclasses
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from megalite.checkpoint.format import TOKENIZER_FOLDER
from megalite.config.data import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.data.tokenizer import build_tokenizer, huggingface, megatron
from megalite.data.tokenizer.base import Tokenizer
from megalite.data.tokenizer.huggingface import GPT2_END, eos_token_ids, read_json_object, token_content
from megalite.errors import Report, UserError
from megalite.hf import tokenizer_formats
from megalite.hf.config import HFModel
from megalite.hf.family import Family
from megalite.hf.files import write_json

# The settings that would make transformers change the pipeline of a tokenizer.json.
_PIPELINE_OVERRIDES = (
    *("auto_map", "from_slow", "tokenizer_file", "fix_mistral_regex", "split_special_tokens"),
    *("add_bos_token", "add_eos_token", "add_prefix_space"),
)
_PROBES = ("The quick brown fox, it's 12345.", "two  spaces,\ta tab\n\nand lines ", "naïve ﬁ 日本語 🙂", "  indented")
_CHAT_TEMPLATE = "chat_template.jinja"
# llama.cpp's converter keeps one end token. Beside it, llama.cpp stops at tokens with these spellings, among others.
_LLAMA_CPP_STOP_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|im_end|>", "<|end|>", "<end_of_turn>"),
)


def import_tokenizer(source: Path, vocab_size: int, temporary: Path, root: Path) -> tuple[TokenizerConfig, Tokenizer]:
    """Copy the tokenizer's files into `temporary`, which will become `root`. Return the config to store, too."""
    copy = temporary / TOKENIZER_FOLDER
    copy.mkdir()
    for file in huggingface.HF_FILES:
        if (source / file).is_file():
            shutil.copyfile(source / file, copy / file)
    config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(copy))
    try:
        tokenizer = build_tokenizer(config)
        if tokenizer.vocab_size > vocab_size:
            raise UserError(f"the tokenizer has {tokenizer.vocab_size} ids, but the model only {vocab_size}")
    except UserError as error:
        cause = str(error).replace(str(copy), str(source))
        raise UserError(f"{cause}; --no-tokenizer imports the weights alone") from None
    return dataclasses.replace(config, tokenizer_model=str(root.resolve() / TOKENIZER_FOLDER)), tokenizer


def null_tokenizer_config(source: Path, model: HFModel) -> TokenizerConfig:
    """Return a NullTokenizer with the model's vocabulary size and stop ids. config.json's first ends a document."""
    stop_ids = eos_token_ids(model.hf_config, model.vocab_size)
    stop_ids += eos_token_ids(read_json_object(source / "generation_config.json"), model.vocab_size)
    last_id = model.vocab_size - 1
    end_id, *other_ids = dict.fromkeys(stop_ids or [last_id])
    config = TokenizerConfig(tokenizer_type="NullTokenizer", null_tokenizer_stop_ids=tuple(other_ids))
    if end_id == last_id:
        return dataclasses.replace(config, vocab_size=last_id)
    return dataclasses.replace(config, vocab_size=model.vocab_size, null_tokenizer_eod_id=end_id)


@dataclass
class ExportedTokenizer:
    backend: tokenizers.Tokenizer | None = None  # tokenizer.json
    settings: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json
    generation_config: dict[str, Any] = field(default_factory=dict)
    other_files: dict[str, bytes] = field(default_factory=dict)
    # For config.json and generation_config.json.
    token_ids: dict[str, Any] = field(default_factory=lambda: {"bos_token_id": None, "eos_token_id": None})

    def works_with(self, family: Family) -> bool:
        """Return whether AutoTokenizer gives this tokenizer's ids beside a model of the family."""
        if self.backend is None or family.tokenizer_pattern is None:
            return True
        return json.dumps(family.tokenizer_pattern).strip('"') in self.backend.to_str()

    def write(self, folder: Path) -> None:
        write_json(folder / "generation_config.json", self.generation_config | self.token_ids)
        if self.backend is not None:
            (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
            write_json(folder / "tokenizer_config.json", self.settings)
        for name, content in self.other_files.items():
            (folder / name).write_bytes(content)


def export_tokenizer(config: TokenizerConfig, vocab_size: int, identity: str, report: Report) -> ExportedTokenizer:
    """Convert a run's tokenizer in memory. `vocab_size` and `identity` are the checkpoint's."""
    try:
        tokenizer = build_tokenizer(config)
        if tokenizer.vocab_size > vocab_size or identity not in ("", tokenizer.identity):
            raise UserError(f"the checkpoint was trained with another tokenizer than {tokenizer.name}")
        exported = _convert(config, tokenizer)
    except UserError as error:
        raise UserError(f"{error}; give the tokenizer's flags, or --no-tokenizer to export without one") from None
    stop_ids = list(tokenizer.stop_ids)
    if stop_ids:
        exported.token_ids["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
    backend = exported.backend
    if backend is None:
        report(f"no tokenizer is written, because {config.tokenizer_type} has no tokenizer.json")
        return exported
    exported.token_ids["pad_token_id"] = tokenizer.pad

    probes = {}
    for text in _PROBES:
        with suppress(UserError):  # from a vocabulary of words without an unknown token
            probes[text] = tokenizer.encode(text)
    differing = [text for text, ids in probes.items() if backend.encode(text).ids != ids]
    if differing:
        report(f"warning: the exported tokenizer gives other ids than the run's for {differing[0]!r}")
    text = next(iter(probes), "")
    # With a dummy prefix, the first word of a text is tokenized as if a space came before it.
    dummy_prefix = "".join(backend.encode(text, add_special_tokens=False).tokens).startswith(tokenizer_formats.SPACE)

    settings = _special_token_settings(backend, exported.settings, tokenizer)
    settings |= _post_processor_settings(backend, settings.get("eos_token"), text)
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    # transformers 4 sets a ByteLevel pre-tokenizer to this, and llama.cpp its dummy prefix.
    settings["add_prefix_space"] = getattr(backend.pre_tokenizer, "add_prefix_space", dummy_prefix)
    settings["model_input_names"] = ["input_ids", "attention_mask"]  # generate() refuses token_type_ids
    exported.settings = settings

    bos_id = backend.token_to_id(settings["bos_token"]) if settings["bos_token"] else None
    if bos_id is not None:
        exported.token_ids["bos_token_id"] = bos_id
        if bos_id not in (tokenizer.end_id, *tokenizer.encode("")):
            report(
                f"warning: the tokenizer declares the BOS {settings['bos_token']} but does not add it; unless the model"
                f" was trained on it, give lm-evaluation-harness prefix_token_id={tokenizer.end_id} in its --model_args"
            )

    original = exported.other_files.pop("tokenizer.model", None)
    sentencepiece = tokenizer_formats.llama_cpp_model(backend, original, list(probes), dummy_prefix, report)
    if sentencepiece:
        exported.other_files["tokenizer.model"] = sentencepiece
    for token in stop_ids[1:]:
        if backend.id_to_token(token) not in _LLAMA_CPP_STOP_TOKENS:
            report(
                f"warning: llama.cpp's converter keeps one end token; to stop at {backend.id_to_token(token)} too, "
                f"run llama.cpp with --override-kv tokenizer.ggml.eot_token_id=int:{token}"
            )
    return exported


def _special_token_settings(
    backend: tokenizers.Tokenizer, source: dict[str, Any], tokenizer: Tokenizer
) -> dict[str, Any]:
    """Return `source` with its special tokens in the one form that transformers 4 and 5 and llama.cpp all read."""
    settings = {key: value for key, value in source.items() if key not in _PIPELINE_OVERRIDES}
    settings |= {role: token_content(source[role]) for role in huggingface.TOKEN_ROLES if source.get(role)}
    settings.setdefault("bos_token", None)
    for role, token in (("eos_token", tokenizer.end_id), ("pad_token", tokenizer.pad_id)):
        if token is not None:
            settings[role] = backend.id_to_token(token)

    # transformers 5 calls the list extra_special_tokens. 4 keeps that name for a dict, and fails on a list.
    listed = settings.pop("additional_special_tokens", None) or []
    named = settings.pop("extra_special_tokens", None) or {}
    if isinstance(named, list):
        listed = [*listed, *named]
        named = {}
    known = backend.get_vocab()  # transformers would give any other token an id that the model lacks
    listed = [token for token in map(token_content, listed) if token in known]
    named = {name: token_content(token) for name, token in named.items() if token_content(token) in known}
    if listed:
        settings["additional_special_tokens"] = list(dict.fromkeys(listed))
    if named:
        settings["extra_special_tokens"] = named

    # llama.cpp finds the end token among the added tokens, and takes those beyond tokenizer.model from the settings.
    huggingface.add_declared_tokens(backend, settings)
    settings["added_tokens_decoder"] = {
        str(token_id): {option: getattr(token, option) for option in ("content", *huggingface.ADDED_TOKEN_OPTIONS)}
        for token_id, token in sorted(backend.get_added_tokens_decoder().items())
    }
    return settings


def _post_processor_settings(backend: tokenizers.Tokenizer, eos_token: str | None, text: str) -> dict[str, Any]:
    """Say what the post-processor puts around a text. Unless told, llama.cpp adds a BOS to most vocabularies."""
    encoding = backend.encode(text)
    adds_bos = encoding.special_tokens_mask[:1] == [1]
    adds_eos = encoding.special_tokens_mask[-1:] == [1] and encoding.tokens[-1] == eos_token
    settings: dict[str, Any] = {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
    if adds_bos:
        settings["bos_token"] = backend.id_to_token(encoding.ids[0])
    return settings


def _convert(config: TokenizerConfig, tokenizer: Tokenizer) -> ExportedTokenizer:
    """Convert any type. Only a BOS that the data holds is declared: lm-evaluation-harness conditions texts on it."""
    if config.tokenizer_type in SENTENCEPIECE_TYPES:
        return _convert_sentencepiece(config, tokenizer.backend)
    if config.tokenizer_type == "GPT2BPETokenizer":
        return ExportedTokenizer(_copy(tokenizer.backend), {"bos_token": GPT2_END})  # it precedes each document
    if config.tokenizer_type == "TikTokenizer":
        special_tokens = megatron.tiktoken_special_tokens(config)
        pieces = tokenizer.backend.decode_tokens_bytes(range(len(special_tokens), tokenizer.vocab_size))
        pattern = megatron.TIKTOKEN_PATTERNS[config.tiktoken_pattern or "v2"]
        backend = tokenizer_formats.tiktoken_to_hf(special_tokens, pieces, pattern)
        return ExportedTokenizer(backend, {"unk_token": "<unk>"})
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return _convert_huggingface(config, tokenizer)
    return ExportedTokenizer()


def _convert_sentencepiece(config: TokenizerConfig, model: Any) -> ExportedTokenizer:
    backend = tokenizer_formats.sentencepiece_to_hf(model)
    if config.appends_special_tokens:
        tokenizer_formats.add_special_tokens(backend, megatron.legacy_special_tokens(model, config.vocab_extra_ids))
    elif config.legacy_tokenizer and config.tokenizer_type == "Llama2Tokenizer":
        bos = model.id_to_piece(model.bos_id())
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, model.bos_id())]
        )
    settings = {"unk_token": model.id_to_piece(model.unk_id())}
    return ExportedTokenizer(backend, settings, other_files={"tokenizer.model": model.serialized_model_proto()})


def _convert_huggingface(config: TokenizerConfig, tokenizer: Tokenizer) -> ExportedTokenizer:
    folder = tokenizer.folder
    assert folder is not None
    settings = huggingface.read_tokenizer_config(folder)
    if huggingface.runs_remote_code(config, folder):
        raise UserError(f"the tokenizer {tokenizer.name} runs code of its own, which a tokenizer.json cannot express")
    if isinstance(tokenizer.backend, tokenizers.Tokenizer):
        backend = _copy(tokenizer.backend)
    elif tokenizer.backend.is_fast:
        backend = _copy(tokenizer.backend.backend_tokenizer)
        settings |= tokenizer.backend.special_tokens_map
    else:
        raise UserError(f"transformers cannot express the tokenizer {tokenizer.name} as a tokenizer.json")

    exported = ExportedTokenizer(backend, settings, read_json_object(folder / "generation_config.json"))
    for name in (_CHAT_TEMPLATE, "tokenizer.model"):
        if (folder / name).is_file():
            exported.other_files[name] = (folder / name).read_bytes()
    model_config = huggingface.read_model_config(folder)
    bos_id = model_config.get("bos_token_id")  # Qwen's config.json has one, though its tokenizer has no BOS
    if isinstance(bos_id, int) and bos_id in backend.get_added_tokens_decoder():
        exported.token_ids["bos_token_id"] = bos_id
    gpt2_class = model_config.get("model_type") == "gpt2" and "tokenizer_class" not in settings
    if gpt2_class and backend.token_to_id(GPT2_END) is not None:
        settings.setdefault("bos_token", GPT2_END)  # OpenAI's files leave it to their class

    if config.tokenizer_hf_no_include_special_tokens:
        # The run's data had no BOS, so it stays declared only for a chat template that uses it.
        added_tokens = backend.encode("").tokens
        backend.post_processor = None
        templates = json.dumps(settings.get("chat_template")).encode() + exported.other_files.get(_CHAT_TEMPLATE, b"")
        if token_content(settings.get("bos_token") or "") in added_tokens and b"bos_token" not in templates:
            settings["bos_token"] = None
            exported.token_ids["bos_token_id"] = None
    return exported


def _copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy to change, without truncation or padding. The run's tokenizer stays, to compare ids with."""
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.no_truncation()
    copy.no_padding()
    return copy
