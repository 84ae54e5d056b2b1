"""The correctness checks of `make gpu-check`. Each is one rank's part, and returns the optional kernels that it ran."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.cluster.launch import LocalRanks, make_deterministic
from megalite.config.job import Config
from megalite.config.parallel import PLAIN_KERNELS
from megalite.config.parsing import parse_job
from megalite.core.kernels.attention import CausalAttention, DropoutKeys
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.core.rng import DropoutMasks
from megalite.errors import UserError
from megalite.training.recipe import Recipe
from megalite.training.startup import start
from megalite.verify import compare
from megalite.verify.shrink import SMALL_VOCABULARY, generated_data, prepare
from megalite.verify.sides import compute_gradients, whole_tensors

MODEL = f"""--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 256 --max-position-embeddings 256
    --tokenizer-type NullTokenizer --vocab-size {SMALL_VOCABULARY - 1} --micro-batch-size 2 --global-batch-size 8
    --lr 1e-3 --train-iters 4 --eval-iters 0 --verify-full-size"""
WITHOUT_A_GPU = "--seq-length 16 --num-layers 2 --global-batch-size 4 --verify-steps 1 --no-compile"
RECIPE = Recipe(dataset=generated_data)

LLAMA = """--bf16 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --qk-layernorm --attention-dropout 0"""
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
WINDOWS = "--window-size 9,0 --window-attn-skip-freq 2"
SDPA = "--attention-backend fused"
EXPERTS = "--num-experts 4 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01"
OFFLOAD = "--zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP = "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap"
PP = "--num-layers 4 --pipeline-model-parallel-size 2 --pipeline-schedule"


def verified(config: Config, mpu: MPU) -> Collection[str]:
    """As `megalite verify`: against plain torch in fp64, on one process."""
    config, recipe, _ = prepare(config, RECIPE, may_change_layout=True)
    return compare(config, recipe, mpu)


def resumes_bit_for_bit(config: Config, mpu: MPU) -> Collection[str]:
    make_deterministic()
    ran = set()

    def weights_after(steps: int, **flags: str) -> dict[str, Tensor]:
        session = start(config.with_flags(**flags), mpu, RECIPE)
        while session.trainer.progress.iteration < steps:
            session.trainer.clip_and_update(compute_gradients(session))
        if flags:
            session.save()
        session.close()
        ran.update(session.kernels.ran)
        return whole_tensors(session, "weight")

    whole = weights_after(4)
    with tempfile.TemporaryDirectory() as folder:
        weights_after(2, save=folder, load=folder)
        resumed = weights_after(4, save=folder, load=folder)
    for name, weight in whole.items():
        if not torch.equal(weight, resumed[name]):
            raise UserError(f"{name} differs after a resume")
    return ran


def replays_dropout(config: Config, mpu: MPU) -> Collection[str]:
    """A fused kernel draws its own masks. A recomputation must draw the same, and so come far closer than no masks."""
    ran = set()

    def gradient(**flags: object) -> Tensor:
        session = start(config.with_flags(**flags), mpu, RECIPE)
        compute_gradients(session)
        session.close()
        ran.update(session.kernels.ran)
        return torch.cat([x.flatten() for x in whole_tensors(session, "gradient").values()])

    plain, rerun, undropped = gradient(), gradient(recompute_granularity="full"), gradient(attention_dropout=0.0)
    share = (rerun - plain).norm() / (undropped - plain).norm()
    if not share < 0.1:
        raise UserError(f"recomputation changes the gradient by {share:.2g} of what dropout does")
    return ran


def drops_its_share(config: Config, mpu: MPU) -> Collection[str]:
    """With equal scores and one-hot values, attention's output is its dropout mask."""
    kernels, device, wanted = Kernels(config.compute, mpu.device), mpu.device, config.model.attention_dropout
    heads, length = 16, 128
    attend = CausalAttention(kernels, DropoutMasks("attention", wanted, range(length), device, range(heads)))
    q = torch.zeros(1, length, heads, length, dtype=kernels.dtype, device=device)
    v = q + torch.eye(length, dtype=kernels.dtype, device=device)[:, None]
    keys = DropoutKeys(torch.arange(length, dtype=torch.int32, device=device)[None], microbatch=0)
    kept = attend(q, q, v, AttentionMask(device), keys).count_nonzero().item()
    dropped = 1 - kept / (heads * length * (length + 1) / 2)
    if abs(dropped - wanted) > 0.005:  # six standard deviations
        raise UserError(f"attention drops {dropped:.3f} of its weights, not {wanted}")
    return kernels.ran


def kernels_hold_at_their_edges(config: Config, mpu: MPU) -> Collection[str]:
    """Fewer queries than keys, as context ranks have, heads that need padding, and experts with no tokens."""
    kernels, device = Kernels(config.compute, mpu.device), mpu.device
    plain = Kernels(config.with_flags(**PLAIN_KERNELS).compute, device)
    generator, no_dropout = torch.Generator().manual_seed(0), DropoutMasks("", 0, range(0), device)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, kernels.dtype)

    def attend(chosen: Kernels, *inputs: Tensor) -> Tensor:
        q, k, v = (x.detach().requires_grad_() for x in inputs)
        out = CausalAttention(chosen, no_dropout)(q, k, v, AttentionMask(device), None)
        return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out, (q, k, v), q))]).double()

    for size in (128, 100):
        inputs = draw(2, 48, 4, size), draw(2, 144, 2, size), draw(2, 144, 2, size)
        exact = attend(plain, *(x.double() for x in inputs))
        if not (attend(kernels, *inputs) - exact).norm() <= 3 * (attend(plain, *inputs) - exact).norm():
            raise UserError(f"attention of the last queries is wrong with heads of {size}")
    rows, matrices, sizes = draw(24, 32), draw(5, 16, 32).mT, [0, 5, 0, 19, 0]
    ends = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    product = kernels.gemm.grouped_dgrad(rows, matrices, sizes, ends)
    exact = torch.cat([run.double() @ x.double() for run, x in zip(rows.split(sizes), matrices, strict=True)])
    if not (product - exact).norm() <= torch.finfo(kernels.dtype).eps * exact.norm():
        raise UserError("the grouped matmul is wrong where an expert has no tokens")
    return kernels.ran - {"compiled regions"}  # made for the path by matmuls, which is not the one checked


class Check(NamedTuple):
    name: str
    function: Callable[[Config, MPU], Collection[str]]
    flags: str
    ranks: int = 1


# The most used paths first, for a run that is cut short.
CHECKS = [
    Check("GPT-2 in bf16", verified, "--bf16"),
    Check("Llama with grouped queries", verified, LLAMA),
    Check("Llama by SDPA", verified, f"{LLAMA} {SDPA}"),
    Check("packed documents and windows", verified, f"{LLAMA} {PACKED} {WINDOWS}"),
    Check("packed documents by SDPA", verified, f"{LLAMA} {PACKED} {WINDOWS} {SDPA}"),
    Check("experts", verified, f"{LLAMA} {EXPERTS}"),
    Check("resume", resumes_bit_for_bit, "--bf16 --deterministic-mode --async-save"),
    Check("dropout in a recomputation", replays_dropout, "--bf16 --attention-dropout 0.5"),
    Check("dropout's probability", drops_its_share, "--bf16 --no-compile"),
    Check("dropout's probability by SDPA", drops_its_share, f"--bf16 --no-compile {SDPA}"),
    Check("kernels at their edges", kernels_hold_at_their_edges, "--bf16"),
    Check("SDPA at its edges", kernels_hold_at_their_edges, f"--bf16 {SDPA}"),
    Check("fp16 with loss scaling", verified, "--fp16 --recompute-granularity full"),
    Check("offload", verified, f"--bf16 {OFFLOAD}"),
    Check("attention with hashed dropout", verified, "--bf16 --deterministic-mode"),
    Check("fp32", verified, "--attention-dropout 0"),
    Check("data ranks and experts", verified, f"{LLAMA} {OVERLAP} {EXPERTS} --expert-model-parallel-size 2", 2),
    Check("tensor ranks", verified, f"--bf16 {TP}", 2),
    Check("interleaved pipeline ranks", verified, f"--bf16 {PP} interleaved", 2),
    Check("context ranks with ZeRO-3", verified, f"{LLAMA} {PACKED} --context-parallel-size 2 {OFFLOAD}", 2),
    Check("a V of pipeline ranks", verified, f"--bf16 {PP} zb-v", 2),
    Check("tensor, pipeline and data ranks", verified, f"--bf16 {TP} {PP} interleaved {OVERLAP}", 8),
]


def run_check(check: Check, first_gpu: int | None, *, small: bool) -> dict[str, Any]:
    """In processes of its own, on the GPUs from `first_gpu` on, or else on the CPU."""
    config = parse_job(f"{MODEL} {WITHOUT_A_GPU if small else ''} {check.flags}".split(), check.ranks, own_data=True)
    launcher = LocalRanks(
        start_method="forkserver",
        strict=first_gpu is None,
        on_gpus=first_gpu is not None,
        first_gpu=first_gpu or 0,
        timeout=timedelta(minutes=3),
    )
    try:
        ranks = launcher.run(layout_of(config), functools.partial(_quietly, check, config))
    except Exception as error:
        return {"status": "FAILED", "error": "\n".join([str(error), *getattr(error, "__notes__", ())])}
    return {"status": "ok", "kernels": sorted(set().union(*ranks))}


def _quietly(check: Check, config: Config, mpu: MPU) -> Collection[str]:
    with contextlib.redirect_stdout(io.StringIO()):
        return check.function(config, mpu)
