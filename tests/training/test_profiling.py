import gc
import json
import re
import time

from megalite.core import comm
from megalite.core.pipeline.stage import Stage
from tests.support.jobs import PP2, SHARDED, logged


def use_a_made_up_clock(mpu):
    """Only these advance it: a forward pass by 1 s (3 s on rank 2), and a wait for a gather by 10 s."""
    now = [0.0]
    time.perf_counter = lambda: now[0]

    def forward(*args, original=Stage.forward):
        now[0] += 3 if mpu.rank == 2 else 1
        return original(*args)

    def wait(exchange, original=comm._GlooExchange.wait):
        now[0] += 10 * (exchange._reduction is None)
        return original(exchange)

    Stage.forward, comm._GlooExchange.wait = forward, wait


def test_timers_show_each_part_once_and_name_the_slowest_rank(gpt2):
    flags = f"{PP2} {SHARDED} --overlap-param-gather --num-layers 2 --timing-log-level 2 --pipeline-schedule zb-h1"
    log = gpt2.plus(flags, dp=2).train(before=use_a_made_up_clock)
    rows = re.findall(r"^ +([a-z -]+?) +([\d.]+) +[\d.]+ +([\d.]+) +(\d)$", log, re.MULTILINE)
    table = {name: (float(least), float(most), int(rank)) for name, least, most, rank in rows}
    assert table["forward"] == (3000, 9000, 2)  # without the gathers that it waited for
    assert table["exposed communication"][:2] == table["in all-gather"][:2] == (30000, 40000)
    assert {"backward", "weight gradients", "optimizer", "data", "in receive"} <= table.keys()
    assert logged(log, "lm loss") == logged(gpt2.plus(f"{flags} --timing-log-level 0", dp=2).train(), "lm loss")


def test_a_profile_has_named_ranges_of_its_steps_and_ranks(gpt2, tmp_path):
    steps = "--profile --profile-step-start 1 --profile-step-end 2 --profile-ranks 1"
    gpt2.plus(f"{PP2} {steps} --save {tmp_path}").train()
    [path] = (tmp_path / "torch_profile").iterdir()
    names = {event["name"] for event in json.loads(path.read_text())["traceEvents"]}
    assert path.name == "rank-1.json"
    assert {"forward of stage 1, microbatch 5", "backward of stage 1, microbatch 0", "optimizer", "receive"} <= names
    assert [name for name in names if "of step" in name] == ["other of step 2"]


def print_collections(mpu):
    gc.collect = lambda: print(f"collected, automatic {gc.isenabled()}")


def test_garbage_is_collected_at_agreed_steps_only(gpt2):
    log = gpt2.plus("--manual-gc --manual-gc-interval 2 --eval-interval 3 --train-iters 5").train(
        before=print_collections
    )
    events = re.findall(r"iteration +(\d)/|(automatic \w+)", log)
    assert "".join(step or {"automatic False": "c"}[word] for step, word in events) == "c12c3c4c5"
