"""An imported model's tokenizer: its files are kept beside the checkpoint."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from megalite.config.tokenizer import TokenizerConfig
from megalite.conversion.config_in import HFModel
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.huggingface import HF_FILES, VOCABULARY_FILES
from megalite.errors import UserError

TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_FILES = HF_FILES


def import_tokenizer(
    source: Path | None, model: HFModel, draft: Path, root: Path, report: Callable[[str], None]
) -> tuple[TokenizerConfig, str]:
    """Copy the files into `draft`, which will become `root`. Return the flags to store, and the identity."""
    if source is None or not any((source / file).is_file() for file in VOCABULARY_FILES):
        report("no tokenizer is imported, so the checkpoint names NullTokenizer; give your own tokenizer's flags")
        return _null_tokenizer(model), ""
    (draft / TOKENIZER_FOLDER).mkdir()
    for file in TOKENIZER_FILES:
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


def _null_tokenizer(model: HFModel) -> TokenizerConfig:
    """With as many ids as the model, and with its end token if config.json names one."""
    ends = model.settings.get("eos_token_id")
    end = ends[0] if isinstance(ends, list) and ends else ends
    if isinstance(end, int) and 0 <= end < model.vocab_size - 1:
        return TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=model.vocab_size, null_tokenizer_eod_id=end)
    return TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=model.vocab_size - 1)
