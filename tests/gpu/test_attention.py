"""Attention takes each GPU's fastest kernel, with no seq x seq mask and no needless work, and overlaps CP's traffic."""

import contextlib
import functools
import io
import itertools
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megalite.config.parallel import ComputeConfig
from megalite.core.comm import AsyncHandle, Group
from megalite.core.context_parallel import AllGatherKVAttention
from megalite.core.kernels.attention import CausalAttention
from megalite.core.kernels.attention_mask import AttentionMask
from megalite.core.kernels.backends import Kernels
from megalite.core.layout import Layout
from megalite.core.rng import DropoutMasks
from megalite.data.collator import Collator
from megalite.training.recipe import Recipe
from tests.null_gpu import Machine, sanitizing, tracing
from tests.support.jobs import CP2, SP, TP2, WINDOWS
from tests.support.observe import OperatorObserver, warm_step
from tests.support.on_null_gpu import ROUNDING, checked_kernels

A100, H100 = Machine(sm=80), Machine(sm=90)
EVERY_PACKAGE = {"flash_attn": True, "flash_attn_3": True}
BF16 = "--bf16 --attention-dropout 0"
ONE_KV_HEAD = "--num-query-groups 1"


def named_and_run(mpu, job):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        session, _ = warm_step(mpu, job)
    session.close()
    named = re.search("attention by (.*), norms", output.getvalue())[1].split(" and ")
    return set(named), {name for name in session.kernels.ran if "SDPA" in name or "flash" in name}


@pytest.mark.parametrize(
    ("sm", "flags", "expected"),
    [
        (90, "--use-flash-attn", {"SDPA cuDNN"}),
        (90, WINDOWS, {"SDPA cuDNN", "flash-attn 3"}),
        (90, "--attention-backend flash", {"flash-attn 3"}),
        (90, "--reset-attention-mask --attention-backend fused", {"SDPA flash"}),
        (90, "--attention-dropout 0.1", {"flash-attn"}),
        (90, "--deterministic-mode --window-size 4,0", {"flash-attn"}),
        (90, "--kv-channels 6", {"flash-attn"}),
        (80, WINDOWS, {"flash-attn"}),
    ],
)
def test_the_fastest_kernel_runs_and_start_up_names_it(small_gpt2, sm, flags, expected):
    job = small_gpt2.plus(f"{BF16} --global-batch-size 2 {flags}", machine=Machine(sm=sm, **EVERY_PACKAGE))
    assert job.run(named_and_run) == [(expected, expected)]


@pytest.mark.parametrize(
    ("model", "flags", "machine", "kernel"),
    [
        ("small_llama", WINDOWS, Machine(**EVERY_PACKAGE), "flash-attn 3"),
        ("small_gpt2", "--window-size 4,0", Machine(**EVERY_PACKAGE), "flash-attn 3"),
        ("small_llama", f"{CP2} {WINDOWS}", Machine(**EVERY_PACKAGE), "flash-attn 3"),
        ("small_llama", f"--context-parallel-size 3 {ONE_KV_HEAD}", H100, "SDPA flash"),
        ("small_llama", f"{CP2} {TP2} {SP} --kv-channels 6 --recompute-granularity full", A100, "SDPA flash"),
    ],
)
def test_a_flash_kernel_is_within_rounding(request, model, flags, machine, kernel):
    assert kernel in checked_kernels(request.getfixturevalue(model).plus(f"{BF16} {flags}"), machine)


@pytest.mark.parametrize("flags", ["", "--reset-attention-mask"])
def test_context_parallelism_in_fp32_is_within_rounding(small_gpt2, flags):
    job = small_gpt2.plus(f"--attention-dropout 0 --group-query-attention --num-query-groups 2 {CP2} {flags}")
    assert "SDPA memory-efficient" in checked_kernels(job, H100)


def as_dicts(job, setup, sizes):
    """The job's training samples, as a script's dataset with document ids of its own."""
    collate = Collator(job.config, SimpleNamespace(eod=96, pad=None))
    samples = job.samples()[0]
    batches = [collate([samples[index]]) for index in range(job.config.train_samples)]
    names = ("tokens", "labels", "loss_mask", "position_ids")
    items = [
        {name: batch[name][0] for name in names} | {"document_ids": -batch["document_ids"][0]} for batch in batches
    ]
    return items, None, None


def with_own_document_ids(job):
    own = job.plus(recipe=Recipe(dataset=functools.partial(as_dicts, job)))
    return own.without("--eod-mask-loss").without("--reset-position-ids --reset-attention-mask")


@pytest.mark.parametrize(("machine", "kernel"), [(H100, "SDPA flash"), (Machine(flash_attn=True), "flash-attn")])
def test_a_datasets_own_document_ids_go_to_a_flash_kernel(small_llama, machine, kernel):
    job = small_llama.plus(f"{BF16} {CP2}")
    assert kernel in checked_kernels(with_own_document_ids(job), machine, like=job)


def second_step(mpu, job):
    """Return its masks, its syncs, and for each variable-length call the longest sequence and its bound."""
    session, step = warm_step(mpu, job)
    seq_length = job.config.data.seq_length
    masks = []
    operator = torch.ops.aten._flash_attention_forward

    def observe(name, result):
        if isinstance(result, torch.Tensor) and result.shape[-2:] == (seq_length // mpu.cp.size**2, seq_length):
            masks.append(name)

    with mock.patch.object(operator, "default", wraps=operator.default) as flash, tracing() as trace:
        step()
    with OperatorObserver(observe):
        step()
    session.close()
    bounds = [(call.args[4], call.args[6]) for call in flash.call_args_list if call.args[4] is not None]
    lengths = [(cu_seqlens.diff().max().item(), bound) for cu_seqlens, bound in bounds]
    return masks, sum(call.kind == "sync" for call in trace), lengths


LONGER = "--seq-length 28 --max-position-embeddings 28 --train-iters 3 --global-batch-size 2"


@pytest.mark.parametrize("own_ids", [False, True])
def test_documents_and_windows_need_no_mask_and_no_sync_with_dropout_too(small_llama, own_ids):
    job = small_llama.plus(f"--bf16 {LONGER} {WINDOWS}")
    job = with_own_document_ids(job) if own_ids else job
    [(masks, syncs, lengths)] = job.plus(machine=H100).run(second_step)
    assert (masks, syncs, len(lengths)) == ([], 1, 2)
    assert all(longest == max_seqlen < 28 for longest, max_seqlen in lengths)


@pytest.mark.parametrize(("precision", "has_mask"), [("--bf16", False), ("", True)])
def test_under_context_parallelism_only_fp32_needs_a_mask(small_llama, precision, has_mask):
    masks, syncs, _ = small_llama.plus(f"{precision} {LONGER} {WINDOWS} {CP2}", machine=A100).run(second_step)[0]
    assert (bool(masks), syncs) == (has_mask, 1)


def attention_on(device, dtype, window=None, **flags):
    kernels = Kernels(ComputeConfig(bf16=dtype == torch.bfloat16, no_compile=True, **flags), device)
    return kernels, CausalAttention(kernels, DropoutMasks("", 0, range(0), device), window, softmax_scale=0.2)


def on_views_of_qkv(dtype, ids, has_boundaries):
    """Return the kernel, the relative errors of its results, and the operators and choices of a second call."""
    device = torch.device("cuda", 0)
    kernels, attention = attention_on(device, dtype)
    qkv = torch.randn(2, 6, 4, 3, 16, generator=torch.Generator().manual_seed(0)).to(dtype)  # Megatron's order
    visible = torch.ones(2, 1, 6, 6, dtype=torch.bool).tril()
    mask = AttentionMask(device)
    if ids:
        ids = torch.tensor([ids, ids])
        visible &= ids[:, None, :, None] == ids[:, None, None]
        boundaries = torch.tensor([0, 2, 6, 8, 12], dtype=torch.int32, device=device) if has_boundaries else None
        mask = AttentionMask(device, ids.to(device), boundaries)

    def results(attend, qkv):
        q, k, v = qkv.requires_grad_().unbind(3)
        out = attend(q, k, v)
        return [out, *torch.autograd.grad(out, (q, k, v), out.detach())]

    def plain(q, k, v):
        scores = (0.2 * torch.einsum("bqhd,bkhd->bhqk", q, k)).masked_fill(~visible, -torch.inf)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    actual = results(lambda *inputs: attention(*inputs, mask, None), qkv.to(device))
    errors = [
        ((x.cpu() - y).norm() / y.norm()).item() for x, y in zip(actual, results(plain, qkv.double()), strict=True)
    ]

    q, k, v = qkv.to(device).unbind(3)
    operators = []
    with (
        mock.patch.object(torch, "_fused_sdp_choice") as choice,
        OperatorObserver(lambda name, _: operators.append(name)),
    ):
        attention(q, k, v, mask, None).view(12, 64)
    return kernels.ran, errors, operators, choice.call_count


PACKED, INTERLEAVED = [0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("machine", "dtype", "ids", "kernel"),
    [
        (H100, "bfloat16", None, "SDPA cuDNN"),
        (A100, "bfloat16", None, "SDPA flash"),
        (H100, "bfloat16", PACKED, "SDPA flash"),
        (Machine(sm=80, flash_attn=True), "bfloat16", None, "flash-attn"),
        (Machine(flash_attn=True), "bfloat16", PACKED, "flash-attn"),
        (Machine(**EVERY_PACKAGE), "bfloat16", PACKED, "flash-attn 3"),
        (H100, "float32", None, "SDPA memory-efficient"),
        (Machine(**EVERY_PACKAGE), "bfloat16", INTERLEAVED, "SDPA memory-efficient"),
    ],
)
def test_a_kernel_reads_the_qkv_projection_in_place_and_is_chosen_once(machine, dtype, ids, kernel):
    ran, errors, operators, choices = machine.call(on_views_of_qkv, getattr(torch, dtype), ids, ids == PACKED)
    assert (ran, choices) == ({kernel}, 0)
    assert max(errors) < ROUNDING[dtype] / 8
    assert not {"clone", "copy_", "_to_copy", "contiguous"} & set(operators)


def overlap_of_a_layer(mpu, kv_heads):
    """Return, for forward and for backward, the order of collectives and attention kernels, and the copy kernels."""
    _, attention = attention_on(mpu.device, torch.bfloat16)
    layer = AllGatherKVAttention(attention, mpu.cp)
    shapes = [(1, 8, 8, 16), (1, 8, kv_heads, 2, 16)]
    q, kv = (torch.ones(shape, dtype=torch.bfloat16, device=mpu.device, requires_grad=True) for shape in shapes)
    k, v = kv.unbind(3)  # strided, as in a QKV projection's output
    mask = AttentionMask(mpu.device)
    with sanitizing():
        torch.autograd.grad(layer(q, k, v, mask, None), (q, k, v), q)

    events = []
    names = {}
    numbers = {"all-gather": itertools.count(), "reduce-scatter": itertools.count()}
    start, wait = Group._start, AsyncHandle.wait

    def starting(group, kind, *args):
        handle = start(group, kind, *args)
        names[handle] = f"{kind} {next(numbers[kind])}"
        events.append(f"start {names[handle]}")
        return handle

    def waiting(handle):
        events.append(f"wait for {names[handle]}")
        return wait(handle)

    Group._start, AsyncHandle.wait = starting, waiting
    with OperatorObserver(lambda name, _: events.append(name) if "attention" in name else None):
        torch.autograd.grad(layer(q, k, v, mask, None), (q, k, v), q)
    Group._start, AsyncHandle.wait = start, wait
    with tracing() as trace:
        torch.autograd.grad(layer(q, k, v, mask, None), (q, k, v), q)
    streams = [{call.stream for call in trace if call.kind == kind} for kind in ("kernel", "nccl")]
    assert streams[0].isdisjoint(streams[1])
    return events, sum(call.kind in ("kernel", "copy") for call in trace)


FORWARD, BACKWARD = "_flash_attention_forward", "_flash_attention_backward"


def test_a_group_of_heads_attends_while_the_other_ones_traffic_is_in_flight():
    for events, launches in H100.run_ranks(Layout(cp=2), overlap_of_a_layer, 4):
        assert events == [
            *("start all-gather 0", "wait for all-gather 0"),
            *("start all-gather 1", FORWARD, "wait for all-gather 1"),
            FORWARD,
            *("start all-gather 2", "wait for all-gather 2"),
            *("start all-gather 3", BACKWARD, "start reduce-scatter 0", "wait for all-gather 3"),
            *(BACKWARD, "start reduce-scatter 1", "wait for reduce-scatter 0", "wait for reduce-scatter 1"),
        ]
        assert launches <= 2 * 6 + 19  # each group's attention, with its backward, is 6


def test_one_kv_head_takes_one_kernel_each_way_and_few_copies():
    for events, launches in H100.run_ranks(Layout(cp=2), overlap_of_a_layer, 1):
        assert [event for event in events if "attention" in event] == [FORWARD, BACKWARD]
        assert launches <= 6 + 7
