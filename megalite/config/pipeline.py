"""Flags for the pipeline's schedule, and for which layers each stage holds."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megalite.config.flags import Requirement, Section, flag

_MAX_LAYOUT_LENGTH = 100_000
_INTERLEAVED = Requirement("an interleaved pipeline", lambda c: c.pipeline_shape.schedule == "interleaved")


class ScheduleTraits(NamedTuple):
    chunks: int | None  # the virtual stages on each rank; None if flags choose them
    splits_backward: bool = False  # into dgrad and wgrad, as the zero-bubble schedules do
    v_shaped: bool = False  # whether stages go down the ranks and back up, in place of looping


# core/pipeline/schedules.py has the actions of each.
PIPELINE_SCHEDULES = {
    "1f1b": ScheduleTraits(chunks=1),
    "interleaved": ScheduleTraits(chunks=None),
    "zb-h1": ScheduleTraits(chunks=1, splits_backward=True),
    "zb-v": ScheduleTraits(chunks=2, splits_backward=True, v_shaped=True),
}


@dataclass(frozen=True)
class Pipeline:
    """The shape of a pipeline: each of its `ranks` holds `chunks` virtual pipeline stages."""

    schedule: str = "1f1b"
    ranks: int = 1
    chunks: int = 1
    group: int | None = None  # microbatches that an interleaved rank runs through one chunk before the next chunk

    @property
    def stage_ranks(self) -> list[int]:
        """The PP rank of each stage."""
        ranks = list(range(self.ranks))
        return ranks + ranks[::-1] if PIPELINE_SCHEDULES[self.schedule].v_shaped else ranks * self.chunks

    @property
    def splits_backward(self) -> bool:
        return PIPELINE_SCHEDULES[self.schedule].splits_backward

    def __str__(self) -> str:
        return f"{self.schedule} with {self.chunks} stages on each rank" if self.chunks > 1 else self.schedule


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(Section):
    """Pipeline schedule and stages."""

    RESUME = "free"

    pipeline_schedule: str | None = flag(
        None,
        "zb-h1 and zb-v are the zero-bubble schedules (1f1b; interleaved with virtual stages)",
        choices=tuple(PIPELINE_SCHEDULES),
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(None, "layers in each virtual pipeline stage", at_least=1)
    num_virtual_stages_per_pipeline_rank: int | None = flag(None, "virtual pipeline stages on each rank", at_least=1)
    microbatch_group_size_per_virtual_pipeline_stage: int | None = flag(
        None, "microbatches that a rank runs on one virtual stage before the next (PP)", at_least=1, needs=_INTERLEAVED
    )
    decoder_first_pipeline_num_layers: int | None = flag(None, "layers on the first PP rank", at_least=0)
    decoder_last_pipeline_num_layers: int | None = flag(None, "layers on the last PP rank", at_least=0)
    account_for_embedding_in_pipeline_split: bool = flag(
        False, "count the embedding as a layer", aliases=("--standalone-embedding-stage",)
    )
    account_for_loss_in_pipeline_split: bool = flag(False, "count the output head as a layer")
    balance_pipeline_stages: bool = flag(False, "count the output head as the layers that it equals in FLOPs")
    pipeline_model_parallel_layout: str | None = flag(
        None, "each stage's layers, as in Et*3|(tt|)*6,tmL; m is an MTP layer"
    )

    def shape(self, ranks: int, layers: int) -> Pipeline:
        if ranks == 1:
            return Pipeline()
        chunks = self.num_virtual_stages_per_pipeline_rank
        if self.pipeline_model_parallel_layout:
            chunks = len(_parse_layout(self.pipeline_model_parallel_layout)) // ranks
        elif self.num_layers_per_virtual_pipeline_stage:
            chunks = self._counted_layers(layers) // (ranks * self.num_layers_per_virtual_pipeline_stage)
        schedule = self.pipeline_schedule or "1f1b"
        chunks = chunks or PIPELINE_SCHEDULES[schedule].chunks or 2
        if schedule in ("1f1b", "interleaved"):  # the same schedule, with or without virtual stages
            schedule = "interleaved" if chunks > 1 else "1f1b"
        return Pipeline(schedule, ranks, chunks, self.microbatch_group_size_per_virtual_pipeline_stage)

    def layer_counts(self, pipeline: Pipeline, layers: int, head_in_layers: float = 0) -> list[int]:
        """Return the number of layers on each stage. The output head has the FLOPs of `head_in_layers` layers."""
        if len(pipeline.stage_ranks) == 1:
            return [layers]
        if self.pipeline_model_parallel_layout:
            return [stage.count("t") for stage in _parse_layout(self.pipeline_model_parallel_layout)]
        return list(_assign_layers(self, pipeline, layers, head_in_layers))

    @property
    def mtp_before_last_stage(self) -> bool:
        """Whether the layout puts multi-token prediction on the stage before the last, and only the head on that."""
        stages = _parse_layout(self.pipeline_model_parallel_layout or "")
        return len(stages) > 1 and "m" in stages[-2]

    def _counted_layers(self, layers: int) -> int:
        """Return `layers`, plus the embedding and the head where the flags count them as layers."""
        counted_ends = [self.account_for_embedding_in_pipeline_split, self.account_for_loss_in_pipeline_split]
        return layers + counted_ends.count(True)

    def problems(self) -> Iterator[str]:
        layout = self.pipeline_model_parallel_layout
        if layout is not None:
            if not _parse_layout(layout):
                yield (
                    "--pipeline-model-parallel-layout: expected E, a t for each layer, any m on one of the last two "
                    "stages, and L, with | between stages"
                )
            end_counts = (self.decoder_first_pipeline_num_layers, self.decoder_last_pipeline_num_layers)
            if end_counts != (None, None) or self._counted_layers(0) or self.balance_pipeline_stages:
                yield "--pipeline-model-parallel-layout places every layer; drop the other flags that assign layers"
        virtual_flags = (self.num_layers_per_virtual_pipeline_stage, self.num_virtual_stages_per_pipeline_rank, layout)
        if len([value for value in virtual_flags if value]) > 1:
            yield (
                "give one of --num-layers-per-virtual-pipeline-stage, --num-virtual-stages-per-pipeline-rank "
                "and --pipeline-model-parallel-layout"
            )

    def fit_problems(self, ranks: int, layers: int, mtp_layers: int = 0) -> Iterator[str]:
        """Yield the reasons why these flags do not fit the PP size and the number of layers."""
        if ranks == 1 or any(self.problems()):
            return
        pipeline = self.shape(ranks, layers)
        counts = self.layer_counts(pipeline, layers)
        pp_flag = f"--pipeline-model-parallel-size {ranks}"
        per_stage = self.num_layers_per_virtual_pipeline_stage
        fixed_chunks = PIPELINE_SCHEDULES[self.pipeline_schedule].chunks if self.pipeline_schedule else None
        placed_mtp_layers = "".join(_parse_layout(self.pipeline_model_parallel_layout or "")).count("m")
        if per_stage and self._counted_layers(layers) % (ranks * per_stage):
            yield (
                f"{pp_flag} x --num-layers-per-virtual-pipeline-stage {per_stage} does not divide "
                f"{self._counted_layers(layers)} layers; give --num-virtual-stages-per-pipeline-rank instead"
            )
        elif fixed_chunks and pipeline.chunks != fixed_chunks:
            yield (
                f"--pipeline-schedule {self.pipeline_schedule} puts {fixed_chunks} on each rank, but the flags for "
                f"virtual stages ask for {pipeline.chunks} stages; drop them or it"
            )
        elif len(counts) != ranks * pipeline.chunks:
            yield f"--pipeline-model-parallel-layout has {len(counts)} stages, which {pp_flag} does not divide"
        elif sum(counts) != layers:
            cause = "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers place"
            if self.pipeline_model_parallel_layout:
                cause = "--pipeline-model-parallel-layout places"
            yield f"{cause} {'more' if sum(counts) > layers else 'fewer'} layers than --num-layers {layers}"
        elif placed_mtp_layers not in (0, mtp_layers):
            yield f"--pipeline-model-parallel-layout has {placed_mtp_layers} m, but --mtp-num-layers is {mtp_layers}"
        elif 0 in counts[1 : -2 if self.mtp_before_last_stage else -1]:
            yield f"{pp_flag} ({pipeline}) leaves a stage empty with --num-layers {layers}"
        if pipeline.schedule == "interleaved" and pipeline.group and pipeline.group < ranks:
            yield f"--microbatch-group-size-per-virtual-pipeline-stage must be at least {pp_flag}"


@functools.lru_cache(maxsize=1024)  # the planner asks for the same few many times
def _assign_layers(config: PipelineConfig, pipeline: Pipeline, layers: int, head_in_layers: float) -> tuple[int, ...]:
    """Assign layers to stages greedily: each goes to the least loaded stage of the least loaded rank."""
    rank_of = pipeline.stage_ranks
    last = len(rank_of) - 1
    counts = [0] * len(rank_of)
    stage_load = [0.0] * len(rank_of)  # in layers, with the embedding and the head where they count
    rank_load = [0.0] * pipeline.ranks

    def add_load(stage: int, load: float) -> None:
        stage_load[stage] += load
        rank_load[rank_of[stage]] += load

    def priority(stage: int) -> tuple[float, ...]:
        # The lowest comes first, and no middle stage may stay empty. Ties avoid the last stage, which has the head,
        # and then prefer later stages, which hold fewer activations.
        may_wait = counts[stage] > 0 or stage in (0, last)
        return may_wait, rank_load[rank_of[stage]], stage_load[stage], stage == last, -stage

    def assign(count: int, stages: list[int]) -> None:
        for _ in range(count):
            stage = min(stages, key=priority)
            counts[stage] += 1
            add_load(stage, 1)

    if config.account_for_embedding_in_pipeline_split:
        add_load(0, 1)
    if config.balance_pipeline_stages:
        add_load(last, head_in_layers)
    elif config.account_for_loss_in_pipeline_split:
        add_load(last, 1)

    open_stages = list(range(len(rank_of)))
    fixed_counts = {0: config.decoder_first_pipeline_num_layers, last: config.decoder_last_pipeline_num_layers}
    for end, count in fixed_counts.items():
        if count is None:
            continue
        stages = [stage for stage in open_stages if rank_of[stage] == rank_of[end]]
        if PIPELINE_SCHEDULES[pipeline.schedule].v_shaped:
            stages = [end]  # both ends are on one rank, so the count is that of the end stage alone
        assign(min(count, layers + 1), stages)  # one too many is enough for `fit_problems` to refuse it
        open_stages = [stage for stage in open_stages if stage not in stages]
    if open_stages:
        assign(layers - sum(counts), open_stages)
    return tuple(counts)


def _parse_layout(text: str) -> list[str]:
    """Return the letters of each stage, or [] for a bad layout. `*N` repeats a letter or a bracketed part."""
    text = re.sub(r"[,\s]", "", text)
    while match := re.search(r"(?:\(([^()]*)\)|([^()*\d]))\*(\d{1,4})(?!\d)", text):
        bracketed, letter, repeats = match.groups(default="")
        repeated = bracketed or letter
        if len(text) + len(repeated) * int(repeats) > _MAX_LAYOUT_LENGTH:
            return []
        text = text[: match.start()] + repeated * int(repeats) + text[match.end() :]
    return text.split("|") if re.fullmatch(r"E[t|]*(m+\|?)?L", text) else []
