"""Gives parameters their storage: sorts them into buckets, and chooses each bucket's ZeRO stage and offload."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megalite.config.parallel import ParallelConfig
from megalite.core.kernels.gemm import Gemm
from megalite.core.mpu import MPU
from megalite.core.optimizer.param_groups import ParamGroupOf
from megalite.core.optimizer.update_rules import GRADIENT_ONLY
from megalite.core.sharding import HOW_TO_INITIALIZE, LocalShard, ParamSpec, move_buffers, strip_padding
from megalite.core.units import Unit, accumulation_dtype, unit_params, unit_specs
from megalite.core.zero.buckets import Bucket, BucketPolicy
from megalite.core.zero.grad_reduce import GradReducer
from megalite.core.zero.offload import OffloadStreams
from megalite.core.zero.param_gather import ParamGatherer
from megalite.core.zero.replica_check import first_bad_weight
from megalite.errors import UserError


class ParameterStore:
    """The weights, gradients and optimizer state of this rank's stages.

    `stages` are those of the whole model, and `stage_ranks` their PP ranks. All ranks with the same PP rank make the
    same calls in the same order.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[Unit]],
        mpu: MPU,
        dtype: torch.dtype,
        config: ParallelConfig,
        stage_ranks: Sequence[int] = (0,),
        gemm: Gemm | None = None,
        param_group_of: ParamGroupOf = lambda spec: GRADIENT_ONLY,
    ) -> None:
        self._mpu = mpu
        self._param_group_of = param_group_of
        sites_of = unit_params([unit for stage in stages for unit in stage])
        self._specs_of = unit_specs(sites_of)
        self.specs = {spec.name: spec for specs in self._specs_of.values() for spec in specs}  # of the whole model
        for sites in sites_of.values():
            for module, attribute, spec in sites:
                if spec.values is None and not getattr(module, attribute).is_meta:
                    raise UserError(f"{spec.name} was replaced by values that would be lost; {HOW_TO_INITIALIZE}")

        units_by_rank: list[list[Unit]] = [[] for _ in mpu.pp.ranks]
        for stage, rank in zip(stages, stage_ranks, strict=True):
            units_by_rank[rank] += stage
        self.units = units_by_rank[mpu.pp.index]
        specs_by_rank = [{spec for unit in units for spec in self._specs_of[unit]} for units in units_by_rank]
        tied = _tied_across_ranks(specs_by_rank, mpu.layout.tied_pp_ranks)
        self.buckets = self._build_buckets(tied, dtype, config)
        self.trained_buckets = [bucket for bucket in self.buckets if not bucket.param_group.frozen]

        self._bucket_of = {spec: bucket for bucket in self.buckets for spec in bucket.parameters}
        buckets_of = {}
        for unit in self.units:
            for module, attribute, spec in sites_of[unit]:
                setattr(module, attribute, self._bucket_of[spec].parameters[spec])
            move_buffers(unit, mpu.device, dtype)
            buckets_of[unit] = list(dict.fromkeys(self._bucket_of[spec] for spec in self._specs_of[unit]))
        self.param_gatherer = ParamGatherer(buckets_of, config)
        self.grad_reducer = GradReducer(self.units, buckets_of, config, gemm or Gemm())

    def _build_buckets(self, tied: set[ParamSpec], dtype: torch.dtype, config: ParallelConfig) -> list[Bucket]:
        mpu = self._mpu
        contents = bucket_contents({unit: self._specs_of[unit] for unit in self.units}, tied, mpu, self._param_group_of)
        policies = choose_policies([BucketInfo.of(specs, mpu, tied=specs[0] in tied) for specs in contents], config)
        streams = OffloadStreams(mpu)
        buckets = []
        for specs, policy in zip(contents, policies, strict=True):
            is_statistic = specs[0].kind == "statistic"
            param_dtype = accumulation_dtype(dtype) if is_statistic else dtype
            bucket = Bucket(
                specs,
                mpu,
                param_dtype=param_dtype,
                grad_dtype=main_grad_dtype(param_dtype, config),
                policy=BucketPolicy() if is_statistic else policy,
                param_group=self._param_group_of(specs[0]),
                streams=streams,
                tied=specs[0] in tied and not is_statistic,
            )
            buckets.append(bucket)
        return buckets

    def specs_of(self, unit: Unit) -> Sequence[ParamSpec]:
        return self._specs_of[unit]

    def frozen_prefix(self) -> list[Unit]:
        """Return the model's units before the first with a trained parameter. No gradient is needed below that one."""
        prefix = []
        for unit, specs in self._specs_of.items():
            if not all(self._param_group_of(spec).frozen for spec in specs):
                break
            prefix.append(unit)
        return prefix if any(map(self.specs_of, prefix)) else []

    def has_frozen_statistic(self, module: nn.Module) -> bool:
        """Whether a module of this rank holds a frozen parameter of the kind "statistic"."""
        own = set(module.parameters())
        statistics = [(spec, bucket) for spec, bucket in self._bucket_of.items() if spec.kind == "statistic"]
        return any(bucket.param_group.frozen and bucket.parameters[spec] in own for spec, bucket in statistics)

    def optimizer_states_of(self, name: str) -> tuple[str, ...]:
        """Return the names of the states that a parameter's update rule keeps, on whichever stage it is."""
        return self._param_group_of(self.specs[name]).rule.states

    @property
    def optimizer_states(self) -> tuple[str, ...]:
        """The names of the states that any parameter has."""
        return tuple(dict.fromkeys(state for name in self.specs for state in self.optimizer_states_of(name)))

    def local_shards(self, state: str, *, owned_only: bool = False) -> Iterator[LocalShard]:
        """Yield this rank's shards of the main "weight", the "gradient" or an optimizer state.

        With `owned_only`, all ranks' shards cover each tensor exactly once. A change to a shard counts if it is made
        before the next one is taken, because a weight with a remainder is a copy.
        """
        for bucket in self.trained_buckets if state == "gradient" else self.buckets:
            bucket.params.synchronize()
            flat = bucket.grads.shard if state == "gradient" else bucket.state.get(state)
            if state == "weight" and bucket.params.remainders is not None:
                yield from bucket.joined_weights(owned_only=owned_only)
            elif flat is not None:
                yield from bucket.local_shards(flat, owned_only=owned_only)

    def model_shards(self, unit: Unit) -> Iterator[LocalShard]:
        """Yield the weights that a unit computes with. Under ZeRO-3 they exist only while it runs."""
        for spec in self._specs_of[unit]:
            yield from strip_padding(spec, spec.local_box(self._mpu), self._bucket_of[spec].parameters[spec].detach())

    def trained_names(self, parameters: Collection[Tensor]) -> list[str]:
        """Return the names of those of these parameters that need a gradient."""
        wanted = set(parameters)
        specs = dict.fromkeys(spec for unit in self.units for spec in self._specs_of[unit] if spec.kind != "statistic")
        return [spec.name for spec in specs if self._bucket_of[spec].parameters[spec] in wanted]

    def copy_main_to_model(self) -> None:
        """Make the main weights, which the caller has changed, the ones that the units compute with."""
        for bucket in self.buckets:
            bucket.params.copy_main_to_model()
        self.param_gatherer.after_update()

    def check_replicas(self, iteration: int) -> None:
        """Raise on all ranks if a weight is not finite, or if its replicas differ."""
        problem = first_bad_weight(self.buckets, self._mpu.world)
        if problem:
            raise UserError(f"after iteration {iteration}, {problem}; this state was not saved")

    def synchronize(self) -> None:
        """Leave nothing in flight, and no stale weight for a script that reads its model after `pretrain`."""
        self.param_gatherer.all_gather_resident()
        for bucket in self.buckets:
            bucket.params.synchronize()


def main_grad_dtype(param_dtype: torch.dtype, config: ParallelConfig) -> torch.dtype:
    if config.bf16_grads and param_dtype == torch.bfloat16:
        return param_dtype
    return accumulation_dtype(param_dtype)


def _tied_across_ranks(specs_by_rank: Sequence[set[ParamSpec]], tied_ranks: Sequence[int]) -> set[ParamSpec]:
    holders = Counter(spec for specs in specs_by_rank for spec in specs)
    tied = {spec for spec, count in holders.items() if count > 1}
    for spec in sorted(tied, key=lambda spec: spec.name):
        ranks = [rank for rank, specs in enumerate(specs_by_rank) if spec in specs]
        if ranks == list(tied_ranks):
            continue
        if list(tied_ranks) == [0, len(specs_by_rank) - 1]:
            raise UserError(f"only the first and last stage can share a weight, but a middle one has {spec.name}")
        raise UserError(
            f"PP ranks {ranks} cannot share {spec.name} beside ranks {list(tied_ranks)} that share the embedding; "
            "put the m of --pipeline-model-parallel-layout on the last stage"
        )
    return tied


def bucket_contents(
    specs_of: Mapping[Unit, Sequence[ParamSpec]], tied: set[ParamSpec], mpu: MPU, param_group_of: ParamGroupOf
) -> list[list[ParamSpec]]:
    """Sort a rank's parameters into buckets."""
    users = Counter(spec for specs in specs_of.values() for spec in specs)
    contents: dict[object, dict[ParamSpec, None]] = {}
    for unit, specs in specs_of.items():
        for spec in specs:
            scope: object
            if spec in tied or users[spec] > 1:
                scope = spec  # alone, so that all of its users shard it alike
            elif spec.is_matrix:
                scope = unit  # gathered and reduced with the unit's other matrices
            else:
                scope = None  # all of the rank's biases and norms together
            key = (scope, mpu.group(*spec.replica_axes), spec.kind, param_group_of(spec))
            contents.setdefault(key, {})[spec] = None
    return [list(specs) for specs in contents.values()]


class BucketInfo(NamedTuple):
    numel: int
    is_matrix: bool
    tied: bool

    @classmethod
    def of(cls, specs: Sequence[ParamSpec], mpu: MPU, *, tied: bool) -> "BucketInfo":
        return cls(sum(spec.local_box(mpu).numel for spec in specs), specs[0].is_matrix, tied)


def choose_policies(buckets: Sequence[BucketInfo], config: ParallelConfig) -> list[BucketPolicy]:
    """Choose each bucket's ZeRO stage and offload. This is static, since the order of use is known."""
    everything = range(len(buckets))
    matrices = [index for index in everything if buckets[index].is_matrix]
    zero3 = _choose_fraction(buckets, matrices, config.shard_param_fraction) if config.sharding_stage == 3 else []
    offload_params = _choose_fraction(buckets, zero3, config.param_offload_fraction)
    # Offloading 16-bit weights while their fp32 copies stayed on the device would save next to nothing.
    optimizer_fraction = config.optimizer_offload_fraction if config.optimizer_cpu_offload else 0
    offload_optimizer = _choose_fraction(buckets, everything, optimizer_fraction, including=offload_params)

    policies = []
    for index in everything:
        if index in zero3:
            zero_stage = 3
        elif index in matrices:
            zero_stage = min(config.sharding_stage, 2)
        else:  # all units read the bucket of biases and norms, so it stops at ZeRO-1
            zero_stage = min(config.sharding_stage, 1)
        policies.append(BucketPolicy(zero_stage, index in offload_optimizer, index in offload_params))
    return policies


def _choose_fraction(
    buckets: Sequence[BucketInfo], among: Sequence[int], fraction: float, including: Sequence[int] = ()
) -> list[int]:
    """Choose about that fraction by size. A tied bucket goes by the fraction alone, so that its two stages agree."""
    chosen = [index for index in among if index in including or (buckets[index].tied and fraction >= 0.5)]
    remaining = fraction * sum(buckets[i].numel for i in among) - sum(buckets[i].numel for i in chosen)
    for index in among:
        if index not in chosen and not buckets[index].tied and buckets[index].numel / 2 <= remaining:
            chosen.append(index)
            remaining -= buckets[index].numel
    return chosen
