"""`megalite eval`: the loss of a checkpoint on some datasets, alone or under a launcher."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalite.cluster.env import adopt_launcher
from megalite.config.data import BOUNDARY_FIELDS, TokenizerConfig, parse_blend
from megalite.config.flags import REQUIRED, FlagParser, build, flag, refuse
from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.config.parsing import config_from_values
from megalite.config.pipeline import PipelineConfig

if TYPE_CHECKING:
    from megalite.checkpoint.format import Checkpoint


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """What to score."""

    load: str = flag(REQUIRED, "folder of checkpoints, megalite's or Megatron's, or one iter_N folder in it")
    ckpt_step: int | None = flag(None, "score the checkpoint of this step, not the latest", at_least=0)
    data_path: tuple[str, ...] = flag(REQUIRED, "the sets: dataset prefixes, or folders or globs of shards")
    validation_set_names: tuple[str, ...] = flag((), "a name for each set (the end of its path)")
    json: str | None = flag(None, "write the results to this file too")
    seq_length: int | None = flag(None, "tokens in a sample (the checkpoint's)", at_least=1)
    micro_batch_size: int = flag(1, "samples in one forward pass of one DP rank", at_least=1)
    allow_model_mismatch: bool = flag(False, "run the weights of a model that is not the stock GPT as if it were")
    allow_tokenizer_mismatch: bool = flag(False, "score data that another tokenizer made")

    def problems(self) -> Iterator[str]:
        try:
            has_weights = parse_blend(self.data_path)[1] is not None
        except ValueError:
            has_weights = True
        if has_weights:
            yield "--data-path takes no weights here, since each set is scored alone and whole"


def main(argv: Sequence[str]) -> None:
    description = "Score each set once and whole. The model and the tokenizer are the checkpoint's, in fp32 by default."
    sections = [EvalConfig, ParallelConfig, PipelineConfig, ComputeConfig, TokenizerConfig]
    given = FlagParser("megalite eval", description, sections).read(argv)
    flags = build(EvalConfig, given)
    refuse(list(flags.problems()))
    adopt_launcher()

    # Imported late, so that --help and flag errors come at once.
    from megalite.checkpoint.folder import checkpoint_path
    from megalite.checkpoint.load import open_latest
    from megalite.cluster.launch import launch
    from megalite.scoring import score_checkpoint

    folder = Path(flags.load) if flags.ckpt_step is None else checkpoint_path(Path(flags.load), flags.ckpt_step)
    checkpoint = open_latest("--load", folder)
    config = _job_of(checkpoint, flags, given)
    with launch(config) as mpu:
        score_checkpoint(checkpoint, config, mpu, flags.json)


def _job_of(checkpoint: "Checkpoint", flags: EvalConfig, given: Mapping[str, Any]) -> Config:
    """Return the job that only validates: the checkpoint's model, in the layout that was given."""
    from megalite.checkpoint.tokenizer import stored_tokenizer_flags

    stored = checkpoint.run.flags
    names = [*(field.name for field in dataclasses.fields(ModelConfig)), *BOUNDARY_FIELDS, "seq_length"]
    values = {name: stored[name] for name in names if stored.get(name) is not None}
    values |= stored_tokenizer_flags(checkpoint, given)
    values |= given
    values |= {
        "data_path": (),
        "valid_data_path": flags.data_path,
        "micro_batch_size": flags.micro_batch_size,
        "skip_train": True,
        "full_validation": True,
        "multiple_validation_sets": True,
        "eval_iters": 0,
        "train_iters": 1,
        "lr": 0.0,
    }
    if build(ModelConfig, values).positions != "learned_absolute":  # so that a longer context can be scored
        values["max_position_embeddings"] = max(values.get("max_position_embeddings", 0), values["seq_length"])
    return config_from_values(values)
