"""The parameters of one pipeline rank, sorted into buckets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from megalite.config.parallel import ParallelConfig
from megalite.core.comm import Group
from megalite.core.kernels.gemm import Matmuls
from megalite.core.mpu import MPU
from megalite.core.rng import hash64
from megalite.core.sharding import LocalShard, ParamSpec, declarations, move_buffers, strip_padding
from megalite.core.units import Unit, accumulation_dtype, unit_names
from megalite.core.zero.buckets import ALIGNMENT, Bucket
from megalite.core.zero.grad_reduce import Reducer
from megalite.core.zero.offload import HostLink
from megalite.core.zero.param_gather import Gatherer
from megalite.core.zero.policy import Candidate, Placement, place
from megalite.errors import UserError


class ParameterStore:
    """Gives storage to the units of this rank's stages. All ranks of a stage make the same calls in the same order."""

    def __init__(
        self,
        stages: Sequence[Sequence[Unit]],
        mpu: MPU,
        dtype: torch.dtype,
        config: ParallelConfig,
        stage_ranks: Sequence[int] = (0,),
        matmuls: Matmuls | None = None,
    ) -> None:
        all_units = [unit for stage in stages for unit in stage]
        held: list[list[Unit]] = [[] for _ in mpu.pp.ranks]
        for stage, rank in zip(stages, stage_ranks, strict=True):
            held[rank] += stage
        self.units = held[mpu.pp.index]
        found = declarations(list(zip(unit_names(all_units), all_units, strict=True)))
        declared = dict(zip(all_units, found, strict=True))
        specs_of = {unit: list(dict.fromkeys(spec for _, _, spec in declared[unit])) for unit in all_units}
        self.specs = {spec.name: spec for specs in specs_of.values() for spec in specs}  # of the whole model, in order
        for module, attribute, spec in (declaration for own in found for declaration in own):
            if not getattr(module, attribute).requires_grad:
                raise UserError(f"{spec.name} is frozen, and megalite trains every parameter; make it a buffer")

        tied = _tied([{spec for unit in units for spec in specs_of[unit]} for units in held])
        contents = bucket_contents({unit: specs_of[unit] for unit in self.units}, tied, mpu)
        candidates = [
            Candidate(sum(spec.local_box(mpu).numel for spec in specs), specs[0].decay, specs[0] in tied)
            for specs in contents
        ]
        link = HostLink(mpu)
        narrow = config.grad_reduce_in_bf16 and dtype == torch.bfloat16
        dtypes = (dtype, dtype if narrow else accumulation_dtype(dtype))
        self.buckets = [
            Bucket(specs, mpu, (accumulation_dtype(dtype),) * 2, Placement(0, False, False), link, False)
            if specs[0].adjusted
            else Bucket(specs, mpu, dtypes, placement, link, specs[0] in tied)
            for specs, placement in zip(contents, place(candidates, config), strict=True)
        ]

        self._mpu, self._specs_of = mpu, specs_of
        self._bucket_of = {spec: bucket for bucket in self.buckets for spec in bucket.parameters}
        for unit in self.units:
            for module, attribute, spec in declared[unit]:
                setattr(module, attribute, self._bucket_of[spec].parameters[spec])
            move_buffers(unit, mpu.device, dtype)
        buckets_of = {
            unit: list(dict.fromkeys(map(self._bucket_of.__getitem__, specs_of[unit]))) for unit in self.units
        }
        self.gatherer = Gatherer(buckets_of, config)
        self.reducer = Reducer(buckets_of, config, matmuls or Matmuls())

    def local_shards(self, state: str, *, owned_only: bool = False) -> Iterator[LocalShard]:
        """This rank's part of the master weights, a moment or the "gradient". All ranks' owned parts tile a tensor."""
        for bucket in self.buckets:
            bucket.weights.synchronize()
            shard = bucket.grads.shard if state == "gradient" else bucket.state[state]
            yield from bucket.local_shards(shard, owned_only=owned_only)

    def model_shards(self, unit: Unit) -> Iterator[LocalShard]:
        """The weights that a unit computes with, while it holds them."""
        for spec in self._specs_of[unit]:
            yield from strip_padding(spec, spec.local_box(self._mpu), self._bucket_of[spec].parameters[spec].detach())

    def copy_main_to_model(self) -> None:
        """Make the master weights, which the caller has changed, the ones that the units read."""
        for bucket in self.buckets:
            bucket.weights.publish()
        self.gatherer.refresh()

    def check_replicas(self, iteration: int) -> None:
        if problem := first_bad_weight(self, self._mpu.world):
            raise UserError(f"after iteration {iteration}, {problem}; this state was not saved")

    def synchronize(self) -> None:
        """Leave nothing in flight."""
        for bucket in self.buckets:
            bucket.weights.synchronize()


def _tied(stages: Sequence[set[ParamSpec]]) -> set[ParamSpec]:
    tied = {spec for spec, count in Counter(spec for stage in stages for spec in stage).items() if count > 1}
    if in_the_middle := sorted(spec.name for stage in stages[1:-1] for spec in stage & tied):
        raise UserError(f"only the first and last stage can share a weight, but a middle one has {in_the_middle[0]}")
    return tied


def bucket_contents(specs_of: Mapping[Unit, list[ParamSpec]], tied: set[ParamSpec], mpu: MPU) -> list[list[ParamSpec]]:
    """A unit's matrices share a bucket, and so do all of the rank's vectors. A shared weight has one to itself."""
    users = Counter(spec for specs in specs_of.values() for spec in specs)
    contents: dict[object, dict[ParamSpec, None]] = {}
    for unit, specs in specs_of.items():
        for spec in specs:
            home = spec if spec in tied or users[spec] > 1 else unit if spec.decay else "vectors"
            key = home, mpu.group(*spec.replica_axes), spec.decay, spec.decoupled, spec.adjusted
            contents.setdefault(key, {})[spec] = None
    return [list(specs) for specs in contents.values()]


# Checks that all copies of each weight have the same bits.

_ROWS_AT_ONCE = 2**16  # bounds the temporary int64 copy


def first_bad_weight(store: ParameterStore, world: Group) -> str | None:
    """What is wrong with the first weight that has drifted or is not finite. All ranks get the same answer."""
    store.synchronize()
    buckets = sorted(store.buckets, key=lambda bucket: bucket.slots[0].spec.name)  # one order on both tied stages
    problems = [problem for bucket in buckets for problem in _problems(bucket, world)]
    return next(filter(None, world.gather_json(problems[0] if problems else None)), None)


def _problems(bucket: Bucket, world: Group) -> Iterator[str]:
    for piece in bucket.local_shards(bucket.weights.master):
        if not torch.stack(piece.values.aminmax()).isfinite().all():  # one pass, and no temporary
            yield f"{piece.spec.name} is not finite on rank {world.index}"
    held = [(state, flat, bucket.updated.start, bucket.copies) for state, flat in bucket.state.items()]
    if not bucket.weights.temporary:
        bucket.weights.start_gather()
        bucket.weights.wait()
        held.append(("weight", bucket.weights.whole, 0, bucket.replicas))
    for state, flat, start, replicas in held:
        if groups := [group for group in (replicas, bucket.tie) if group.size > 1]:
            parts = (flat[max(slot.offset - start, 0) : max(slot.end - start, 0)] for slot in bucket.slots)
            hashes = torch.stack([_hash(part) for part in parts]).to(world.device)
        for group in groups:
            everyones = group.all_gather(hashes[None]).wait()
            for member, slot in (everyones != everyones[0]).nonzero()[:1].tolist():
                what = bucket.slots[slot].spec.name + ("" if state == "weight" else f" ({state})")
                yield f"the copies of {what} on ranks {group.ranks[0]} and {group.ranks[member]} differ"


def _hash(flat: Tensor) -> Tensor:
    """Each row's sum of bit patterns, times an odd number that depends on the row. Any single change shows."""
    bits = flat.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[flat.dtype.itemsize])
    rows = bits.view(len(flat) // ALIGNMENT, ALIGNMENT)
    sums = torch.cat([part.sum(1) for part in rows.split(_ROWS_AT_ONCE)])
    return (sums * (hash64(0, torch.arange(len(sums), device=flat.device)) | 1)).sum()
