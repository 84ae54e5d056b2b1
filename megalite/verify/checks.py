"""The checks of `megalite verify`: first in fp64, and then in the job's own precision and kernels."""

import dataclasses
import math
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from megalite.checkpoint.resume import ResolvedJob, find_resume_source
from megalite.checkpoint.save import CheckpointSaver
from megalite.config.job import Config
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.sharding import LocalShard
from megalite.core.train_state import LossScale
from megalite.core.units import Unit
from megalite.core.zero.replica_check import first_bad_weight
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.restore import load_or_initialize
from megalite.training.startup import Session, start
from megalite.verify.muon import check_newton_schulz, with_repeatable_update
from megalite.verify.sides import (
    CheckResults,
    compute_gradients,
    matching_part,
    start_one_process,
    unscaled_shards,
    whole_tensors,
)

FP64_LIMIT = 1e-9
# A gradient is measured against its tensor's largest element, but no less than this share of the model's largest: the
# true gradient of a key's bias is zero, and what is computed for it is rounding alone.
GRADIENT_FLOOR = 1e-4
ERROR_RATIO_LIMIT = 3  # the layout's rounding error over that of one process
FP8_ERROR_RATIO_LIMIT = 1.5  # no layout adds FP8 roundings, and one bit less would double the error
# A gradient's error over its size. A router that chooses another expert for a token in a thousand must stay inside.
GRADIENT_LIMITS = {"FP8": 0.5, "bfloat16": 0.25, "float16": 0.1, "tf32": 0.1, "float32": 1e-3}
UPDATE_LIMIT = 1e-3  # the weights' error over how far they moved
UPDATE_LIMIT_WITH_BF16_GRADS = 1e-2
_KERNEL_FAULT = "a kernel or the precision is at fault"


def _in_fp64(config: Config) -> Config:
    """FP8 goes off. --fp16 stays on, for its loss scaling; the scale then changes every other step."""
    return config.with_flags(fp64=True, fp8_format=None, no_compile=True, loss_scale_window=2)


class Fp64Check:
    """Compares in fp64, where rounding is far too small to hide a fault. A `_check_*` returns whether all is well."""

    def __init__(self, config: Config, recipe: Recipe, mpu: MPU, results: CheckResults) -> None:
        self._scratch = config.checkpoint.save
        # Among millions of bf16 moments, one would now and then round the other way on a difference of 1e-16.
        self._config = _in_fp64(config).with_flags(save=None, exp_avg_dtype="fp32", exp_avg_sq_dtype="fp32")
        self._world = mpu.world
        self._results = results
        self._parallel = start(self._config, mpu, recipe, quiet=True)
        self._reference = start_one_process(self._config, recipe, self._parallel)
        self._store = self._parallel.trainer.store
        self._model_order = {name: index for index, name in enumerate(self._store.specs)}

    def run(self) -> Kernels:
        """Return the kernels of the parallel run."""
        if self._parallel.trainer.objective.spans_data_ranks and self._world.index == 0:
            dp_size = self._config.data_parallel_size
            print_line(f"The objective spans DP ranks, so one process takes the microbatches of all {dp_size} joined.")
        steps = (f"Step {number + 1}" for number in range(self._config.train_iters))
        if self._check_initial_weights("At the start") and all(map(self._check_step, steps)):
            self._check_resharding("After the last step")
        self._parallel.close()
        self._reference.close()
        return self._parallel.kernels

    def _check_initial_weights(self, when: str) -> bool:
        shapes = {(name, spec.shape) for name, spec in self._store.specs.items()}
        expected = {(name, spec.shape) for name, spec in self._reference.trainer.store.specs.items()}
        for name, _ in sorted(shapes ^ expected):
            self._results.add("parameters", f"{name} has another shape in one process", math.inf, 0, local=True)
        return self._results.all_pass(when) and self._check_state(when, "initial weights", "weight", limit=0)

    def _check_step(self, when: str) -> bool:
        results = self._results
        if not self._check_samples(when):
            return False
        weights = whole_tensors(self._reference, "weight")

        gatherer = self._store.param_gatherer
        all_gather = gatherer.all_gather

        def gather_and_compare(unit: Unit) -> None:
            all_gather(unit)
            self._compare("weights that layers read", self._store.model_shards(unit), weights, FP64_LIMIT)

        # A hook on the units would turn off their replay and their deferred adds, which are to be checked too.
        with mock.patch.object(gatherer, "all_gather", gather_and_compare):
            actual = compute_gradients(self._parallel)
        expected = compute_gradients(self._reference)
        if not results.all_pass(when):
            return False
        if expected.non_finite:
            self._reference.trainer.clip_and_update(expected)  # which says that the job itself is not finite

        for name, loss in expected.logged.items():
            subject = f"{name} ({actual.non_finite})" if actual.non_finite else name
            results.add("loss", subject, abs(actual.logged[name] - loss) / max(abs(loss), 1), FP64_LIMIT)
        if not (results.all_pass(when) and self._check_gradients(when)):
            return False
        difference = abs(actual.grad_norm - expected.grad_norm) / (expected.grad_norm or 1)
        results.add("gradient norm", "the norm", difference, FP64_LIMIT)
        if not results.all_pass(when):
            return False

        self._parallel.trainer.clip_and_update(actual)
        self._reference.trainer.clip_and_update(expected)
        return self._check_state(when, "updated weights", "weight", FP64_LIMIT)

    def _check_samples(self, when: str) -> bool:
        consumed = self._parallel.trainer.progress.consumed_train_samples
        microbatches = self._parallel.data.train.load(consumed)
        reference_microbatches = self._reference.data.train.load(consumed)
        size = self._config.run.micro_batch_size
        for name in microbatches[0].tensors.keys() - {"document_offsets"}:  # which follow from the document ids
            expected = torch.cat([microbatch.tensors[name] for microbatch in reference_microbatches])
            for microbatch in microbatches:
                first = microbatch.first_sample
                same = torch.equal(microbatch.tensors[name], expected[first - consumed :][:size])
                subject = f"{name} of samples {first} to {first + size - 1}"
                self._results.add("samples", subject, 0 if same else math.inf, 0, order=first, local=True)
        return self._results.all_pass(when)

    def _check_gradients(self, when: str) -> bool:
        expected = whole_tensors(self._reference, "gradient")
        sizes = {name: gradient.abs().max().item() for name, gradient in expected.items()}
        floor = GRADIENT_FLOOR * max(sizes.values()) or 1
        for shard in unscaled_shards(self._parallel, "gradient"):
            name = shard.spec.name
            difference = _error(shard, expected).abs().max().item() / max(sizes[name], floor)
            order = -self._model_order[name]  # a fault spoils all that backward reaches after it
            self._results.add("gradients before clipping", name, difference, FP64_LIMIT, order, local=True)
        return self._results.all_pass(when)

    def _check_resharding(self, when: str) -> bool:
        """The layout saves and one process loads, and then the reverse."""
        problem = first_bad_weight(self._store.buckets, self._world)
        self._results.add("copies of a weight", problem or "", math.inf if problem else 0, 0)
        if not self._results.all_pass(when):
            return False
        folder = None
        if self._world.index == 0:
            if self._scratch:
                Path(self._scratch).mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="megalite-verify-", dir=self._scratch)
        folder = self._world.gather_json(folder)[0]
        try:
            _save(self._parallel, f"{folder}/parallel")
            if not self._check_load(when, self._reference, f"{folder}/parallel"):
                return False
            if self._world.index == 0:
                _save(self._reference, f"{folder}/reference")
            return self._check_load(when, self._parallel, f"{folder}/reference")
        finally:
            if self._world.index == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def _check_load(self, when: str, session: Session, folder: str) -> bool:
        self._world.barrier()
        store = session.trainer.store
        states = ("weight", *store.optimizer_states)
        for state in states:
            for shard in store.local_shards(state):
                shard.values.fill_(torch.nan)  # so that whatever the load leaves out shows
        load_or_initialize(session.trainer, _job_with(session, load=folder), lambda line: None)
        return all(self._check_state(when, "save and reshard", state, limit=0) for state in states)

    def _check_state(self, when: str, check: str, state: str, limit: float) -> bool:
        suffix = "" if state == "weight" else f" ({state})"
        self._compare(check, self._store.local_shards(state), whole_tensors(self._reference, state), limit, suffix)
        return self._results.all_pass(when)

    def _compare(
        self, check: str, shards: Iterable[LocalShard], expected: dict[str, Tensor], limit: float, suffix: str = ""
    ) -> None:
        for shard in shards:
            name = shard.spec.name
            difference = _error(shard, expected).abs().max().item()
            self._results.add(check, name + suffix, difference, limit, self._model_order[name], local=True)


def _error(shard: LocalShard, expected: dict[str, Tensor]) -> Tensor:
    return shard.values.cpu() - matching_part(expected, shard)


def _save(session: Session, folder: str) -> None:
    job = _job_with(session, save=folder, async_save=False)
    saver = CheckpointSaver(job, session.trainer.store, session.trainer.mpu.world, lambda line: None)
    dataclasses.replace(session, saver=saver).save()


def _job_with(session: Session, **flags: object) -> ResolvedJob:
    config = session.job.config.with_flags(**flags)
    return dataclasses.replace(session.job, config=config, source=find_resume_source(config.checkpoint))


class PrecisionCheck:
    """The layout may not round much worse than one process, and neither may be far from a run in fp64.

    All three runs update with the fp64 gradients. Their weights thus stay together, so that a step's error is its own,
    and the optimizer is checked apart from the gradients.
    """

    def __init__(self, config: Config, recipe: Recipe, mpu: MPU, results: CheckResults) -> None:
        config = config.with_flags(save=None)
        self._muon_config = config if config.optimizer.uses_muon else None
        if self._muon_config:
            config, note = with_repeatable_update(config)
            if mpu.rank == 0:
                print_line(note)
        if mpu.device.type == "cuda" and config.model.attention_dropout and not config.compute.deterministic_mode:
            config = config.with_flags(attention_dropout=0.0)
            if mpu.rank == 0:
                print_line(
                    "Rounding is compared without attention dropout, whose masks a GPU's kernel draws by layout."
                )
        self._config = config
        self._mpu = mpu
        self._results = results
        self._parallel = start(config, mpu, recipe, quiet=True)
        self._exact = start_one_process(_in_fp64(config), recipe, self._parallel)
        self._rounded = [self._parallel]  # the runs in the job's precision
        if mpu.rank == 0:
            self._rounded.append(start_one_process(config, recipe, self._parallel))

    def run(self) -> Kernels:
        """Return the kernels of the parallel run."""
        if self._parallel.trainer.progress.loss_scale:
            self._lower_loss_scale()
        initial_weights = whole_tensors(self._exact, "weight")
        squares = torch.zeros(3, len(initial_weights), dtype=torch.float64)
        for number in range(self._config.train_iters):
            squares += self._step()
            if not self._results.all_pass(f"Step {number + 1}"):
                break
        if not self._results.failure:
            when = f"Over {self._config.train_iters} steps"
            self._check_gradients(when, self._all_reduce(squares))
            self._check_updates(when, initial_weights)
            if self._muon_config:
                specs = self._parallel.trainer.store.specs.values()
                check_newton_schulz(self._muon_config, specs, self._mpu.device, self._results)
                self._results.all_pass("In Muon", _KERNEL_FAULT)
        for session in (self._exact, *self._rounded):
            session.close()
        return self._parallel.kernels

    def _lower_loss_scale(self) -> None:
        """Lower the dynamic scale until the first step has room to spare. Skipped steps would compare nothing."""
        optimizer = self._config.optimizer
        value = optimizer.initial_loss_scale
        while value > optimizer.min_loss_scale:
            self._parallel.trainer.progress.loss_scale = LossScale(4 * value, optimizer.hysteresis)
            if compute_gradients(self._parallel).finite:
                break
            value = max(value / 16, optimizer.min_loss_scale)
        for session in self._rounded:
            session.trainer.progress.loss_scale = LossScale(value, optimizer.hysteresis)

    def _step(self) -> Tensor:
        """Take a step in all runs, and return `_squares` of its gradients."""
        expected = compute_gradients(self._exact)
        steps = [compute_gradients(session) for session in self._rounded]
        gradients = whole_tensors(self._exact, "gradient")
        squares = self._squares(gradients, "gradient")
        self._exact.trainer.clip_and_update(expected)
        for session, step in zip(self._rounded, steps, strict=True):
            trainer = session.trainer
            for shard in trainer.store.local_shards("gradient"):
                shard.values.copy_(matching_part(gradients, shard) * trainer.loss_scale)
            trainer.clip_and_update(dataclasses.replace(step, grad_norm=expected.grad_norm, spike=expected.spike))
        problem = first_bad_weight(self._parallel.trainer.store.buckets, self._mpu.world) or steps[0].non_finite
        check = f"{self._config.compute.precision} copies of a weight"
        self._results.add(check, problem or "", math.inf if problem else 0, 0)
        return squares

    def _check_gradients(self, when: str, squares: Tensor) -> None:
        compute = self._config.compute
        precision = "FP8" if compute.fp8_format else compute.precision
        specs = self._parallel.trainer.store.specs
        parallel_errors, reference_errors, sizes = squares
        element_shares = torch.tensor([spec.box.numel for spec in specs.values()], dtype=torch.float64)
        element_shares /= element_shares.sum()

        def add(check: str, errors: Tensor, baselines: Tensor, floors: Tensor, limit: float) -> None:
            check = f"{precision} gradient error {check}"
            for index, name in enumerate(specs):
                difference = _norm_ratio(errors[index], torch.maximum(baselines[index], floors[index]))
                self._results.add(check, name, difference, limit, order=-index)
            self._results.add(check, "the whole model", _norm_ratio(errors.sum(), baselines.sum()), limit, order=1)

        # A tensor of a few elements can be lucky in one process. It is allowed what the model has on average.
        average_errors = torch.maximum(sizes / sizes.sum(), element_shares) * reference_errors.sum()
        if compute.fp8_format:
            add("over a plain emulation's", parallel_errors, reference_errors, average_errors, FP8_ERROR_RATIO_LIMIT)
        else:
            add("over one process's", parallel_errors, reference_errors, average_errors, ERROR_RATIO_LIMIT)
        self._results.all_pass(when, "the layout or a kernel is at fault")

        # Likewise, a gradient that is nearly zero is measured against the model's average.
        average_sizes = element_shares * sizes.sum()
        limit = GRADIENT_LIMITS["tf32" if precision == "float32" and self._parallel.kernels.tf32 else precision]
        add("against fp64", parallel_errors, sizes, average_sizes, limit)
        add("against fp64, one process", reference_errors, sizes, average_sizes, limit)
        self._results.all_pass(when, _KERNEL_FAULT)

    def _check_updates(self, when: str, initial_weights: dict[str, Tensor]) -> None:
        config = self._config
        weights = whole_tensors(self._exact, "weight")
        # A statistic, such as a router's bias, follows counts of tokens and no gradient.
        trained = [spec.kind != "statistic" for spec in self._parallel.trainer.store.specs.values()]
        parallel_error, reference_error, size = self._all_reduce(self._squares(weights, "weight"))[:, trained].sum(1)
        moves = torch.stack([(weights[name] - initial).square().sum() for name, initial in initial_weights.items()])

        bf16_grads = config.parallel.bf16_grads and config.compute.bf16
        limit = UPDATE_LIMIT_WITH_BF16_GRADS if bf16_grads else UPDATE_LIMIT
        # However small the learning rate, each step rounds the fp32 weights.
        rounding = (config.train_iters * torch.finfo(torch.float32).eps) ** 2 * size
        baseline = moves[trained].sum() + rounding / limit**2
        check = f"{config.compute.precision} update error against fp64"
        self._results.add(check, "the whole model", _norm_ratio(parallel_error, baseline), limit)
        self._results.add(f"{check}, one process", "the whole model", _norm_ratio(reference_error, baseline), limit)
        self._results.all_pass(when, _KERNEL_FAULT)

    def _squares(self, expected: dict[str, Tensor], state: str) -> Tensor:
        """Return this rank's share of three sums of squares, as [3, tensors].

        The rows are the error of the parallel run, the error of one process, and the fp64 values themselves.
        """
        column_of = {name: index for index, name in enumerate(expected)}
        squares = torch.zeros(3, len(expected), dtype=torch.float64)
        for row, session in enumerate(self._rounded):
            for shard in unscaled_shards(session, state, owned_only=True):
                squares[row, column_of[shard.spec.name]] += _error(shard, expected).square().sum()
        if self._mpu.rank == 0:
            squares[2] = torch.stack([x.square().sum() for x in expected.values()])
        return squares

    def _all_reduce(self, squares: Tensor) -> Tensor:
        return self._mpu.world.all_reduce(squares.to(self._mpu.device)).wait().cpu()


def _norm_ratio(squared_error: Tensor, squared_baseline: Tensor) -> float:
    return (squared_error / squared_baseline).sqrt().item() if squared_error else 0.0
