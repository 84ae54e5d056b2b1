"""`megalite plan --world-size N --global-batch-size N FLAGS`"""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from megalite.commands.pretrain import stored_flags
from megalite.config.flags import FlagParser, build, describe_missing, flag, refuse, split_arguments
from megalite.config.job import SECTIONS, Config
from megalite.config.parsing import scan_job_flags
from megalite.errors import UserError
from megalite.planner.choices import STAGE_FLAGS, Choices
from megalite.planner.cluster import Cluster, ClusterConfig

_DESCRIPTION = """Rank the layouts that fit a cluster by their predicted step time. It needs the model's flags,
--seq-length, a vocabulary, --global-batch-size and --world-size; whatever else is given stays as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """The planner's output."""

    top: int = flag(5, "layouts to show", at_least=1)
    timeline: str | None = flag(None, "draw the best layout's pipeline into this SVG file")


def main(argv: Sequence[str]) -> None:
    parser = FlagParser("megalite plan", _DESCRIPTION, [ClusterConfig, OutputConfig, *SECTIONS.values()])
    reading, _ = scan_job_flags(parser, argv)
    refuse([*reading.problems, *reading.unusable.values()])
    given = reading.given | dict(stored_flags(reading.given))
    values = {"micro_batch_size": 1, "lr": 1.0} | given  # which a job needs and a plan does not
    sizes = ["world_size", *["global_batch_size"] * ("step_batch_size_schedule" not in given)]
    refuse(describe_missing([*parser.missing(values), *(name for name in sizes if name not in given)]))
    config = Config(**{name: build(topic, values) for name, topic in SECTIONS.items()}, world_size=given["world_size"])
    free_stage = given.keys().isdisjoint(STAGE_FLAGS.split())  # then the planner takes one that the other flags need
    parallel = dataclasses.replace(config.parallel, zero_stage=3) if free_stage else config.parallel
    refuse([*config.model.problems(), *config.compute.problems(), *parallel.problems()])
    try:
        _ = config.global_batch_size
    except ValueError as error:
        raise UserError(f"--step-batch-size-schedule: {error}") from None
    output, cluster = build(OutputConfig, given), Cluster.of(config.run.gpu_type, build(ClusterConfig, given))

    # Imported late, so that --help and a wrong flag do not wait for torch.
    from megalite.planner.predictor import Predictor
    from megalite.planner.report import describe_plans, flag_words
    from megalite.planner.search import search
    from megalite.planner.timeline import draw_timeline

    vocab_size = _vocab_size(config)
    plans = search(config, Choices(config, given, cluster.node), Predictor(cluster, vocab_size), output.top)
    print(*describe_plans([plan.prediction for plan in plans], vocab_size), sep="\n")
    if (
        config.model.num_experts
        and "load_balancing_loss" in config.model.router_losses
        and "micro_batch_size" not in given
    ):
        print("\nwarning: aux_loss depends on the micro-batch size; give --micro-batch-size to compare the same run")
    if output.timeline:
        Path(output.timeline).write_text(draw_timeline(plans[0].prediction))
        print(f"\nThe timeline of the first is in {output.timeline}")
    ours = {"world_size", "gpu_type", *vars(output), *vars(ClusterConfig())}
    job = (x for x in split_arguments(argv) if x.name not in parser.fields or parser.fields[x.name].name not in ours)
    print(f"\nThe flags of the first, for {config.world_size:,} ranks:")
    print(shlex.join([*(word for phrase in job for word in phrase.words), *flag_words(plans[0].choice)]))


def _vocab_size(config: Config) -> int:
    from megalite.checkpoint.resume import resolve_job

    if config.model.padded_vocab_size:
        return config.model.padded_vocab_size
    if not (size := resolve_job(config, None, print, own_data=True).vocab_size):
        raise UserError("the model needs a vocabulary: give --vocab-size, or the tokenizer's flags")
    return size
