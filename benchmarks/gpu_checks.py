"""The correctness checks of `make gpu-check`. Each runs on every rank, and returns the optional kernels that it ran."""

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
from megalite.core.units import accumulation_dtype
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
PRECISION_AWARE = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
MUON = "--optimizer muon --muon-nesterov"
SINKS = "--softmax-type learnable"
VARIANTS = """--norm-placement sandwich --qk-layernorm-across-heads --attention-output-gate --fp32-residual-connection
    --final-logit-softcapping 5 --z-loss-weight 0.01"""
MLA = "--multi-latent-attention --num-query-groups 4 --q-lora-rank 48"
FP8 = "--fp8-format hybrid"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP = "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap"
PP = "--num-layers 4 --pipeline-model-parallel-size 2 --pipeline-schedule"


def verified(config: Config, mpu: MPU) -> Collection[str]:
    """Compare the job with plain torch in fp64 on one process, as `megalite verify` does."""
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

    uninterrupted = weights_after(4)
    with tempfile.TemporaryDirectory() as folder:
        weights_after(2, save=folder, load=folder)
        resumed = weights_after(4, save=folder, load=folder)
    for name, weight in uninterrupted.items():
        if not torch.equal(weight, resumed[name]):
            raise UserError(f"{name} differs after a resume")
    return ran


def replays_dropout(config: Config, mpu: MPU) -> Collection[str]:
    """Check that activation checkpointing redraws the dropout masks that a fused attention kernel drew."""
    ran = set()

    def gradient(**flags: object) -> Tensor:
        session = start(config.with_flags(**flags), mpu, RECIPE)
        compute_gradients(session)
        session.close()
        ran.update(session.kernels.ran)
        return torch.cat([x.flatten() for x in whole_tensors(session, "gradient").values()])

    baseline = gradient()
    recomputed = gradient(recompute_granularity="full")
    without_dropout = gradient(attention_dropout=0.0)
    ratio = (recomputed - baseline).norm() / (without_dropout - baseline).norm()
    if not ratio < 0.1:
        raise UserError(f"recomputation changes the gradient by {ratio:.2g} of what dropout does")
    return ran


def drops_its_share(config: Config, mpu: MPU) -> Collection[str]:
    """Check attention dropout's probability. With equal scores and one-hot values, the output is the dropout mask."""
    device = mpu.device
    kernels = Kernels(config.compute, device)
    wanted = config.model.attention_dropout
    heads = 16
    length = 128
    attend = CausalAttention(kernels, DropoutMasks("attention", wanted, range(length), device, range(heads)))
    q = torch.zeros(1, length, heads, length, dtype=kernels.dtype, device=device)
    v = q + torch.eye(length, dtype=kernels.dtype, device=device)[:, None]
    keys = DropoutKeys(torch.arange(length, dtype=torch.int32, device=device)[None], microbatch=0)
    kept = attend(q, q, v, AttentionMask(device), keys).count_nonzero().item()
    dropped = 1 - kept / (heads * length * (length + 1) / 2)
    if abs(dropped - wanted) > 0.005:  # six standard deviations
        raise UserError(f"attention drops {dropped:.3f} of its weights, not {wanted}")
    return kernels.ran


def kernel_edge_cases(config: Config, mpu: MPU) -> Collection[str]:
    """Check edge cases: fewer queries than keys (as under CP), heads that need padding, and experts with no tokens."""
    device = mpu.device
    kernels = Kernels(config.compute, device)
    plain = Kernels(config.with_flags(**PLAIN_KERNELS).compute, device)
    generator = torch.Generator().manual_seed(0)
    no_dropout = DropoutMasks("", 0, range(0), device)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, kernels.dtype)

    def attend(chosen: Kernels, *inputs: Tensor) -> Tensor:
        q, k, v = (x.detach().requires_grad_() for x in inputs)
        out = CausalAttention(chosen, no_dropout)(q, k, v, AttentionMask(device), None)
        return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out, (q, k, v), q))]).double()

    for size in (128, 100):
        inputs = draw(2, 48, 4, size), draw(2, 144, 2, size), draw(2, 144, 2, size)
        exact = attend(plain, *(x.double() for x in inputs))
        fused_error = (attend(kernels, *inputs) - exact).norm()
        plain_error = (attend(plain, *inputs) - exact).norm()
        if not fused_error <= 3 * plain_error:
            raise UserError(f"attention of the last queries is wrong with heads of {size}")

    rows = draw(24, 32)
    matrices = draw(5, 16, 32).mT
    tokens_per_expert = [0, 5, 0, 19, 0]
    offsets = torch.tensor(tokens_per_expert, device=device).cumsum(0, dtype=torch.int32)
    product = kernels.gemm.grouped_dgrad(rows, matrices, tokens_per_expert, offsets)
    by_expert = zip(rows.split(tokens_per_expert), matrices, strict=True)
    exact = torch.cat([tokens.double() @ matrix.double() for tokens, matrix in by_expert])
    if not (product - exact).norm() <= torch.finfo(kernels.dtype).eps * exact.norm():
        raise UserError("the grouped matmul is wrong where an expert has no tokens")

    for tokens_per_expert in ([1, 5, 11, 7], [0, 5, 12, 7]):
        offsets = torch.tensor(tokens_per_expert, device=device).cumsum(0, dtype=torch.int32)
        x = draw(24, 32)[:, :16]  # as dispatched rows, which end in their routing weights
        main_grads = torch.zeros(4, 32, 16, dtype=accumulation_dtype(kernels.dtype), device=device)
        kernels.gemm.grouped_wgrad(main_grads, rows, x, tokens_per_expert, offsets)
        by_expert = zip(rows.split(tokens_per_expert), x.split(tokens_per_expert), strict=True)
        exact = torch.stack([grad.double().T @ tokens.double() for grad, tokens in by_expert])
        if not (main_grads - exact).norm() <= torch.finfo(kernels.dtype).eps * exact.norm():
            raise UserError(f"the grouped wgrad is wrong for experts with {tokens_per_expert} tokens")
    return kernels.ran - {"compiled regions"}  # built for unfused attention, which is not what was checked


class Check(NamedTuple):
    name: str
    function: Callable[[Config, MPU], Collection[str]]
    flags: str
    ranks: int = 1


# The most used paths first, in case the run is interrupted.
CHECKS = [
    Check("GPT-2 in bf16", verified, "--bf16"),
    Check("Llama with grouped queries", verified, LLAMA),
    Check("Llama by SDPA", verified, f"{LLAMA} {SDPA}"),
    Check("Llama by FlashAttention", verified, f"{LLAMA} --attention-backend flash"),
    Check("packed documents and windows", verified, f"{LLAMA} {PACKED} {WINDOWS}"),
    Check("packed documents by SDPA", verified, f"{LLAMA} {PACKED} {WINDOWS} {SDPA}"),
    Check("experts", verified, f"{LLAMA} {EXPERTS}"),
    Check("Muon", verified, f"{LLAMA} {MUON}"),
    Check("sinks", verified, f"{LLAMA} {SINKS} {WINDOWS}"),
    Check("sinks in packed documents, by SDPA", verified, f"{LLAMA} {SINKS} {PACKED} {SDPA}"),
    Check("block variants", verified, f"{LLAMA} {VARIANTS}"),
    Check("latent attention and MTP", verified, f"{LLAMA} {MLA} --mtp-num-layers 1"),
    Check("FP8", verified, f"{LLAMA} {FP8}"),
    Check("resume", resumes_bit_for_bit, "--bf16 --deterministic-mode --async-save"),
    Check("dropout in a recomputation", replays_dropout, "--bf16 --attention-dropout 0.5"),
    Check("dropout's probability", drops_its_share, "--bf16 --no-compile"),
    Check("dropout's probability by SDPA", drops_its_share, f"--bf16 --no-compile {SDPA}"),
    Check("kernels at their edges", kernel_edge_cases, "--bf16"),
    Check("SDPA at its edges", kernel_edge_cases, f"--bf16 {SDPA}"),
    Check("fp16 with loss scaling", verified, "--fp16 --recompute-granularity full"),
    Check("offload", verified, f"--bf16 {OFFLOAD}"),
    Check("the precision-aware optimizer", verified, f"--bf16 {PRECISION_AWARE}"),
    Check("attention with hashed dropout", verified, "--bf16 --deterministic-mode"),
    Check("packed documents by FlashAttention-2", verified, f"{LLAMA} {PACKED} {WINDOWS} --deterministic-mode"),
    Check("dropout in packed documents", replays_dropout, f"--bf16 --attention-dropout 0.5 {PACKED} {SDPA}"),
    Check("fp32", verified, "--attention-dropout 0"),
    Check("packed documents in fp32", verified, f"--attention-dropout 0 {PACKED} {WINDOWS}"),
    Check("DP and EP", verified, f"{LLAMA} {OVERLAP} {EXPERTS} --expert-model-parallel-size 2", 2),
    Check("TP", verified, f"--bf16 {TP}", 2),
    Check("TP in FP8", verified, f"--bf16 {TP} {FP8} --ffn-hidden-size 200", 2),
    Check("interleaved 1F1B", verified, f"--bf16 {PP} interleaved", 2),
    Check("CP with ZeRO-3", verified, f"{LLAMA} {PACKED} --context-parallel-size 2 {OFFLOAD}", 2),
    Check("CP by SDPA", verified, f"{LLAMA} {WINDOWS} --context-parallel-size 2 {SDPA}", 2),
    Check("Muon with TP and offload", verified, f"--bf16 {TP} {MUON} {OFFLOAD} --muon-fp32-matmul-prec high", 2),
    Check("ZB-V", verified, f"--bf16 {PP} zb-v", 2),
    Check("TP, PP and DP", verified, f"--bf16 {TP} {PP} interleaved {OVERLAP}", 8),
]


def run_check(check: Check, first_gpu: int | None, *, small: bool) -> dict[str, Any]:
    """Run a check in child processes, on the GPUs from `first_gpu` on, or on the CPU if that is None."""
    size_flags = WITHOUT_A_GPU if small else ""
    config = parse_job(f"{MODEL} {size_flags} {check.flags}".split(), check.ranks, own_data=True)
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
        if "--fp8-format needs a GPU" in str(error):
            return {"status": "not run", "error": "needs an H100 or a later GPU"}
        return {"status": "FAILED", "error": "\n".join([str(error), *getattr(error, "__notes__", ())])}
    return {"status": "ok", "kernels": sorted(set().union(*ranks))}


def _quietly(check: Check, config: Config, mpu: MPU) -> Collection[str]:
    with contextlib.redirect_stdout(io.StringIO()):
        return check.function(config, mpu)
