"""An imported model's tokenizer: its files are kept beside the checkpoint."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from megalite.checkpoint.tokenizer import TOKENIZER_FOLDER
from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.huggingface import HF_FILES, VOCABULARY_FILES, eos_ids
from megalite.errors import UserError
from megalite.hf.config_in import HFModel
from megalite.hf.families import Settings
from megalite.hf.files import read_json


def import_tokenizer(
    source: Path, model: HFModel, draft: Path, root: Path, report: Callable[[str], None], *, wanted: bool
) -> tuple[TokenizerConfig, str]:
    """Copy the files into `draft`, which will become `root`. Return the flags to store, and the identity."""
    if not wanted or not any((source / file).is_file() for file in VOCABULARY_FILES):
        report("no tokenizer is imported, so the checkpoint names NullTokenizer; give your own tokenizer's flags")
        return _null_tokenizer(model, read_json(source / "generation_config.json")), ""
    (draft / TOKENIZER_FOLDER).mkdir()
    for file in HF_FILES:
        if (source / file).is_file():
            shutil.copyfile(source / file, draft / TOKENIZER_FOLDER / file)
    config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(draft / TOKENIZER_FOLDER))
    try:
        tokenizer = build_tokenizer(config)
        if tokenizer.vocab_size > model.vocab_size:
            raise UserError(f"the tokenizer has {tokenizer.vocab_size} ids, but the model only {model.vocab_size}")
    except UserError as error:
        cause = str(error).replace(str(draft / TOKENIZER_FOLDER), str(source))
        raise UserError(f"{cause}; --no-tokenizer imports the weights alone") from None
    return dataclasses.replace(config, tokenizer_model=str(root.resolve() / TOKENIZER_FOLDER)), tokenizer.identity


def _null_tokenizer(model: HFModel, generation: Settings) -> TokenizerConfig:
    """With as many ids as the model, and with the stop ids of its configs. config.json's first ends a document."""
    declared = eos_ids(model.settings, model.vocab_size) + eos_ids(generation, model.vocab_size)
    last_id = model.vocab_size - 1
    end_id, *others = dict.fromkeys(declared or [last_id])
    config = TokenizerConfig(tokenizer_type="NullTokenizer", null_tokenizer_stop_ids=tuple(others))
    if end_id == last_id:
        return dataclasses.replace(config, vocab_size=last_id)
    return dataclasses.replace(config, vocab_size=model.vocab_size, null_tokenizer_eod_id=end_id)
