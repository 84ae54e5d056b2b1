"""What a step asks of the device: its waits, copies, streams and communicators."""

import contextlib

import pytest
import torch

from megalite.checkpoint.save import Snapshot
from megalite.checkpoint.shards import local_chunks
from megalite.core.comm import AsyncHandle
from megalite.core.zero.offload import CopyHandle, pinned_zeros
from megalite.errors import UserError
from tests.null_gpu import Machine, sanitizing, tracing
from tests.support.jobs import CP2, EP2, EXPERTS, GRID, OVERLAP, PP2, SP, TP2

BARE, PACKAGES = Machine(), Machine(sm=80, flash_attn=True, apex=True)
OFFLOAD = "--zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5"


def second_step(mpu, job):
    session = job.start(mpu, quiet=True)
    session.trainer.train_step(session.data.train.load)
    with tracing() as trace:
        session.trainer.train_step(session.data.train.load)
    session.close()
    return trace


def of_kind(trace, kind):
    return [call for call in trace if call.kind == kind]


@pytest.mark.parametrize(
    ("model", "flags", "dp", "machine"),
    [
        ("small_gpt2", "--bf16", 1, BARE),
        ("small_gpt2", "--fp16 --initial-loss-scale 64 --recompute-granularity full", 1, PACKAGES),
        ("small_llama", f"--bf16 {TP2} {SP} --tp-comm-overlap", 1, BARE),
        ("small_llama", f"--bf16 {CP2} {OVERLAP} --window-size 4,0", 1, PACKAGES),
        ("small_gpt2", f"--bf16 {PP2} --pipeline-schedule zb-h1", 1, BARE),
        ("small_gpt2", "--bf16 --zero-stage 3", 2, PACKAGES),
        ("small_gpt2", f"--bf16 {GRID}", 1, BARE),
    ],
)
def test_a_dense_step_waits_for_the_device_once(request, model, flags, dp, machine):
    for trace in request.getfixturevalue(model).plus(flags, dp, machine=machine).run(second_step):
        assert len(of_kind(trace, "sync")) == 1
        assert [call.detail for call in of_kind(trace, "copy") if "H" in call.detail] == ["D>H"]  # the step's read
        assert not of_kind(trace, "communicator")
        assert all(call.high_priority for call in of_kind(trace, "nccl"))
        assert not any(call.high_priority for call in of_kind(trace, "kernel"))


def sum_on_the_host(mpu, job):
    mpu.world.all_reduce(torch.zeros(1)).wait()


def test_a_cpu_tensor_given_to_nccl_fails_any_test_here(small_gpt2):
    with pytest.raises(RuntimeError, match="cpu"):
        small_gpt2.plus(dp=2, machine=BARE).run(sum_on_the_host)


@pytest.mark.parametrize(
    ("flags", "dp", "of_layers"),
    [(f"{EXPERTS} {EP2}", 2, {"send", "all-to-all"}), (CP2, 1, {"all-gather"})],
    ids=["experts", "context"],
)
def test_layers_do_not_queue_behind_gradient_reductions(small_gpt2, flags, dp, of_layers):
    job = small_gpt2.plus(f"--bf16 {flags} --overlap-grad-reduce", dp, machine=BARE)
    for trace in job.run(second_step):
        collectives = of_kind(trace, "nccl")
        layer_streams = {call.stream for call in collectives if call.detail in of_layers}
        reduction = [call for call in collectives if call.detail == "all-reduce"][-2]  # the last is the step's totals
        assert layer_streams
        assert reduction.stream not in layer_streams


def test_all_to_alls_do_not_queue_behind_zeros_collectives(small_gpt2):
    for trace in small_gpt2.plus(f"--bf16 {EXPERTS} {EP2} {OVERLAP}", 2, machine=BARE).run(second_step):
        collectives = of_kind(trace, "nccl")
        of_experts = {call.stream for call in collectives if call.detail in ("send", "all-to-all")}
        of_zero = {call.stream for call in collectives if call.detail == "reduce-scatter"}
        assert of_experts
        assert of_zero
        assert of_experts.isdisjoint(of_zero)
        assert of_zero <= {call.stream for call in collectives if call.detail == "all-gather"}


def test_a_gather_in_pieces_is_started_just_before_the_matmul_that_it_overlaps(small_gpt2):
    [trace, _] = small_gpt2.plus(f"--bf16 {TP2} {SP} --tp-comm-overlap", machine=BARE).run(second_step)
    letters = {"all-gather": "g", "matmul": "m"}
    order = "".join(letters.get(call.detail if call.kind == "nccl" else call.kind, "") for call in trace)
    assert order.count("ggmgmgmm") == 2 * 2 * 4  # in each of two microbatches and layers, for four linear layers


def test_a_middle_stage_sends_and_receives_on_streams_of_their_own(small_gpt2):
    flags = "--bf16 --num-layers 4 --pipeline-model-parallel-size 4"
    for trace in small_gpt2.plus(flags, machine=BARE).run(second_step)[1:3]:
        messages = {(call.stream, call.detail) for call in of_kind(trace, "nccl") if call.detail != "all-reduce"}
        assert len(messages) == len({stream for stream, _ in messages}) == 4


def under_the_sanitizer(mpu, job, plant):
    plant()
    with sanitizing():
        session = job.start(mpu, quiet=True)
        for _ in range(2):
            session.trainer.train_step(session.data.train.load)
            if job.config.checkpoint.save:
                session.save()
        session.close()


def forget_to_wait_for_copies():
    CopyHandle.wait = lambda transfer: None


def forget_to_wait_for_collectives():
    wait = AsyncHandle.wait

    def without_the_work(pending):
        if pending._result.numel() > 64:  # not those that the host reads
            pending._work = None
        return wait(pending)

    AsyncHandle.wait = without_the_work


def snapshot_on_another_stream():
    take = Snapshot.take

    def take_aside(snapshot, parts, device):
        with torch.cuda.stream(torch.cuda.Stream()):
            return take(snapshot, parts, torch.device("cpu"))  # for which it waits for nothing

    Snapshot.take = take_aside


@pytest.mark.parametrize(
    ("flags", "dp", "plant"),
    [
        (OFFLOAD, 1, forget_to_wait_for_copies),
        (f"{OFFLOAD} --overlap-grad-reduce --async-save", 2, None),
        (OVERLAP, 2, forget_to_wait_for_collectives),
        (f"{TP2} {SP} --tp-comm-overlap", 1, None),
        ("--async-save", 1, snapshot_on_another_stream),
        (f"{OFFLOAD} --optimizer muon", 2, None),
    ],
    ids=["offload", "sharded offload", "data overlap", "tensor overlap", "asynchronous save", "offloaded muon"],
)
def test_streams_do_not_race(small_gpt2, tmp_path, flags, dp, plant):
    saves = f"--save {tmp_path}" if "--async-save" in flags else ""
    job = small_gpt2.plus(f"--bf16 --global-batch-size {2 * dp} {flags} {saves}", dp, machine=BARE)
    job.run(under_the_sanitizer, int)
    if plant:
        with pytest.raises(AssertionError, match="a race between streams"):
            job.plus(saves and f"{saves}/planted").run(under_the_sanitizer, plant)


def pinned_and_needed(mpu, job):
    """Bytes, for offload and for a snapshot."""
    with tracing() as at_start:
        session = job.start(mpu, quiet=True)
    store = session.trainer.store
    on_host = [bucket for bucket in store.buckets if bucket.policy.offload_optimizer]
    parts = local_chunks(store, ["weight", "exp_avg", "exp_avg_sq"], owned_only=True)
    with tracing() as for_a_save:
        copies = Snapshot(parts).take(parts, mpu.device)
    session.close()
    assert all(call.detail == "D>P" for call in of_kind(for_a_save, "copy"))
    assert for_a_save[-1].kind == "sync"  # the sanitizer does not see the thread that reads the copies
    assert all(torch.equal(a.values[0], b.values[0].cpu()) for a, b in zip(copies, parts, strict=True))
    needed = sum(6 * len(bucket.shard_range) for bucket in on_host)  # bf16 weights and fp32 gradients
    needed += sum(x.nbytes for part in parts for x in part.values if x.is_cuda)
    return sum(int(call.detail) for call in of_kind(at_start + for_a_save, "pin")), needed


@pytest.mark.parametrize("fraction", [0, 1])
def test_no_more_is_pinned_than_is_needed(small_gpt2, fraction):
    flags = "--bf16 --hidden-size 264 --ffn-hidden-size 1100"
    flags += f" --optimizer-cpu-offload --optimizer-offload-fraction {fraction}"
    [(pinned, needed)] = small_gpt2.plus(flags, machine=BARE).run(pinned_and_needed)
    assert needed <= pinned <= 1.01 * needed


def pin_and_free():
    torch.cuda.init()
    for _ in range(20):  # mmap hands out the same addresses, which the driver refuses if they are still registered
        buffer = pinned_zeros(1000, torch.bfloat16)[500:]
        assert buffer.is_pinned()
        assert not buffer.any()
        del buffer
    torch.cuda.cudart().cudaHostRegister = lambda *_: 2
    with contextlib.suppress(UserError):
        pinned_zeros(1000, torch.bfloat16)
        raise AssertionError("memory that cannot be pinned went unnoticed")


def test_pinned_memory_lasts_as_long_as_its_views():
    BARE.call(pin_and_free)
