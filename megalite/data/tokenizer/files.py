"""A tokenizer's files as bytes, so that a checkpoint can carry them and one rank can read them for all."""

import dataclasses
import inspect
import re
from pathlib import Path

from megalite.config.flags import flag_name, refuse
from megalite.config.tokenizer import SENTENCEPIECE_TYPES, TokenizerConfig
from megalite.data.tokenizer.huggingface import (
    HF_FILES,
    auto_tokenizer,
    find_tokenizer_json,
    model_settings,
    needs_transformers,
    runs_own_code,
)
from megalite.errors import UserError

# For the types whose flags name single files: the field, and the name under which its file is carried.
_CARRIED_NAMES: dict[str, dict[str, str]] = {
    **{kind: {"tokenizer_model": "tokenizer.model"} for kind in SENTENCEPIECE_TYPES},
    "GPT2BPETokenizer": {"vocab_file": "vocab.json", "merge_file": "merges.txt"},
    "TikTokenizer": {"tokenizer_model": "tiktoken.json"},
    "NullTokenizer": {},
}

# In an auto_map, "owner/repository--module.Class" names code that another repository holds.
_OTHER_REPOSITORY = re.compile(rb'"[\w./-]+--(\w+\.\w+)"')


def tokenizer_files(config: TokenizerConfig) -> dict[str, bytes]:
    """The content of every file that loading and exporting the tokenizer read, by plain file name."""
    refuse(list(config.problems()))
    if config.tokenizer_type == "HuggingFaceTokenizer":
        return _huggingface_files(config)
    files = {}
    for field, name in _CARRIED_NAMES[config.tokenizer_type].items():
        path = Path(getattr(config, field))
        if not path.is_file():
            raise UserError(f"{flag_name(field)} {path}: no such file")
        files[name] = path.read_bytes()
    return files


def with_files_in(config: TokenizerConfig, folder: Path) -> TokenizerConfig:
    """The flags that load the same tokenizer, without the network, once `tokenizer_files` are written to `folder`."""
    if config.tokenizer_type == "HuggingFaceTokenizer":
        # Absolute, so that a missing folder is never taken for a name on the Hub.
        return dataclasses.replace(config, tokenizer_model=str(folder.absolute()))
    names = _CARRIED_NAMES[config.tokenizer_type]
    paths = {field: str(folder.absolute() / name) for field, name in names.items()}
    return dataclasses.replace(config, **paths)  # type: ignore[arg-type]


def _huggingface_files(config: TokenizerConfig) -> dict[str, bytes]:
    tokenizer_json = find_tokenizer_json(str(config.tokenizer_model))
    folder = tokenizer_json.parent
    paths = {name: folder / name for name in HF_FILES}
    if not model_settings(folder):
        del paths["config.json"]
    own_code = runs_own_code(config, folder)
    if needs_transformers(config, tokenizer_json):
        # Only the class knows its vocabulary's file names. Loading it also brings them from the Hub into `folder`.
        loaded = auto_tokenizer(config)
        paths |= {name: folder / name for name in loaded.vocab_files_names.values() if Path(name).name == name}
        if own_code:
            # transformers copies the class's module and its relative imports into a folder of their own.
            modules = Path(inspect.getfile(type(loaded))).parent
            if "transformers_modules" in modules.parts:
                paths |= {path.name: path for path in modules.glob("*.py") if path.name != "__init__.py"}
    else:
        paths["tokenizer.json"] = tokenizer_json  # the flag may name a file that is called otherwise
    files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    if own_code:
        for name in files.keys() & {"tokenizer_config.json", "config.json"}:
            files[name] = _OTHER_REPOSITORY.sub(rb'"\1"', files[name])
    return files
