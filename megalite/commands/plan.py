"""`megalite plan --world-size N --global-batch-size N FLAGS`"""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megalite.commands.pretrain import stored_flags
from megalite.config.flags import FlagParser, build, describe_missing, flag, flag_name, refuse, split_arguments
from megalite.config.job import SECTIONS, Config
from megalite.config.parsing import expand_job_flags, scan_job_flags
from megalite.errors import UserError
from megalite.planner.hardware import Cluster, ClusterConfig
from megalite.planner.search import ZERO_STAGE_FLAGS, Choice, search_layouts

_DESCRIPTION = """Rank the layouts that fit a cluster by their predicted step time. It needs the model's flags,
--seq-length, a vocabulary, --global-batch-size and --world-size; whatever else is given stays as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """The planner's output."""

    top: int = flag(5, "layouts to show", at_least=1)
    timeline: str | None = flag(None, "draw the best layout's pipeline into this SVG file")


def main(argv: Sequence[str]) -> None:
    parser = FlagParser("megalite plan", _DESCRIPTION, [ClusterConfig, OutputConfig, *SECTIONS.values()])
    argv = expand_job_flags(parser, argv)
    parsed, _ = scan_job_flags(parser, argv)
    refuse([*parsed.problems, *parsed.unusable.values()])
    given = parsed.given | dict(stored_flags(parsed.given))
    config = _partial_config(parser, given)
    output = build(OutputConfig, given)
    cluster = Cluster.of(config.run.gpu_type, build(ClusterConfig, given))
    if config.compute.fp8_format and not (cluster.has_fp8 or config.compute.emulate_fp8):
        raise UserError(f"--gpu-type {cluster.name} has no FP8; give h100 or h200, or drop --fp8-format")

    # Imported late, so that --help and a wrong flag do not wait for torch.
    from megalite.checkpoint.resume import resolve_job
    from megalite.planner.predictor import Predictor
    from megalite.planner.report import describe_ranking, draw_timeline

    vocab_size = config.model.padded_vocab_size or resolve_job(config, None, print, own_data=True).vocab_size
    if not vocab_size:
        raise UserError("the model needs a vocabulary: give --vocab-size, or the tokenizer's flags")
    ranking = search_layouts(config, given, Predictor(cluster, vocab_size), output.top)
    print(*describe_ranking([candidate.prediction for candidate in ranking], vocab_size), sep="\n")
    if not (config.compute.bf16 or config.compute.fp16):
        print(f"\nwarning: this plan is for {config.compute.precision}; a GPU is many times faster with --bf16")
    has_aux_loss = config.model.num_experts and "load_balancing_loss" in config.model.router_losses
    if has_aux_loss and "micro_batch_size" not in given:
        print("\nwarning: aux_loss depends on the micro-batch size; give --micro-batch-size to compare the same run")
    if output.timeline:
        Path(output.timeline).write_text(draw_timeline(ranking[0].prediction))
        print(f"\nThe timeline of the first is in {output.timeline}")
    print(f"\nThe flags of the first, for {config.world_size:,} ranks:")
    print(shlex.join(_job_command_line(parser, argv, ranking[0].choice)))


def _partial_config(parser: FlagParser, given: Mapping[str, Any]) -> Config:
    """Build the job, and check the rules that hold whatever the search chooses."""
    values = {"micro_batch_size": 1, "lr": 1.0, **given}  # a job needs these two, and a plan does not
    values["cooldown_iters"] = None  # nor the checkpoint that a cool-down needs
    needed = ["world_size"] if "step_batch_size_schedule" in given else ["world_size", "global_batch_size"]
    refuse(describe_missing([*parser.missing(values), *(name for name in needed if name not in given)]))
    sections = {name: build(section, values) for name, section in SECTIONS.items()}
    config = Config(**sections, world_size=given["world_size"])
    parallel = config.parallel
    if given.keys().isdisjoint(ZERO_STAGE_FLAGS):  # the search will take a stage that the other flags need
        parallel = dataclasses.replace(parallel, zero_stage=3)
    refuse([*config.model.problems(), *config.compute.problems(), *parallel.problems()])
    try:
        _ = config.global_batch_size
    except ValueError as error:
        raise UserError(f"--step-batch-size-schedule: {error}") from None
    return config


def _job_command_line(parser: FlagParser, argv: Sequence[str], choice: Choice) -> Iterator[str]:
    """Yield the user's words without the planner's own flags, and then the chosen flags."""
    planner_flags = {"world_size", "gpu_type", *vars(OutputConfig()), *vars(ClusterConfig())}
    for argument in split_arguments(argv):
        if argument.name not in parser.fields or parser.fields[argument.name].name not in planner_flags:
            yield from argument.words
    for name, value in choice.items():
        if value is not False:
            yield flag_name(name)
        if not isinstance(value, bool):
            yield from map(str, value if isinstance(value, tuple) else [value])
