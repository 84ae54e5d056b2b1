"""The communication sanitizer fails programs that run on plain gloo and are wrong on a GPU."""

import pytest
import torch

from megalite.core.comm_sanitizer import HazardError
from megalite.core.layout import Layout
from megalite.core.zero.offload import OffloadStreams
from tests.support.ranks import run_ranks


def read_too_early(mpu):
    gathered, target = torch.zeros(4), torch.zeros(2)
    pending = [mpu.pp.all_gather(torch.ones(2), out=gathered), OffloadStreams(mpu).upload(torch.ones(2), target)]
    early = [gathered.isnan().all().item(), target.isnan().all().item()]
    for each in pending:
        each.wait()
    return early, gathered.tolist(), target.tolist()


def test_results_are_nan_until_they_are_waited_for():
    assert run_ranks(Layout(pp=2), read_too_early) == [([True, True], [1] * 4, [1] * 2)] * 2


def add_during_a_reduction(mpu):
    x = torch.ones(4)
    pending = mpu.pp.all_reduce(x)
    x += 1
    pending.wait()


def reuse_a_send_buffer(mpu):
    x = torch.ones(4)
    pending = mpu.pp.send(x, 1) if mpu.rank == 0 else mpu.pp.receive(x, 0)
    if mpu.rank == 0:
        x.data.zero_()
    pending.wait()


def free_during_a_gather(mpu):
    out = torch.zeros(4)
    pending = mpu.pp.all_gather(torch.ones(2), out=out)
    out.untyped_storage().resize_(0)
    pending.wait()


def forget_to_wait(mpu):
    mpu.pp.all_reduce(torch.ones(4))


def both_send_first(mpu):
    for pending in [mpu.pp.send(torch.ones(4), 1 - mpu.rank), mpu.pp.receive(torch.zeros(4), 1 - mpu.rank)]:
        pending.wait()


def use_two_groups_in_different_orders(mpu):
    groups = [mpu.p2p_group(0, 1), mpu.p2p_group(1, 0)][:: 1 if mpu.rank else -1]
    for pending in [group.all_reduce(torch.ones(4)) for group in groups]:
        pending.wait()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (add_during_a_reduction, "changed during its all-reduce"),
        (reuse_a_send_buffer, "changed during its send"),
        (free_during_a_gather, "freed during its all-gather"),
        (forget_to_wait, "never waited for: all-reduce"),
        (both_send_first, "could hang on NCCL: rank 0 is in a send of 4 x torch.float32 with 1; rank 1 is in a send"),
        (use_two_groups_in_different_orders, "could hang on NCCL"),
    ],
)
def test_a_hazard_is_named(program, message):
    with pytest.raises(HazardError, match=message):
        run_ranks(Layout(pp=2), program)


@pytest.mark.parametrize("program", [both_send_first, use_two_groups_in_different_orders])
def test_gloo_alone_forgives_a_hang(program):
    assert run_ranks(Layout(pp=2), program, strict=False) == [None, None]


def released_weight(mpu, job):
    session = job.start(mpu)
    session.trainer.train_step(session.data.train.load)
    session.close()
    return session.trainer.units[1].mlp.linear_fc1.weight.isnan().all().item()


def test_released_weights_are_nan(gpt2):
    assert gpt2.plus("--zero-stage 3", dp=2).run(released_weight) == [True, True]
