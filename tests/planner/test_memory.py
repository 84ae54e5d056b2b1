"""Predicted memory against the bytes that real ranks have alive at the peak of a real step."""

import functools
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.tensor_parallel import cross_entropy
from megalite.planner.hardware import Cluster
from megalite.planner.predictor import Predictor
from tests.support.jobs import CP2, EP2, GRID, MLA, MTP, OVERLAP, PP2, SP, TP2, Job

# Attention dropout and the fused wgrad are off, because a CPU has other paths for them than the planner's GPU.
MODEL = """--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --tokenizer-type NullTokenizer --vocab-size 511 --mock-data --micro-batch-size 2 --global-batch-size 8
    --train-iters 2 --eval-iters 0 --lr 1e-4 --attention-dropout 0 --no-gradient-accumulation-fusion --no-compile"""
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --hidden-dropout 0
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
WIDE = "--hidden-size 192 --seq-length 16 --hidden-dropout 0"  # so that the parameters outweigh the activations
LAYOUTS = {
    "one rank": ("", 1),
    "tp, sp, mlp recomputed": (f"{TP2} {SP} --recompute-activations --recompute-modules mlp", 1),
    "2d": (f"{GRID} --global-batch-size 2", 1),
    "1f1b, block recomputed": (f"{PP2} {LLAMA} --recompute-granularity full --recompute-method block", 1),
    "interleaved": (f"{PP2} --num-virtual-stages-per-pipeline-rank 2 --global-batch-size 10", 1),
    "zb-h1, tp, sp": (f"{PP2} {TP2} {SP} --pipeline-schedule zb-h1 --hidden-dropout 0", 1),
    "zb-v, zero 2": (f"{PP2} {WIDE} --pipeline-schedule zb-v --zero-stage 2 --global-batch-size 16", 2),
    "cp, zero 1": (f"{CP2} {LLAMA} {OVERLAP} --seq-length 256 --max-position-embeddings 256 --global-batch-size 2", 1),
    "experts": (f"{EP2} {LLAMA} --num-experts 4 --moe-layer-freq 2 --moe-aux-loss-coeff 0.01", 2),
    "zero 3, recomputed in twos": (f"{WIDE} --zero-stage 3 --recompute-granularity full --recompute-num-layers 2", 2),
    "offload, bf16": (f"{WIDE} --bf16 --zero-stage 3 --param-offload-fraction 0.5 --optimizer-cpu-offload", 2),
    "muon": (f"{WIDE} --optimizer muon --muon-fp32-matmul-prec highest --zero-stage 1 {TP2}", 2),
    "muon on one rank": (f"{WIDE} --optimizer muon --muon-fp32-matmul-prec highest --micro-batch-size 1", 1),
    "latent attention, mtp": (f"{LLAMA} {MLA} {MTP} {PP2} --pipeline-model-parallel-layout Etttt|mmL", 1),
    "variants": (f"{LLAMA} --norm-placement sandwich --attention-output-gate --final-logit-softcapping 9", 1),
    "document masks": (f"{LLAMA} --reset-attention-mask --seq-length 256 --max-position-embeddings 256", 1),
}
QUICK = ("one rank", "zb-h1, tp, sp", "offload, bf16")


class LiveBytes(TorchDispatchMode):
    """Follows every storage from the operator that makes it to its end. It shares nothing with the planner."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.live = self.peak = 0

    def note(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._resize, key, None)
        self._resize(key, storage.nbytes())

    def _resize(self, key, size):
        self.live += (size or 0) - self.sizes.pop(key, 0)
        self.peak = max(self.peak, self.live)
        if size is not None:
            self.sizes[key] = size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        # A view adds nothing, except one of gloo's private copy of a reduce-scatter's input, which NCCL does not make.
        for x in () if func.is_view else tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.note(x.untyped_storage())
        return result


def measure(mpu, job):
    gc.collect()
    gc.freeze()  # what the process had before the job is not listed below
    session = job.start(mpu, quiet=True)
    counter = LiveBytes()
    resize = torch.UntypedStorage.resize_
    microbatches = session.data.train.load(0)
    with warnings.catch_warnings(action="ignore"):
        for x in gc.get_objects():
            if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta:
                counter.note(x.untyped_storage())
    del x
    with counter, mock.patch.object(torch.UntypedStorage, "resize_", lambda x, size: counter.note(resize(x, size))):
        session.trainer.train_step(lambda _: microbatches)
    session.close()
    return mpu.pp.index, counter.peak


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in LAYOUTS])
def test_predicted_memory_is_within_a_tenth_of_the_measured_peak(name):
    flags, dp = LAYOUTS[name]
    job = Job(f"{MODEL} {flags}", dp, strict=False)
    with mock.patch.multiple(cross_entropy, MIN_GPU_CHUNK=1, _GEMM_TILE=1):  # the head's chunks on a CPU
        prediction = Predictor(Cluster.of("a100-80gb"), 512)(job.config)
    ratios = []
    for rank, measured in job.run(measure):
        memory = prediction.memory_of(rank)
        ratios.append((memory.total + memory.host) / measured)  # on a CPU, the host's bytes are among the rest
    print(f"{name}: predicted / measured {min(ratios):.3f} to {max(ratios):.3f}")
    assert ratios == pytest.approx([1] * len(ratios), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"{LLAMA} --qk-layernorm"], ids=["gpt", "llama"])
def test_compiled_regions_save_what_the_planner_assumes(flags, monkeypatch):
    """This backend chooses what to save as the default one does, and generates no code."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager_decomp_partition"))
    job = Job(f"{MODEL} {flags} --global-batch-size 2").without("--no-compile")
    session = job.start(MPU(Layout(), 0, torch.device("cpu")), quiet=True)
    saved = {}
    assert session.kernels.compiled

    def save(x):
        if not isinstance(x, torch.nn.Parameter):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        session.trainer.train_step(session.data.train.load)
    session.close()
    torch._dynamo.reset()
    predicted = Predictor(Cluster.of("a100-80gb"), 512)(job.config).memory
    print(f"compiled: predicted / measured {predicted.activations / sum(saved.values()):.3f}")
    assert predicted.activations == pytest.approx(sum(saved.values()), rel=0.1)
