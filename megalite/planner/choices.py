"""The values that the planner may give to the flags that were left out. A choice is a dict of them, by field name."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from megalite.config.job import SECTIONS, Config
from megalite.config.rules import layout_problems

Choice = dict[str, Any]

_TOPIC_OF = {field.name: name for name, topic in SECTIONS.items() for field in dataclasses.fields(topic)}
STAGE_FLAGS = "zero_stage data_parallel_sharding_strategy use_distributed_optimizer use_megatron_fsdp"
_VIRTUAL = "num_virtual_stages_per_pipeline_rank num_layers_per_virtual_pipeline_stage pipeline_model_parallel_layout"
_SPLIT = """decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split balance_pipeline_stages pipeline_model_parallel_layout
    num_layers_per_virtual_pipeline_stage"""
_SHORTEST_SHARE = 1024  # tokens of a sequence on a context rank
_MOST_TOKENS = 32_768  # in a microbatch of several samples


def apply(config: Config, choice: Choice) -> Config:
    """As `Config.with_flags`, which copies every flag and so is too slow for a search."""
    topics: dict[str, Choice] = {}
    for name, value in choice.items():
        topics.setdefault(_TOPIC_OF[name], {})[name] = value
    changed = {name: dataclasses.replace(getattr(config, name), **values) for name, values in topics.items()}
    return dataclasses.replace(config, **changed)


def problems(config: Config) -> list[str]:
    return [*config.pipeline.problems(), *layout_problems(config)]


class Choices:
    """`given` names the fields that stay as they are."""

    def __init__(self, config: Config, given: Collection[str], node: int) -> None:
        self._config, self._given, self._node = config, set(given), node

    def layer_axes(self) -> list[list[Choice]]:
        """What changes the work of a single layer. Along each axis, neighbours are alike and the first is the guess."""
        config, experts = self._config, self._config.model.num_experts
        length, ranks = config.data.seq_length, config.world_size
        contexts = [size for size in _divisors(ranks) if size == 1 or length // size >= _SHORTEST_SHARE]
        batches = [size for size in _divisors(config.global_batch_size) if size == 1 or size * length <= _MOST_TOKENS]
        spread = sorted(_divisors(experts or 1), key=lambda size: (size > self._node, abs(self._node - size)))
        axes: dict[str, list[Any]] = {
            "tensor_model_parallel_size": _divisors(math.gcd(self._node, ranks)),
            "sequence_parallel": [True, False] if config.parallel.tensor_parallel_mode == "1d" else [False],
            "context_parallel_size": contexts,
            "micro_batch_size": batches,
        }
        if experts:
            axes |= {"expert_model_parallel_size": spread, "expert_tensor_parallel_size": _divisors(self._node)}
        return [[{name: value} for value in values] if self._free(name) else [{}] for name, values in axes.items()]

    def pipelines(self, config: Config) -> Iterator[Choice]:
        parallel, layers = config.parallel, config.model.num_layers
        room = config.world_size // (parallel.tensor_model_parallel_size * parallel.context_parallel_size)
        free_size, name = self._free("pipeline_model_parallel_size"), config.pipeline.pipeline_schedule
        asked = self._given & vars(config.pipeline).keys()
        for size in _divisors(room) if free_size else [parallel.pipeline_model_parallel_size]:
            ranks = {"pipeline_model_parallel_size": size} if free_size else {}
            if size == 1:
                if not (asked and free_size):
                    yield ranks
                continue
            schedules: list[Choice] = [{}]
            if self._free(_VIRTUAL) and name in (None, "interleaved"):
                counts = [count for count in (2, 3, 4, 6, 8) if size * count <= layers]
                schedules = [{}] * (name is None) + [{"num_virtual_stages_per_pipeline_rank": n} for n in counts]
            if name is None:
                schedules += [{"pipeline_schedule": each} for each in ("zb-h1", "zb-v")]
            splits: list[Choice] = [{}, {"balance_pipeline_stages": True}] if self._free(_SPLIT) else [{}]
            yield from (ranks | schedule | split for schedule, split in itertools.product(schedules, splits))

    def shardings(self, config: Config) -> Iterator[list[Choice]]:
        """For each ZeRO stage, ever more offload."""
        parallel, stages = config.parallel, [config.parallel.sharding_stage]
        replicated = config.data_parallel_size * parallel.context_parallel_size > 1
        if free := self._free(STAGE_FLAGS):
            only_three = not self._free("param_offload_fraction shard_param_fraction keep_gathered_params")
            stages = [3] if only_three else [1, 2, 3] if replicated else [int(parallel.overlap_param_gather), 3]
        for stage in stages:
            base: Choice = {"zero_stage": stage} if free and stage else {}
            if replicated:
                overlaps = ["overlap_grad_reduce", *["overlap_param_gather"] * (stage > 0)]
                base |= dict.fromkeys(filter(self._free, overlaps), True)
            ladder = [base]
            if self._free("optimizer_cpu_offload optimizer_offload_fraction"):
                offload = base | {"optimizer_cpu_offload": True}
                ladder += [offload | {"optimizer_offload_fraction": share} for share in (0.25, 0.5, 0.75, 1.0)]
            elif self._free("optimizer_cpu_offload"):
                ladder = [base | {"optimizer_cpu_offload": True}]
            if stage == 3 and self._free("param_offload_fraction"):
                more = [ladder[-1] | {"param_offload_fraction": share} for share in (0.5, 1.0)]
                ladder = ladder + more if replicated or len(stages) == 1 else more
            yield ladder

    def recomputations(self, config: Config) -> list[Choice]:
        """From none to all."""
        full = {"recompute_granularity": "full"}
        if not self._free("recompute_granularity recompute_activations"):
            return [{}]
        if not self._free("recompute_modules"):
            return [{"recompute_granularity": "selective"}]
        if not self._free("recompute_method recompute_num_layers"):
            return [full]
        layers = -(-config.model.num_layers // len(config.pipeline_shape.stage_ranks))
        counts = sorted({layers * eighths // 8 for eighths in range(1, 8)} - {0})
        return [{}, *(full | {"recompute_method": "block", "recompute_num_layers": n} for n in counts), full]

    def selective(self) -> Choice | None:
        """It is tried apart from those, since it may save more or less than any of them."""
        if not self._free(" ".join(name for name in vars(self._config.compute) if name.startswith("recompute_"))):
            return None
        modules = ("mlp", "moe") if self._config.model.num_experts else ("mlp",)
        return {"recompute_granularity": "selective", "recompute_modules": modules}

    def _free(self, names: str) -> bool:
        return self._given.isdisjoint(names.split())


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
