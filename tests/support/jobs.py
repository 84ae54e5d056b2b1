"""Small jobs with untidy sizes, and ways to run them and to put the ranks' results together."""

import contextlib
import functools
import io
import itertools
import math
import re
import shlex
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from megalite.config.parsing import parse_job
from megalite.core.layout import layout_of
from megalite.data.tokenizer import build_tokenizer
from megalite.training.loop import train
from megalite.training.recipe import Recipe
from megalite.training.startup import start
from megalite.verify.sides import compute_gradients
from tests.support.data import build_splits
from tests.support.ranks import run_ranks
from tests.support.reference_gpt import ReferenceGPT, untidy_values

# A prime vocabulary, layers that no pipeline divides, a clip that always bites, and uneven token counts.
COMMON = """
    --num-layers 3 --hidden-size 20 --ffn-hidden-size 42 --kv-channels 4 --seq-length 9 --max-position-embeddings 11
    --tokenizer-type NullTokenizer --vocab-size 96 --make-vocab-size-divisible-by 1 --eod-mask-loss --split 80,10,10
    --micro-batch-size 2 --global-batch-size 12 --train-iters 3 --eval-iters 2 --log-interval 1 --seed 7
    --lr 0.01 --lr-decay-style constant --weight-decay 0.1 --clip-grad 0.3 --adam-beta2 0.95
    --hidden-dropout 0.2 --attention-dropout 0.3 --no-compile
"""
GPT2 = f"{COMMON} --num-attention-heads 6 --qk-layernorm"
LLAMA = f"""{COMMON} --num-attention-heads 12 --group-query-attention --num-query-groups 6 --swiglu --qk-layernorm
    --normalization RMSNorm --position-embedding-type rope --rotary-base 50 --disable-bias-linear
    --untie-embeddings-and-output-weights --reset-position-ids --reset-attention-mask
"""
# Coefficients of about 1, so that a wrong factor in a router's loss shows; and a dense layer between the others.
EXPERTS = """--num-experts 6 --moe-ffn-hidden-size 8 --moe-layer-freq 2 --moe-z-loss-coeff 0.3
    --moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 1 0.7
"""
# Block variants, in the sets in which open models have them. Every constant is one that changes the result.
YARN = """--rotary-scaling-factor 4 --yarn-original-max-position-embeddings 40 --yarn-beta-fast 5 --yarn-beta-slow 0.5
    --mscale 1.3 --mscale-all-dim 0.4 --no-yarn-correction-range-round-to-int"""
WINDOWS = "--window-size 4,0 --window-attn-skip-freq 2"
GEMMA = f"""--geglu --norm-placement sandwich --apply-layernorm-1p --embedding-multiplier 3 --attention-multiplier 0.7
    --logit-multiplier 6 --final-logit-softcapping 5 {WINDOWS} --window-rotary-base 7 --no-window-rope-scaling
    --position-embedding-type rope --use-rope-scaling --rope-scaling-original-max-position-embeddings 30
    --rope-scaling-low-freq-factor 0.5 --rope-scaling-high-freq-factor 6 --attention-output-gate"""
OLMO = """--normalization RMSNorm --norm-placement post --qk-layernorm-across-heads --z-loss-weight 0.2 --no-rope-freq 3
    --residual-multiplier 0.6 --position-embedding-type rope"""
GPT_OSS = f"""--quick-geglu --activation-func-clamp-value 0.9 --glu-linear-offset 1 --softmax-type learnable {WINDOWS}
    --position-embedding-type yarn {YARN}"""
MUP = "--use-mup --mup-base-hidden-size 8 --mup-embedding-mult 1.5 --mup-base-head-dim 3 --adam-eps 1e-4"
MLA = f"""--multi-latent-attention --num-attention-heads 6 --num-query-groups 6 --position-embedding-type rope {YARN}
    --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 3 --qk-pos-emb-head-dim 4 --v-head-dim 5"""
MTP = "--mtp-num-layers 2 --mtp-loss-scaling-factor 0.8 --position-embedding-type rope"
MUON = "--optimizer muon --muon-nesterov --muon-extra-scale-factor 0.4"

TP2, TP3 = (f"--tensor-model-parallel-size {size}" for size in (2, 3))
PP2, PP3 = (f"--pipeline-model-parallel-size {size}" for size in (2, 3))
CP2, EP2 = "--context-parallel-size 2", "--expert-model-parallel-size 2"
GRID = "--tensor-model-parallel-size 4 --tensor-parallel-mode 2d"
SP, SHARDED = "--sequence-parallel", "--use-distributed-optimizer"
OVERLAP = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"  # Megatron's flags for the default
BLOCKING = "--no-overlap-grad-reduce --no-overlap-param-gather"
REMAINDERS, BF16_MOMENTS = "--use-precision-aware-optimizer", "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@dataclass(frozen=True)
class Job:
    """A command line and how to run it. `strict` turns on the communication sanitizer."""

    flags: str
    dp: int = 1
    recipe: Recipe = Recipe()  # noqa: RUF009
    extra_flags: object = None
    loss_scaling: bool = False  # the dynamic scale of --fp16, in any precision
    strict: bool = True
    on_gpus: bool = False
    machine: object = None  # starts the ranks with its `run_ranks`, as a null GPU does

    def plus(self, flags="", dp=None, **fields):
        return replace(self, flags=f"{self.flags} {flags}", dp=dp or self.dp, **fields)

    def without(self, flags):
        return replace(self, flags=self.flags.replace(flags, ""))

    @property
    def argv(self):
        return shlex.split(self.flags)

    @property
    def world_size(self):
        sizes = dict(re.findall(r"--(tensor-model|pipeline-model|context)-parallel-size (\d+)", self.flags))
        return self.dp * math.prod(map(int, sizes.values()))

    @functools.cached_property
    def config(self):
        """Parsed once: it is pickled with the job, for the ranks."""
        own_data = self.recipe.dataset is not None
        config = parse_job(self.argv, self.world_size, extra_flags=self.extra_flags, own_data=own_data)
        return config.with_flags(fp16=True, loss_scale_window=2) if self.loss_scaling else config

    def start(self, mpu, **options):
        return start(self.config, mpu, self.recipe, **options)

    def run(self, function, *args):
        """Return `function(mpu, job, *args)` of every rank."""
        if self.machine:
            return self.machine.run_ranks(layout_of(self.config), function, self, *args)
        return run_ranks(layout_of(self.config), function, self, *args, strict=self.strict, on_gpus=self.on_gpus)

    def train(self, *, before=None):
        """Run the whole job, as the command does. Return what all ranks printed."""
        return "".join(self.run(_train_and_capture, before))

    def record(self, *, untidy=True, before=None):
        """Return every step's results. `before(mpu)` runs first on each rank, to plant a fault."""
        ranks = self.run(_record_steps, untidy, before)
        steps = []
        for records in zip(*(rank["steps"] for rank in ranks), strict=True):
            assert len({str((step["loss"], step["norm"])) for step in records}) == 1, "ranks disagree on loss or norm"
            kinds = ("gradients", "read", "weights", "moments")
            steps.append(records[0] | {kind: assemble(step[kind] for step in records) for kind in kinds})
        initial = assemble(rank["initial"] for rank in ranks)
        return {"initial": initial, "steps": steps, "validation": ranks[0]["validation"]}

    def samples(self):
        """Training, validation and test samples."""
        config = self.config
        if self.recipe.dataset:
            return self.recipe.dataset(None, None)
        tokenizer, evaluation = build_tokenizer(config.tokenizer), config.run.eval_iters * config.global_batch_size
        sizes = (config.train_samples, evaluation, evaluation)
        seed, vocab_size = config.run.seed, tokenizer.vocab_size
        return build_splits(config.data, tokenizer, seed=seed, sizes=sizes, vocab_size=vocab_size, report=len)

    def reference(self, initial=untidy_values, model=ReferenceGPT):
        """Return what `record` should give, from the independent reference model."""
        config, model = self.config, model(self.argv, initial)
        (samples, valid, _), batch = self.samples(), config.global_batch_size
        steps = []
        for first in range(0, config.train_samples, batch):
            loss, gradients, norm = model.step([samples[index] for index in range(first, first + batch)], first)
            weights = {name: weight.detach().clone() for name, weight in model.weights.items()}
            figures = getattr(model, "figures", {})
            steps.append({"loss": loss, "norm": norm, "gradients": gradients, "weights": weights, "figures": figures})
        validation = model.loss([valid[index] for index in range(config.run.eval_iters * batch)]).item()
        return {"steps": steps, "validation": validation}


def _train_and_capture(mpu, job, before):
    if before:
        before(mpu)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(job.config, mpu, job.recipe)
    return output.getvalue()


def snapshot(shards, scale=1):
    """Copy shards to fp64 arrays, which pickle much faster than tensors."""
    return [(s.spec.name, s.spec.box, s.box, (s.values.cpu().double() / scale).numpy()) for s in shards]


def set_weights(store, values):
    for piece in store.local_shards("weight"):
        piece.values.copy_(values(piece.spec.name, piece.spec.shape)[piece.box.within(piece.spec.box)])
    store.copy_main_to_model()


def _record_steps(mpu, job, untidy, before):
    if before:
        before(mpu)
    config = job.config
    session = job.start(mpu)
    trainer = session.trainer
    store = trainer.store
    if untidy:
        set_weights(store, untidy_values)
    initial = snapshot(store.local_shards("weight"))

    # The weights that each unit computes with in a step's first microbatch, as opposed to the main weights.
    read = {}

    def gather_and_record(unit, all_gather=store.param_gatherer.all_gather):
        all_gather(unit)
        if unit not in read:
            read[unit] = snapshot(store.model_shards(unit))

    store.param_gatherer.all_gather = gather_and_record  # a hook on a block would turn its fast path off

    steps = []
    while trainer.progress.iteration < (config.run.exit_interval or config.train_iters):
        read.clear()
        result = compute_gradients(session)
        step = {"loss": sum(result.losses.values()), "norm": result.grad_norm, "figures": result.metrics}
        step["gradients"] = snapshot(store.local_shards("gradient"), trainer.loss_scale)
        step["read"] = [shard for shards in read.values() for shard in shards]
        trainer.clip_and_update(result)
        step["moments"] = snapshot(store.local_shards(store.optimizer_states[0])) if store.optimizer_states else {}
        step["weights"] = snapshot(store.local_shards("weight"))
        steps.append(step)
    if config.run.exit_interval:
        session.save()
    starts = range(0, config.run.eval_iters * config.global_batch_size, config.global_batch_size)
    validation = sum(trainer.evaluate(map(session.data.valid.load, starts)).means.values())
    session.close()
    return {"initial": initial, "steps": steps, "validation": validation}


def assemble(snapshots):
    """Join all ranks' shards into full tensors. Every element must be there, and its replicas must be equal."""
    arrays = {}
    filled = {}
    for name, full_box, box, values in itertools.chain.from_iterable(snapshots):
        if name not in arrays:
            arrays[name] = np.zeros(full_box.shape, dtype=values.dtype)
            filled[name] = np.zeros(full_box.shape, dtype=bool)
        index = box.within(full_box)
        known = filled[name][index]
        same = np.array_equal(arrays[name][index][known], values[known], equal_nan=True)
        assert same, f"the copies of {name} differ"
        arrays[name][index] = values
        filled[name][index] = True
    assert all(mask.all() for mask in filled.values())
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def assert_same_run(actual, expected):
    """Each gradient to 1e-9 of its own size. The floor is for gradients that are truly zero, as a key bias's is."""
    for number, (step, wanted) in enumerate(zip(actual["steps"], expected["steps"], strict=True), 1):
        assert step["gradients"].keys() == wanted["gradients"].keys()
        for name, gradient in wanted["gradients"].items():
            error = (step["gradients"][name] - gradient).abs().max()
            assert error <= 1e-9 * gradient.abs().max() + 1e-15, f"step {number}: gradient of {name} off by {error}"
        for name, weight in wanted["weights"].items():
            assert (step["weights"][name] - weight).abs().max() <= 1e-9, f"step {number}: weight {name}"
        assert abs(step["loss"] - wanted["loss"]) <= 1e-9
        assert step["figures"] == pytest.approx(wanted["figures"], abs=1e-9)
        assert abs(step["norm"] - wanted["norm"]) <= 1e-9 * wanted["norm"]
    assert abs(actual["validation"] - expected["validation"]) <= 1e-9


def assert_same_bits(actual, expected):
    for step, wanted in zip(actual["steps"], expected["steps"], strict=True):
        assert (step["loss"], step["norm"]) == (wanted["loss"], wanted["norm"])
        for kind in ("gradients", "weights"):
            assert [name for name, x in wanted[kind].items() if not torch.equal(step[kind][name], x)] == []


def distance(tensors, others):
    return torch.stack([(tensors[name] - other).square().sum() for name, other in others.items()]).sum().sqrt().item()


def logged(log, field):
    """A field's values in a log, by iteration."""
    pattern = rf"iteration +(\d+)/.* {re.escape(field)}: +(\S+)"
    return {int(iteration): float(value) for iteration, value in re.findall(pattern, log)}


@functools.cache
def reference(job):
    """Share one run of the reference model among all layouts of a job. Callers must not change the result."""
    return job.reference()


def small_batch(dp=1):
    """Return the flag for three microbatches on one DP rank, or for 12 samples on 2, 3 or 6."""
    return f"--global-batch-size {6 if dp == 1 else 12}"


def check(job, layout="", dp=1):
    """Compare the job, in fp64 and in this layout, with the reference model."""
    job = job.plus("--fp64")
    assert_same_run(job.plus(layout, dp).record(), reference(job))


def saved_bytes(mpu, job):
    """Return the bytes of activations that the second block saves for backward."""
    session, saved, sizes = job.start(mpu), [], []
    weights = {bucket.params.full.data_ptr() for bucket in session.trainer.store.buckets}
    for unit in session.trainer.units[1:3]:
        unit.register_forward_hook(lambda *_: sizes.append(sum({x.data_ptr(): x.nbytes() for x in saved}.values())))

    def pack(x):
        if x.untyped_storage().data_ptr() not in weights:
            saved.append(x.untyped_storage())
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        compute_gradients(session)
    session.close()
    return sizes[1] - sizes[0]
