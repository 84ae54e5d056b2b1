"""GPT-2's BPE and Hugging Face tokenizers.

A tokenizer.json runs on `tokenizers` alone, so its ids do not depend on whether `transformers` is installed.
"""

import dataclasses
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, gist, identify
from megalite.errors import UserError

GPT2_END = "<|endoftext|>"
USUAL_ENDS = (GPT2_END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The model's two configs may be all that names the end token, the other stop ids or the tokenizer's class.
HF_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("config.json", "generation_config.json"),
)
_MODEL_KEYS = {"model_type", "tokenizer_class", "auto_map", "bos_token_id", "eos_token_id"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def load_gpt2_bpe(config: TokenizerConfig) -> Tokenizer:
    backend = gpt2_backend(config)
    backend.encode_special_tokens = config.legacy_tokenizer  # as plain text
    return _wrap(backend, str(config.vocab_file), backend.token_to_id(GPT2_END), pad_id=None, add_special_tokens=False)


def gpt2_backend(config: TokenizerConfig) -> tokenizers.Tokenizer:
    vocab_file, merge_file = str(config.vocab_file), str(config.merge_file)
    for flag, path in (("--vocab-file", vocab_file), ("--merge-file", merge_file)):
        if not Path(path).is_file():
            raise UserError(f"{flag} {path}: no such file")
    try:
        vocabulary, merges = tokenizers.models.BPE.read_file(vocab_file, merge_file)
        if config.legacy_tokenizer:
            # Megatron took the first line for a header, and what follows the last newline for nothing.
            lines = Path(merge_file).read_text(encoding="utf-8").split("\n")[1:-1]
            merges = [(first, second) for first, second in map(str.split, lines)]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{vocab_file} and {merge_file} are not a vocab.json and its merges.txt: {error}") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([GPT2_END])
    return backend


def load_huggingface(config: TokenizerConfig) -> Tokenizer:
    file = find_tokenizer_json(str(config.tokenizer_model))
    if needs_transformers(config, file):
        tokenizer = _load_with_transformers(config)
    else:
        tokenizer = _load_tokenizer_json(config, file)
    return dataclasses.replace(tokenizer, declared_stop_ids=_declared_stop_ids(file.parent, tokenizer))


def needs_transformers(config: TokenizerConfig, tokenizer_json: Path) -> bool:
    own_code = runs_own_code(config, tokenizer_json.parent)
    return own_code or config.tokenizer_hf_no_use_fast or not tokenizer_json.is_file()


def runs_own_code(config: TokenizerConfig, folder: Path) -> bool:
    return config.trust_remote_code and "auto_map" in tokenizer_settings(folder)


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, completed by the older special_tokens_map.json."""
    newer = _read_settings(folder / "tokenizer_config.json")
    older = _read_settings(folder / "special_tokens_map.json")
    return older | {key: value for key, value in newer.items() if value is not None}


def model_settings(folder: Path) -> dict[str, Any]:
    """config.json, if it is a model's. A tokenizer.json may lie in a project's folder, beside any file of that name."""
    try:
        settings = _read_settings(folder / "config.json")
    except UserError:
        return {}
    return settings if settings.keys() & _MODEL_KEYS else {}


def _load_tokenizer_json(config: TokenizerConfig, file: Path) -> Tokenizer:
    name = str(config.tokenizer_model)
    settings = tokenizer_settings(file.parent)
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
        ids = add_declared_tokens(backend, settings)
    except Exception as error:
        raise UserError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    # A file saved for inference may cut or pad every text.
    backend.no_truncation()
    backend.no_padding()
    end_id = ids.get("eos_token", ids.get("sep_token"))
    if end_id is None:
        end_id = _undeclared_end(backend, _read_settings(file.with_name("config.json")))
    return _wrap(backend, name, end_id, ids.get("pad_token"), not config.tokenizer_hf_no_include_special_tokens)


def _wrap(
    backend: tokenizers.Tokenizer, name: str, end_id: int | None, pad_id: int | None, add_special_tokens: bool
) -> Tokenizer:
    vocabulary = backend.get_vocab(with_added_tokens=True)
    return Tokenizer(
        name=name,
        vocab_size=max(vocabulary.values(), default=-1) + 1,
        encode=lambda text: backend.encode(text, add_special_tokens=add_special_tokens).ids,
        decode=lambda ids: backend.decode([int(token) for token in ids]),
        end_id=end_id,
        pad_id=pad_id,
        identity=identify(vocabulary, end_id),
    )


def find_tokenizer_json(name: str) -> Path:
    """Where the tokenizer.json of a file, a folder or a name on the Hub is, if it has one."""
    path = Path(name)
    if path.exists():
        return path / "tokenizer.json" if path.is_dir() else path
    missing = f"--tokenizer-model {name}: no such file or folder"
    if not path.is_absolute():
        missing += f" in {Path.cwd()}"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".json", ".model")):
        raise UserError(missing)
    from huggingface_hub import snapshot_download, try_to_load_from_cache  # comes with tokenizers
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError, disable_progress_bars

    disable_progress_bars()  # every rank and worker would draw its own
    try:
        return Path(snapshot_download(name, allow_patterns=list(HF_FILES))) / "tokenizer.json"
    except GatedRepoError:
        cause = "is gated; accept its terms, and log in or set HF_TOKEN"
    except RepositoryNotFoundError:
        cause = "is unknown or private"
    except Exception as error:  # the Hub's client lets those of its HTTP library through
        cause = f"could not be fetched: {gist(error)}"
        with suppress(ValueError):  # of an invalid name
            cached = try_to_load_from_cache(name, "tokenizer.json")
            if isinstance(cached, str):  # offline, a cache that lacks only optional files still serves
                return Path(cached)
    raise UserError(f"{missing}. As a name on the Hugging Face Hub, it {cause}")


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, int]:
    """Add the tokens that only the settings mention, as `transformers` does. Return the id of each role."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            options = {option: token[option] for option in ADDED_TOKEN_OPTIONS if option in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
            known.add(token["content"])
    roles = {role: token_content(settings[role]) for role in ROLES if settings.get(role)}
    extras = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    declared = [*roles.values(), *map(token_content, extras.values() if isinstance(extras, dict) else extras)]
    backend.add_special_tokens([token for token in declared if token not in known])
    return {role: backend.token_to_id(token) for role, token in roles.items()}  # type: ignore[misc]


def token_content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _undeclared_end(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> int | None:
    """The model's end token, or else the only added token that is spelled like one."""
    if isinstance(end_id := settings.get("eos_token_id"), int) and backend.id_to_token(end_id) is not None:
        return end_id
    ends = [index for index, token in backend.get_added_tokens_decoder().items() if token.content in USUAL_ENDS]
    return ends[0] if len(ends) == 1 else None


def _declared_stop_ids(folder: Path, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Those at which `transformers` stops: generation_config.json's, or else config.json's.

    Beside the former, config.json may hold a class's default, so only its special tokens count.
    """
    generation_ids = eos_ids(_read_settings(folder / "generation_config.json"), tokenizer.vocab_size)
    model_ids = eos_ids(model_settings(folder), tokenizer.vocab_size)
    if generation_ids:
        model_ids = [token for token in model_ids if not tokenizer.decode([token])]
    return (*generation_ids, *model_ids)


def eos_ids(settings: dict[str, Any], vocab_size: int) -> list[int]:
    declared = settings.get("eos_token_id")
    listed = declared if isinstance(declared, list) else [declared]
    return [token for token in listed if isinstance(token, int) and 0 <= token < vocab_size]


def auto_tokenizer(config: TokenizerConfig) -> Any:
    name = str(config.tokenizer_model)
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UserError(
            f"loading {name} needs transformers (pip install 'megalite[transformers]'); "
            "without it, only a tokenizer.json can be used as it is"
        ) from None
    try:
        return AutoTokenizer.from_pretrained(
            Path(name).parent if Path(name).is_file() else name,
            use_fast=not config.tokenizer_hf_no_use_fast,
            trust_remote_code=config.trust_remote_code,
        )
    except Exception as error:
        raise UserError(f"transformers cannot load the tokenizer {name}: {gist(error)}") from None


def _load_with_transformers(config: TokenizerConfig) -> Tokenizer:
    loaded = auto_tokenizer(config)
    vocabulary = loaded.get_vocab()
    size = max(len(loaded), max(vocabulary.values(), default=-1) + 1)
    end_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    add_special_tokens = not config.tokenizer_hf_no_include_special_tokens
    return Tokenizer(
        name=str(config.tokenizer_model),
        vocab_size=size,
        encode=lambda text: loaded.encode(text, add_special_tokens=add_special_tokens, verbose=False),
        decode=lambda ids: loaded.decode([int(token) for token in ids if token < size], skip_special_tokens=True),
        end_id=end_id,
        pad_id=loaded.pad_token_id,
        identity=identify(vocabulary, end_id),
    )
