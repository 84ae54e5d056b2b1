"""Flags that shape a pipeline: its schedule, its stages and their layers."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import OnResume, flag

_LONGEST_LAYOUT = 100_000


@dataclass(frozen=True)
class Pipeline:
    """Each of the `ranks` holds `chunks` stages."""

    schedule: str = "1f1b"
    ranks: int = 1
    chunks: int = 1
    group: int | None = None  # microbatches that an interleaved rank runs through a chunk before it turns to the next

    @property
    def stage_ranks(self) -> list[int]:
        ranks = list(range(self.ranks))
        return ranks + ranks[::-1] if self.schedule == "zb-v" else ranks * self.chunks

    @property
    def splits_backward(self) -> bool:
        """Whether backward is split into dgrad and wgrad, as in the zero-bubble schedules."""
        return self.schedule in ("zb-h1", "zb-v")

    def __str__(self) -> str:
        return self.schedule + f" with {self.chunks} stages on each rank" * (self.chunks > 1)


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """Pipeline schedule and stages."""

    RESUME: ClassVar[OnResume] = "free"

    pipeline_schedule: str | None = flag(
        None,
        "order of the passes (1f1b; interleaved with virtual stages)",
        choices=("1f1b", "interleaved", "zb-h1", "zb-v"),
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(None, "interleave stages of this many layers", at_least=1)
    num_virtual_stages_per_pipeline_rank: int | None = flag(None, "interleave this many stages on a rank", at_least=1)
    microbatch_group_size_per_virtual_pipeline_stage: int | None = flag(
        None, "microbatches that pass a stage before its rank turns to the next (the pipeline's ranks)", at_least=1
    )
    decoder_first_pipeline_num_layers: int | None = flag(None, "layers beside the embedding", at_least=0)
    decoder_last_pipeline_num_layers: int | None = flag(None, "layers beside the head", at_least=0)
    account_for_embedding_in_pipeline_split: bool = flag(
        False, "count the embedding as a layer", aliases=("--standalone-embedding-stage",)
    )
    account_for_loss_in_pipeline_split: bool = flag(False, "count the head as a layer")
    balance_pipeline_stages: bool = flag(False, "count the head as the layers that it equals in FLOPs")
    pipeline_model_parallel_layout: str | None = flag(None, "each stage's layers, as in Et*3|(tt|)*6,tL")

    def shape(self, ranks: int, layers: int) -> Pipeline:
        if ranks == 1:
            return Pipeline()
        chunks = self._chunks_asked_for(ranks, layers) or (
            2 if self.pipeline_schedule in ("interleaved", "zb-v") else 1
        )
        schedule = self.pipeline_schedule if self.pipeline_schedule in ("zb-h1", "zb-v") else None
        group = self.microbatch_group_size_per_virtual_pipeline_stage
        return Pipeline(schedule or ("interleaved" if chunks > 1 else "1f1b"), ranks, chunks, group)

    def layer_counts(self, pipeline: Pipeline, layers: int, head_in_layers: float = 0) -> list[int]:
        return list(self._dealt(pipeline, layers, head_in_layers))

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (the planner asks for the same few many times)
    def _dealt(self, pipeline: Pipeline, layers: int, head_in_layers: float) -> list[int]:
        """Each stage's layers. One by one, they go to the rank with the least work, and there to such a stage."""
        owners, last = pipeline.stage_ranks, len(pipeline.stage_ranks) - 1
        if last == 0:
            return [layers]
        if self.pipeline_model_parallel_layout:
            return _parse_layout(self.pipeline_model_parallel_layout)
        counts, stage_work, rank_work = [0] * len(owners), [0.0] * len(owners), [0.0] * pipeline.ranks
        head = head_in_layers if self.balance_pipeline_stages else self.account_for_loss_in_pipeline_split
        for stage, work in ((0, self.account_for_embedding_in_pipeline_split), (last, head)):
            stage_work[stage] += work
            rank_work[owners[stage]] += work

        def need(stage: int) -> tuple[float, ...]:
            empty = counts[stage] == 0 and 0 < stage < last
            # Spare layers avoid the last stage, for its head, and then the first, which holds the most activations.
            return not empty, rank_work[owners[stage]], stage_work[stage], stage == last, -stage

        def deal(stages: list[int], count: int) -> None:
            for stage in (min(stages, key=need) for _ in range(count if stages else 0)):
                counts[stage] += 1
                stage_work[stage] += 1
                rank_work[owners[stage]] += 1

        free = list(range(len(owners)))
        for end, count in ((0, self.decoder_first_pipeline_num_layers), (last, self.decoder_last_pipeline_num_layers)):
            if count is not None:  # a V has both ends on one rank, so there it is the count of the end's own stage
                stages = [end] if pipeline.schedule == "zb-v" else [s for s in free if owners[s] == owners[end]]
                deal(stages, min(count, layers + 1))
                free = [stage for stage in free if stage not in stages]
        deal(free, layers - sum(counts))
        return counts

    def problems(self) -> Iterator[str]:
        if self.pipeline_model_parallel_layout is not None:
            if not _parse_layout(self.pipeline_model_parallel_layout):
                yield "--pipeline-model-parallel-layout: expected E, a t for each layer, and L, with | between stages"
            uneven = (self.decoder_first_pipeline_num_layers, self.decoder_last_pipeline_num_layers)
            if uneven != (None, None) or self._counted_ends or self.balance_pipeline_stages:
                yield "--pipeline-model-parallel-layout places every layer; drop the other flags that share them out"
        ways = (self.num_layers_per_virtual_pipeline_stage, self.num_virtual_stages_per_pipeline_rank)
        if sum(map(bool, (*ways, self.pipeline_model_parallel_layout))) > 1:
            yield (
                "give one of --num-layers-per-virtual-pipeline-stage, --num-virtual-stages-per-pipeline-rank "
                "and --pipeline-model-parallel-layout"
            )

    def fit_problems(self, ranks: int, layers: int) -> Iterator[str]:
        if ranks == 1 or any(self.problems()):
            return
        pipeline, each = self.shape(ranks, layers), self.num_layers_per_virtual_pipeline_stage
        size, name = f"--pipeline-model-parallel-size {ranks}", self.pipeline_schedule
        if each and (layers + self._counted_ends) % (ranks * each):
            yield (
                f"{size} x --num-layers-per-virtual-pipeline-stage {each} does not divide "
                f"{layers + self._counted_ends} layers; give --num-virtual-stages-per-pipeline-rank instead"
            )
        elif name and pipeline.chunks != (wanted := {"interleaved": pipeline.chunks, "zb-v": 2}.get(name, 1)):
            yield (
                f"--pipeline-schedule {name} puts {wanted} on each rank, but the flags for virtual stages "
                f"ask for {pipeline.chunks} stages; drop them or it"
            )
        elif len(counts := self.layer_counts(pipeline, layers)) != ranks * pipeline.chunks:
            yield f"--pipeline-model-parallel-layout has {len(counts)} stages, which {size} does not divide"
        elif sum(counts) != layers:
            placers = "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers place"
            placers = "--pipeline-model-parallel-layout places" if self.pipeline_model_parallel_layout else placers
            yield f"{placers} {'more' if sum(counts) > layers else 'fewer'} layers than --num-layers {layers}"
        elif not all(counts[1:-1]):
            yield f"{size} ({pipeline}) leaves a stage empty with --num-layers {layers}"
        if pipeline.schedule == "interleaved" and (pipeline.group or ranks) < ranks:
            yield f"--microbatch-group-size-per-virtual-pipeline-stage must be at least {size}"

    @property
    def _counted_ends(self) -> int:
        return self.account_for_embedding_in_pipeline_split + self.account_for_loss_in_pipeline_split

    def _chunks_asked_for(self, ranks: int, layers: int) -> int | None:
        if self.pipeline_model_parallel_layout:
            return len(_parse_layout(self.pipeline_model_parallel_layout)) // ranks
        if each := self.num_layers_per_virtual_pipeline_stage:
            return (layers + self._counted_ends) // (ranks * each)
        return self.num_virtual_stages_per_pipeline_rank


def _parse_layout(text: str) -> list[int]:
    """The layers of each stage, or nothing if the text is wrong. `*N` repeats a letter or a part in brackets."""
    text = re.sub(r"[,\s]", "", text)
    while (match := re.search(r"(?:\(([^()]*)\)|([^()*\d]))\*(\d{1,4})(?!\d)", text)) and len(text) < _LONGEST_LAYOUT:
        text = text[: match.start()] + (match[1] or match[2] or "") * int(match[3]) + text[match.end() :]
    return [stage.count("t") for stage in text.split("|")] if re.fullmatch(r"E[t|]*L", text) else []
