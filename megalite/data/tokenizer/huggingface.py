"""HuggingFaceTokenizer, from a tokenizer.json, a folder or a name on the Hub.

A tokenizer.json runs on the `tokenizers` library alone, so its ids do not depend on whether `transformers` is
installed. Only a tokenizer that cannot run that way goes through `AutoTokenizer`.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from megalite.config.data import TokenizerConfig
from megalite.data.tokenizer.base import Tokenizer, error_summary, vocabulary_hash
from megalite.errors import UserError

GPT2_END = "<|endoftext|>"
TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The model's two configs may be all that names the end token, the other stop ids or the tokenizer's class.
HF_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("config.json", "generation_config.json"),
)
_USUAL_END_TOKENS = (GPT2_END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_MODEL_CONFIG_KEYS = {"model_type", "tokenizer_class", "auto_map", "bos_token_id", "eos_token_id"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# In an auto_map, "owner/repository--module.Class" names code in another repository.
_OTHER_REPOSITORY = re.compile(rb'"[\w./-]+--(\w+\.\w+)"')


def load_huggingface(config: TokenizerConfig) -> Tokenizer:
    tokenizer_json = _find_tokenizer_json(str(config.tokenizer_model))
    folder = tokenizer_json.parent
    if runs_remote_code(config, folder) or config.tokenizer_hf_no_use_fast or not tokenizer_json.is_file():
        tokenizer = _load_with_transformers(config, folder)
    else:
        tokenizer = _load_tokenizer_json(config, tokenizer_json)

    # `transformers` stops at the ids of generation_config.json, or else at those of config.json. Beside the former,
    # config.json may hold a class's default, so only its special tokens count.
    generation_ids = eos_token_ids(read_json_object(folder / "generation_config.json"), tokenizer.vocab_size)
    model_ids = eos_token_ids(read_model_config(folder), tokenizer.vocab_size)
    if generation_ids:
        model_ids = [token for token in model_ids if not tokenizer.decode([token])]
    return dataclasses.replace(tokenizer, declared_stop_ids=(*generation_ids, *model_ids), folder=folder)


def wrap_backend(
    backend: tokenizers.Tokenizer,
    name: str,
    *,
    read_files: Callable[[], dict[str, bytes]],
    end_id: int | None,
    pad_id: int | None = None,
    add_special_tokens: bool = False,
) -> Tokenizer:
    vocabulary = backend.get_vocab(with_added_tokens=True)
    return Tokenizer(
        name=name,
        vocab_size=max(vocabulary.values(), default=-1) + 1,
        encode=lambda text: backend.encode(text, add_special_tokens=add_special_tokens).ids,
        decode=lambda ids: backend.decode([int(token) for token in ids]),
        end_id=end_id,
        pad_id=pad_id,
        identity=vocabulary_hash(vocabulary, end_id),
        vocabulary=vocabulary,
        encode_without_added=lambda text: backend.encode(text, add_special_tokens=False).ids,
        read_files=read_files,
        backend=backend,
    )


def _load_tokenizer_json(config: TokenizerConfig, file: Path) -> Tokenizer:
    settings = read_tokenizer_config(file.parent)
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
        role_ids = add_declared_tokens(backend, settings)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    # A file that was saved for inference may truncate or pad every text.
    backend.no_truncation()
    backend.no_padding()
    end_id = role_ids.get("eos_token", role_ids.get("sep_token"))
    if end_id is None:
        end_id = _guess_end_id(backend, read_json_object(file.with_name("config.json")))
    return wrap_backend(
        backend,
        str(config.tokenizer_model),
        read_files=partial(_read_files, file.parent, {"tokenizer.json": file}),  # the file may have another name
        end_id=end_id,
        pad_id=role_ids.get("pad_token"),
        add_special_tokens=not config.tokenizer_hf_no_include_special_tokens,
    )


def add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, int]:
    """Add the tokens that only tokenizer_config.json mentions, as `transformers` does. Return the id of each role."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    added_tokens = settings.get("added_tokens_decoder", {})
    for token_id in sorted(added_tokens, key=int):
        token = added_tokens[token_id]
        if token["content"] not in known:
            options = {option: token[option] for option in ADDED_TOKEN_OPTIONS if option in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
            known.add(token["content"])
    roles = {role: token_content(settings[role]) for role in TOKEN_ROLES if settings.get(role)}
    extras = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    if isinstance(extras, dict):
        extras = extras.values()
    declared = [*roles.values(), *map(token_content, extras)]
    backend.add_special_tokens([token for token in declared if token not in known])
    return {role: backend.token_to_id(token) for role, token in roles.items()}  # type: ignore[misc]


def token_content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _guess_end_id(backend: tokenizers.Tokenizer, model_config: dict[str, Any]) -> int | None:
    """Return the model's eos_token_id, or else the only added token that is spelled like an end token."""
    end_id = model_config.get("eos_token_id")
    if isinstance(end_id, int) and backend.id_to_token(end_id) is not None:
        return end_id
    added_tokens = backend.get_added_tokens_decoder()
    candidates = [token_id for token_id, token in added_tokens.items() if token.content in _USUAL_END_TOKENS]
    return candidates[0] if len(candidates) == 1 else None


def eos_token_ids(settings: dict[str, Any], vocab_size: int) -> list[int]:
    """Return the ids in the vocabulary that a config's eos_token_id names. It may be one id or a list."""
    declared = settings.get("eos_token_id")
    ids = declared if isinstance(declared, list) else [declared]
    return [token for token in ids if isinstance(token, int) and 0 <= token < vocab_size]


def _load_with_transformers(config: TokenizerConfig, folder: Path) -> Tokenizer:
    name = str(config.tokenizer_model)
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UserError(
            f"loading {name} needs transformers (pip install 'megalite[transformers]'); "
            "without it, only a tokenizer.json can be used as it is"
        ) from None
    try:
        # Given a name on the Hub, this downloads into `folder` the other files that the tokenizer's class needs.
        backend = AutoTokenizer.from_pretrained(
            folder if Path(name).is_file() else name,
            use_fast=not config.tokenizer_hf_no_use_fast,
            trust_remote_code=config.trust_remote_code,
        )
    except Exception as error:
        raise UserError(f"transformers cannot load the tokenizer {name}: {error_summary(error)}") from None

    class_files = {file: folder / file for file in backend.vocab_files_names.values() if Path(file).name == file}
    remote_code = runs_remote_code(config, folder)
    # transformers copies a remote class's module and its relative imports into a folder of their own.
    modules = Path(inspect.getfile(type(backend))).parent
    if remote_code and "transformers_modules" in modules.parts:
        class_files |= {path.name: path for path in modules.glob("*.py") if path.name != "__init__.py"}

    vocabulary = backend.get_vocab()
    size = max(len(backend), max(vocabulary.values(), default=-1) + 1)
    end_id = backend.sep_token_id if backend.eos_token_id is None else backend.eos_token_id
    add_special_tokens = not config.tokenizer_hf_no_include_special_tokens
    return Tokenizer(
        name=name,
        vocab_size=size,
        encode=lambda text: backend.encode(text, add_special_tokens=add_special_tokens, verbose=False),
        decode=lambda ids: backend.decode([int(token) for token in ids if token < size], skip_special_tokens=True),
        end_id=end_id,
        pad_id=backend.pad_token_id,
        identity=vocabulary_hash(vocabulary, end_id),
        vocabulary=vocabulary,
        encode_without_added=lambda text: backend.encode(text, add_special_tokens=False, verbose=False),
        read_files=partial(_read_files, folder, class_files, remote_code=remote_code),
        backend=backend,
    )


def runs_remote_code(config: TokenizerConfig, folder: Path) -> bool:
    return config.trust_remote_code and "auto_map" in read_tokenizer_config(folder)


def _read_files(folder: Path, other_paths: dict[str, Path], *, remote_code: bool = False) -> dict[str, bytes]:
    """Return the content of every file that loading or exporting the tokenizer reads."""
    paths = {name: folder / name for name in HF_FILES} | other_paths
    if not read_model_config(folder):
        del paths["config.json"]
    files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    if remote_code:  # the code is among the files now, so its repository need not be asked again
        for name in files.keys() & {"tokenizer_config.json", "config.json"}:
            files[name] = _OTHER_REPOSITORY.sub(rb'"\1"', files[name])
    return files


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, completed by the older special_tokens_map.json."""
    newer = read_json_object(folder / "tokenizer_config.json")
    older = read_json_object(folder / "special_tokens_map.json")
    return older | {key: value for key, value in newer.items() if value is not None}


def read_model_config(folder: Path) -> dict[str, Any]:
    """Return config.json if it is a model's. A tokenizer.json may lie beside any project's file of that name."""
    try:
        settings = read_json_object(folder / "config.json")
    except UserError:
        return {}
    return settings if settings.keys() & _MODEL_CONFIG_KEYS else {}


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object")
    return content


def _find_tokenizer_json(name: str) -> Path:
    """Return where the tokenizer.json of a file, a folder or a name on the Hub is. The file need not exist."""
    path = Path(name)
    if path.exists():
        return path / "tokenizer.json" if path.is_dir() else path
    not_local = f"--tokenizer-model {name}: no such file or folder"
    if not path.is_absolute():
        not_local += f" in {Path.cwd()}"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".json", ".model")):
        raise UserError(not_local)
    from huggingface_hub import try_to_load_from_cache

    try:
        return download_from_hub(name, HF_FILES, not_local) / "tokenizer.json"
    except UserError:
        with suppress(ValueError):  # an invalid name
            cached = try_to_load_from_cache(name, "tokenizer.json")
            if isinstance(cached, str):  # offline, a cache that lacks only optional files still serves
                return Path(cached)
        raise


def download_from_hub(name: str, files: Sequence[str], not_local: str, *, progress: bool = False) -> Path:
    """Return a folder with those of `files` that the repository has. An error begins with `not_local`."""
    from huggingface_hub import snapshot_download  # comes with tokenizers
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError, disable_progress_bars

    if not progress:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except GatedRepoError:
        cause = "is gated; accept its terms, and log in or set HF_TOKEN"
    except RepositoryNotFoundError:
        cause = "is unknown or private"
    except Exception as error:  # the Hub's client lets the errors of its HTTP library through
        cause = f"could not be fetched: {error_summary(error)}"
    raise UserError(f"{not_local}. As a name on the Hugging Face Hub, it {cause}")
