"""`megalite convert`, or tools/convert_checkpoint.py: import or export a Hugging Face model, or average checkpoints."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalite.config.data import TokenizerConfig
from megalite.config.flags import FlagParser, build, flag, flag_name, refuse
from megalite.hf.families import FAMILIES

if TYPE_CHECKING:
    from megalite.checkpoint.format import Checkpoint

_TOKENIZER_FIELDS = [field.name for field in dataclasses.fields(TokenizerConfig)]


@dataclass(frozen=True, kw_only=True)
class ConvertConfig:
    """Conversion."""

    from_hf: str | None = flag(None, "folder of a Hugging Face model, or its name on the Hub")
    save: str | None = flag(None, "new folder for the checkpoint that --from-hf or --average gives")
    load: str | None = flag(None, "folder of checkpoints, megalite's or Megatron's, or one iter_N folder in it")
    average: tuple[str, ...] = flag((), "in place of --load: several such folders, whose weights are averaged")
    average_weights: tuple[float, ...] = flag((), "the weight of each in the average (equal)", above=0)
    to_hf: str | None = flag(None, "new folder for the Hugging Face model that --load or --average gives")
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
        paths = {name for name in ("from_hf", "save", "load", "average", "to_hf") if getattr(self, name)}
        if paths not in ({"from_hf", "save"}, {"load", "to_hf"}, {"average", "to_hf"}, {"average", "save"}):
            yield (
                "give either --from-hf NAME_OR_DIR --save DIR, or --load DIR --to-hf DIR, "
                "or --average DIR DIR ... with --save or --to-hf"
            )
        elif self.average and self.save:
            for name in ("family", "dtype", "no_tokenizer", *_TOKENIZER_FIELDS):
                if name in given:
                    yield f"{flag_name(name)} is for --to-hf"
        elif self.from_hf:
            for name in ("family", "dtype", "allow_model_mismatch", *_TOKENIZER_FIELDS):
                if name in given:
                    yield f"{flag_name(name)} is for --to-hf; --from-hf takes the model as it is"
        elif self.no_tokenizer:
            tokenizer_flags = [flag_name(name) for name in _TOKENIZER_FIELDS if name in given]
            if tokenizer_flags:
                yield f"--no-tokenizer contradicts {tokenizer_flags[0]}"
        if len(self.average) == 1:
            yield "--average needs two checkpoints or more, as in RUN/iter_0000900 RUN/iter_0001000"
        if self.average_weights and len(self.average_weights) != len(self.average):
            yield f"--average-weights needs a weight for each of the {len(self.average)} checkpoints of --average"
        if not self.shard_bytes:
            yield f"--max-shard-size {self.max_shard_size}: expected a size such as 500MB or 2GiB"


def main(argv: Sequence[str]) -> None:
    description = "Import or export a Hugging Face model, or average checkpoints. Tokenizer flags default to theirs."
    given = FlagParser("megalite convert", description, [ConvertConfig, TokenizerConfig]).read(argv)
    config = build(ConvertConfig, given)
    refuse(list(config.problems(given)))

    # Imported late, so that --help and flag errors come at once.
    from megalite.checkpoint.tokenizer import stored_tokenizer_flags
    from megalite.fs import sigterm_as_interrupt
    from megalite.hf.convert import export_model, import_model

    def choose_tokenizer(checkpoint: "Checkpoint") -> TokenizerConfig:
        return build(TokenizerConfig, stored_tokenizer_flags(checkpoint, given) | given)

    shard_bytes = config.shard_bytes
    with_tokenizer = not config.no_tokenizer
    with sigterm_as_interrupt():
        if config.from_hf:
            root = Path(str(config.save))
            import_model(config.from_hf, root, shard_bytes=shard_bytes, with_tokenizer=with_tokenizer, report=print)
        elif config.to_hf:
            export_model(
                _source(config),
                Path(config.to_hf),
                family_name=config.family,
                dtype_name=config.dtype,
                shard_bytes=shard_bytes,
                allow_model_mismatch=config.allow_model_mismatch,
                choose_tokenizer=choose_tokenizer if with_tokenizer else None,
                report=print,
            )
        else:
            _save_average(config)


def _source(config: ConvertConfig) -> Callable[[], "Checkpoint"]:
    """Return a function that opens the same checkpoint or average in every call, even if the run saves meanwhile."""
    from megalite.checkpoint.average import AveragedCheckpoint
    from megalite.checkpoint.compatibility import check_same_model
    from megalite.checkpoint.load import open_checkpoint, open_latest

    if config.load:
        return partial(open_checkpoint, open_latest("--load", config.load).path)
    checkpoints = [open_latest("--average", folder) for folder in config.average]
    paths = [checkpoint.path for checkpoint in checkpoints]
    weights = config.average_weights or [1.0] * len(paths)
    average = AveragedCheckpoint(checkpoints, weights)
    for checkpoint in checkpoints:
        check_same_model(checkpoint, average, print)
    for path, share in average.run.averaged.items():
        print(f"{share:.4g} of {path}")
    return lambda: AveragedCheckpoint([open_checkpoint(path) for path in paths], weights)


def _save_average(config: ConvertConfig) -> None:
    from megalite.checkpoint.average import save_weights
    from megalite.checkpoint.compatibility import check_supported
    from megalite.checkpoint.folder import TRACKER, checkpoint_path
    from megalite.hf.files import atomic_output_folder, check_output_folder

    root = Path(str(config.save))
    check_output_folder("--save", root)
    average = _source(config)()
    check_supported(average, print, allow_mismatch=config.allow_model_mismatch)
    path = checkpoint_path(root, average.run.progress.iteration)
    with atomic_output_folder("--save", root, move_last=[path.name, TRACKER]) as temporary:
        save_weights(average, temporary, config.shard_bytes)
    print(f"saved the average as {path}; it has no optimizer state")
