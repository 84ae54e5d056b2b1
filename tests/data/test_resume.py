"""A changed resume never silently repeats or reorders what was consumed."""

import hashlib
import json
import math
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from megalite.data.dataloader import BatchLoader
from megalite.data.plan import BlendPhase, CyclicLayout
from megalite.data.sampler import Sampler
from megalite.errors import UserError
from tests.support.jobs import Job, logged
from tests.support.reading import TINY, as_megatrons, command, counting_corpus, read

CYCLIC = "--dataloader-type cyclic"
ORIGINS = pytest.mark.parametrize("saved", [lambda reading, dp=1: reading, as_megatrons], ids=["ours", "megatrons"])


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, first in (("a", 0), ("b", 500), ("c", 1000)):
        counting_corpus(name, first)


def of_corpus(samples, first):
    return [sample for sample in samples if first <= sample[0] < first + 500]


def most_reads(samples):
    return max(Counter(token for sample in samples for token in sample).values())


def dealt_to_rank(size, ranks, micro_batch, sharded, rank):
    """One rank's endless microbatches under Megatron's cyclic loader. Each rank counts for itself."""
    consumed, usable = 0, size - size % (ranks * micro_batch)
    while True:
        epoch, done = divmod(consumed, usable)
        count = usable // ranks if sharded else size - size % micro_batch
        order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        own = (rank * count + order[done // ranks :] if sharded else order[done:][rank::ranks]).tolist()
        for first in range(0, len(own) - micro_batch + 1, micro_batch):
            consumed += ranks * micro_batch
            yield own[first : first + micro_batch]


def cyclic_order(size, ranks, micro_batch, sharded, rounds):
    readers = [dealt_to_rank(size, ranks, micro_batch, sharded, rank) for rank in range(ranks)]
    return [index for _ in range(rounds) for reader in readers for index in next(reader)]


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 1), (1, 3), (2, 2), (3, 1), (4, 2), (3, 4)])
def test_the_cyclic_order_is_megatrons(ranks, micro_batch, sharded):
    for size in range(ranks * micro_batch, 40):
        expected = cyclic_order(size, ranks, micro_batch, sharded, rounds=30)
        phase = BlendPhase(start=0, wanted=size, size=size, cycle=CyclicLayout(ranks, micro_batch, sharded))
        sampler = Sampler([phase], [range(size)], len(expected))
        assert [sampler[position] for position in range(len(expected))] == expected


@ORIGINS
@pytest.mark.parametrize("sharding", ["", "--no-data-sharding"])
def test_the_cyclic_order_outlasts_two_reshards(saved, sharding):
    plain = "--train-data-path a --train-iters 8"
    items = read(f"{plain} --global-batch-size 100 --train-iters 1", 1).samples
    flags = f"{plain} {CYCLIC} {sharding}"
    first = read(flags, 3, dp=3)
    second = read(f"{flags} --micro-batch-size 3", 2, saved(first, 3), dp=2)
    third = read(flags, 3, second)
    expected = [items[index] for index in cyclic_order(100, 3, 2, not sharding, rounds=16)]
    assert first.samples + second.samples + third.samples == expected
    assert "--cyclic-layout 3 2" in second.said and "changed" not in second.said + third.said
    assert read(f"{flags} --cyclic-layout 3 2", 8).samples == expected


@pytest.mark.parametrize("data", ["a", "1 a", "1 a 2 b", "a b"])
@pytest.mark.parametrize("sharding", ["", "--no-data-sharding"])
def test_a_cyclic_run_that_ends_within_a_round_reads_the_same_after_every_resume(data, sharding):
    """A round is 4 x 2 samples and a step 4, so the run ends half way through its third round."""
    flags = f"--train-data-path {data} --valid-data-path {data} {CYCLIC} {sharding} --global-batch-size 4"
    flags += " --train-iters 5 --eval-iters 1 --eval-interval 1"
    whole = read(f"{flags} --cyclic-layout 4 2", 5)
    for stop in range(1, 5):
        first = read(f"{flags} --cyclic-layout 4 2", stop)
        for saved in (first, as_megatrons(first, 4)):
            rest = read(flags, 5 - stop, saved, dp=1 + stop % 2)
            assert first.samples + rest.samples == whole.samples
            assert first.validated + rest.validated == whole.validated


def test_a_cyclic_run_can_be_lengthened_but_not_blended_anew_within_a_cycle():
    flags = f"--train-data-path 1 a 1 b {CYCLIC} --train-iters 4"
    first = read(flags, 2, dp=2)
    longer = read(f"{flags} --train-iters 16", 14, first)
    assert (first.samples + longer.samples)[:48] == read(flags, 4, dp=2).samples
    assert most_reads(first.samples + longer.samples) == 1
    with pytest.raises(UserError, match=r"weights changed.*--allow-data-repeats"):
        read(f"{flags} --train-data-path 2 a 1 b", 1, first)


def test_verify_passes_with_the_cyclic_loader(capfd):
    output = command(capfd, "verify --world-size 2", TINY, f"--train-data-path a --train-iters 8 {CYCLIC} --fp64")
    assert "The layout is the same run" in output


@ORIGINS
@pytest.mark.parametrize(("data", "epoch"), [("a", 8), ("1 a 1 b", 16)])
def test_a_longer_run_finishes_its_epoch_first(saved, data, epoch):
    flags = f"--train-data-path {data} --train-iters 6"
    first = read(flags, 4)
    longer = read(f"{flags} --train-iters 40", 20, saved(first))
    samples = first.samples + longer.samples
    assert read(f"{flags} --train-iters 40", 4).samples != first.samples, "laid out afresh, it would be reordered"
    assert samples[:72] == read(flags, 6).samples
    assert most_reads(samples[: 12 * epoch]) == 1
    assert "the run's length went from 72 to 480 samples" in longer.said
    again = read(f"{flags} --train-iters 40", 16, longer)
    assert longer.samples + again.samples == read(f"{flags} --train-iters 40", 36, saved(first)).samples
    assert "changed" not in again.said


@ORIGINS
def test_each_corpus_carries_on_through_new_blends(saved):
    samples, last = [], None
    for blend, change in [
        ("1 a 1 b", ""),
        ("3 b 1 a", "the blend's weights changed"),
        ("1 b 1 c", "added c; dropped"),
        ("1 c 2 a", "brought back a"),
    ]:
        reading = read(f"--train-data-path {blend} --train-iters 12", 3, last)
        assert change in reading.said
        samples, last = samples + reading.samples, reading if last else saved(reading)
    assert [len(of_corpus(samples, first)) for first in (0, 500, 1000)] == [51, 63, 30]
    assert most_reads(samples) == 1
    unchanged = read("--train-data-path 1 a 1 b --train-iters 12", 12).samples
    assert of_corpus(samples, 0) == of_corpus(unchanged, 0)[:51]


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--seq-length 5", "--seq-length was 4 for a"),
        ("--split 90,10", "the split gives other documents of a"),
        ("--data-path 1 a 1 a", "a second copy of a"),
        ("", "the content of a changed"),
    ],
)
def test_what_would_repeat_text_is_refused_until_it_is_allowed(flags, change):
    job = "--data-path a --split 1 --train-iters 6"
    first = read(job, 2)
    if not flags:
        counting_corpus("a", 0, tokens=450)
    with pytest.raises(UserError, match=rf"{change}.*--allow-data-repeats"):
        read(f"{job} {flags}", 1, first)
    allowed = read(f"{job} {flags} --allow-data-repeats", 1, first)
    assert "may come again" in allowed.said
    assert "changed" not in read(f"{job} {flags}", 1, allowed).said


@ORIGINS
def test_moved_data_and_a_new_seed_keep_the_order(saved):
    flags = "--train-data-path 1 a 2 b --train-iters 6"
    expected, first = read(flags, 6).samples[24:], saved(read(flags, 2))
    os.mkdir("new")
    for suffix in (".bin", ".idx"):
        shutil.move(f"a{suffix}", f"new/a{suffix}")
        shutil.move(f"b{suffix}", f"renamed{suffix}")
    moved = read(f"{flags} --train-data-path 1 new/a 2 renamed --seed 5", 4, first)
    assert moved.samples == expected
    assert "--seed was 1234" in moved.said
    assert ("renamed is taken to be the same data" in moved.said) == (first.run.data is None)


def test_megatrons_order_is_not_guessed_when_its_corpora_are_gone():
    first = as_megatrons(read("--train-data-path 1 a 2 b --train-iters 6", 2))
    os.remove("b.idx")
    with pytest.raises(UserError, match="order is unknown, because b cannot be found"):
        read("--train-data-path a --train-iters 6", 1, first)


def test_a_new_ramp_regroups_the_same_samples():
    flags = "--train-data-path a --train-samples 96"
    first = read(f"{flags} --rampup-batch-size 4 4 40", 3)
    second = read(flags, 7, first, dp=3)
    assert first.samples + second.samples == read(flags, 8).samples
    assert "the next step has 12 samples, and would have had 4" in second.said


def numbered_items(count):
    return np.arange(count)[:, None].repeat(5, axis=1)


def test_a_dataset_function_cycles_and_may_not_shrink():
    items = numbered_items(20)
    flags = f"--train-iters 6 {CYCLIC}"
    first = read(flags, 2, dp=2, dataset=items)
    samples = first.samples + read(flags, 4, first, dp=3, dataset=items).samples
    assert [sample[0] for sample in samples] == cyclic_order(20, 2, 2, True, rounds=18)
    with pytest.raises(UserError, match="has 15 samples, not 20"):
        read(flags, 1, first, dataset=items[:15])
    with pytest.raises(UserError, match="needs 72 training samples, but the dataset has 20"):
        read("--train-iters 6", 1, dataset=items)


def test_new_items_of_a_dataset_function_join_in_the_next_cycle():
    flags = f"--train-iters 5 {CYCLIC}"
    first = read(flags, 1, dataset=numbered_items(24))
    grown = read(flags, 4, first, dataset=numbered_items(36))
    numbers = [sample[0] for sample in first.samples + grown.samples]
    assert sorted(numbers[:24]) == list(range(24)) and sorted(numbers[24:]) == list(range(36))
    assert "has 36 samples, not 24; the new ones join in the next cycle" in grown.said


def test_a_dataset_function_that_replaces_corpora_goes_on_at_the_consumed_samples():
    first = read("--train-data-path a --train-iters 2", 1)
    second = read("--train-iters 2", 1, first, dataset=numbered_items(24))
    assert [sample[0] for sample in second.samples] == list(range(12, 24))
    assert "takes the place of the data flags" in second.said


def test_the_data_record_has_the_bytes_of_version_1(tmp_path):
    """The hash is of the record that the first release writes."""
    flags = "--split 3,1 --train-iters 6 --eval-iters 1"
    first = read(f"{flags} --data-path 1 a 2 b", 2)
    second = read(f"{flags} --data-path 1 c 1 a --global-batch-size 8 {CYCLIC}", 1, first)
    text = json.dumps(second.run.data).replace(str(tmp_path.resolve()), "")
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "519372fda8f8318a"


def print_samples(mpu):
    load = BatchLoader.load

    def printing(self, consumed):
        batches = load(self, consumed)
        for batch in batches:
            for number, row in enumerate(batch.tensors["tokens"].tolist(), batch.first_sample):
                print(f"sample {number}: {row}")
        return batches

    BatchLoader.load = printing


@pytest.mark.parametrize("loader", ["single", pytest.param("cyclic", marks=pytest.mark.slow)])
def test_samples_and_rate_follow_saved_progress_across_an_epoch_and_a_ramp(tmp_path, loader):
    job = Job(
        f"""{TINY} --train-data-path {tmp_path}/a --train-samples 150 --rampup-batch-size 4 4 40
        --dataloader-type {loader} --lr-decay-style cosine --lr-warmup-samples 10 --lr-decay-samples 150"""
    )
    saving = job.plus(f"--save {tmp_path}/run --load {tmp_path}/run")
    stages = [saving.plus("--exit-interval 3", dp=2), saving.plus("--exit-interval 15"), saving.plus(dp=2)]
    log = "".join(stage.train(before=print_samples) for stage in stages)

    samples = sorted((int(number), row) for number, row in re.findall(r"sample (\d+): (.*)", log))
    expected = read(job.flags, 16, dp=2).samples
    assert samples == [(number, str(list(sample))) for number, sample in enumerate(expected)]
    consumed = np.cumsum([4] * 5 + [8] * 3 + [12] * 8).tolist()
    assert list(logged(log, "consumed samples").values()) == consumed
    rates = [0.001 * n if n <= 10 else 0.005 * (1 + math.cos(math.pi * (n - 10) / 140)) for n in consumed]
    assert list(logged(log, "learning rate").values()) == pytest.approx(rates, rel=1e-6)
    with pytest.raises(UserError, match="schedule differs from the checkpoint's"):
        saving.plus("--lr 0.02").train()
