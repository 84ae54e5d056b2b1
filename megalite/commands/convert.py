"""`megalite convert`, or tools/convert_checkpoint.py: import or export a Hugging Face model."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalite.config.data import TokenizerConfig
from megalite.config.flags import FlagParser, build, flag, flag_name, refuse
from megalite.hf.families import FAMILIES

_TOKENIZER_FIELDS = [field.name for field in dataclasses.fields(TokenizerConfig)]


@dataclass(frozen=True, kw_only=True)
class ConvertConfig:
    """Conversion."""

    from_hf: str | None = flag(None, "folder of a Hugging Face model, or its name on the Hub")
    save: str | None = flag(None, "new folder for the checkpoint that --from-hf gives")
    load: str | None = flag(None, "folder of checkpoints, megalite's or Megatron's, or one iter_N folder in it")
    to_hf: str | None = flag(None, "new folder for the Hugging Face model that --load gives")
    family: str | None = flag(None, "family to export as (the nearest that fits)", choices=tuple(FAMILIES))
    dtype: str | None = flag(
        None, "precision to export in (what it trained in)", choices=("bfloat16", "float16", "float32", "float64")
    )
    max_shard_size: str = flag("2GB", "size of a file of weights, which bounds memory")
    no_tokenizer: bool = flag(False, "convert the weights and the config alone")
    allow_model_mismatch: bool = flag(False, "export the weights of a model that is not the stock GPT as if it were")

    @property
    def shard_bytes(self) -> int:
        """Return --max-shard-size in bytes, or 0 if it is no size."""
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", self.max_shard_size.upper())
        if not match:
            return 0
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        exponent = "KMGT".index(prefix) + 1 if prefix else 0
        return int(float(number) * base**exponent)

    def problems(self, given: Mapping[str, Any]) -> Iterator[str]:
        paths = {name for name in ("from_hf", "save", "load", "to_hf") if getattr(self, name)}
        if paths not in ({"from_hf", "save"}, {"load", "to_hf"}):
            yield "give either --from-hf NAME_OR_DIR --save DIR, or --load DIR --to-hf DIR"
        elif self.from_hf:
            for name in ("family", "dtype", "allow_model_mismatch", *_TOKENIZER_FIELDS):
                if name in given:
                    yield f"{flag_name(name)} is for --to-hf; --from-hf takes the model as it is"
        elif self.no_tokenizer:
            tokenizer_flags = [flag_name(name) for name in _TOKENIZER_FIELDS if name in given]
            if tokenizer_flags:
                yield f"--no-tokenizer contradicts {tokenizer_flags[0]}"
        if not self.shard_bytes:
            yield f"--max-shard-size {self.max_shard_size}: expected a size such as 500MB or 2GiB"


def main(argv: Sequence[str]) -> None:
    description = "Convert a model from or to Hugging Face's format. Tokenizer flags default to the checkpoint's."
    given = FlagParser("megalite convert", description, [ConvertConfig, TokenizerConfig]).read(argv)
    config = build(ConvertConfig, given)
    refuse(list(config.problems(given)))

    # Imported late, so that --help and flag errors come at once.
    from megalite.checkpoint.format import Checkpoint
    from megalite.checkpoint.tokenizer import stored_tokenizer_flags
    from megalite.fs import sigterm_as_interrupt
    from megalite.hf.convert import export_model, import_model

    def choose_tokenizer(checkpoint: Checkpoint) -> TokenizerConfig:
        return build(TokenizerConfig, stored_tokenizer_flags(checkpoint, given) | given)

    shard_bytes = config.shard_bytes
    with_tokenizer = not config.no_tokenizer
    with sigterm_as_interrupt():
        if config.from_hf:
            root = Path(str(config.save))
            import_model(config.from_hf, root, shard_bytes=shard_bytes, with_tokenizer=with_tokenizer, report=print)
        else:
            export_model(
                Path(str(config.load)),
                Path(str(config.to_hf)),
                family_name=config.family,
                dtype_name=config.dtype,
                shard_bytes=shard_bytes,
                allow_model_mismatch=config.allow_model_mismatch,
                choose_tokenizer=choose_tokenizer if with_tokenizer else None,
                report=print,
            )
