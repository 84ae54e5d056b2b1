"""Damage to any file is named, and the run goes on from the checkpoint before."""

import contextlib
import gc
import io
import shutil

import pytest

from megalite.checkpoint.folder import TRACKER
from megalite.checkpoint.resume import find_resume_source, flags_from_checkpoint
from megalite.config.parsing import parse_job
from megalite.config.training import CheckpointConfig
from megalite.errors import CorruptCheckpointError, UserError
from megalite.training.startup import start
from tests.support.checkpoints import contents, flip_a_bit, kept
from tests.support.jobs import logged

FILES = ["manifest.json", "boxes.jsonl", "rank_00000.safetensors", "rank_00001.safetensors"]
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "altered at the start": lambda path: flip_a_bit(path, 12),
    "altered at the end": flip_a_bit,
    "deleted": lambda path: path.unlink(),
    "an earlier save's": lambda path: shutil.copy(path.parents[1] / "iter_0000004" / path.name, path),
    "another file": lambda path: shutil.copy(path.with_name(FILES[FILES.index(path.name) ^ 1]), path),
}


def test_these_are_all_of_a_checkpoints_files(uninterrupted):
    assert sorted(path.name for path in (uninterrupted / "iter_0000006").iterdir()) == sorted(FILES)
    assert {path.name for path in uninterrupted.iterdir()} == {TRACKER, *(f"iter_000000{n}" for n in (2, 4, 6))}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damage_to_any_file_is_named(root, name, damage):
    DAMAGE[damage](root / "iter_0000006" / name)
    with pytest.raises(CorruptCheckpointError, match=f"iter_0000006/{name}"):
        contents(root / "iter_0000006")


@pytest.mark.parametrize(("text", "taken"), [(None, 6), ("", 6), ("7", 6), ("\0", 6), ("9" * 10**4, 6), ("4", 4)])
def test_a_damaged_tracker_is_named_and_is_no_fresh_start(root, text, taken):
    (root / TRACKER).unlink() if text is None else (root / TRACKER).write_text(text)
    warnings = []
    source = find_resume_source(CheckpointConfig(load=str(root), save=str(root)), warn=warnings.append)
    assert source.checkpoint.run.progress.iteration == taken
    assert [TRACKER in warning for warning in warnings] == [True]


def test_all_ranks_fall_back_together_and_end_with_the_same_bits(six_steps, root, uninterrupted):
    flip_a_bit(root / "iter_0000006" / FILES[3])  # which only the rank that owns it reads
    (root / "iter_0000004" / FILES[0]).unlink()
    log = six_steps.plus(f"--load {root} --save {root} --use-distributed-optimizer").train()
    assert f"iter_0000006/{FILES[3]} is damaged" in log
    assert "iter_0000004 has no manifest.json" in log
    assert "falling back to iter_0000002" in log
    assert list(logged(log, "lm loss")) == [3, 4, 5, 6]
    assert contents(root / "iter_0000006") == contents(uninterrupted / "iter_0000006")
    assert kept(root) == ["2", "4", "4.megalite", "6", "6.replaced-1"]


def failures(mpu, job, variants):
    gc.freeze()  # each fallback collects garbage, which need not walk all that torch has imported
    messages = []
    for flags in variants:
        with pytest.raises(UserError) as error:
            job.plus(flags).start(mpu, quiet=True)
        messages.append(str(error.value))
    return messages


def test_with_none_left_or_a_chosen_step_every_rank_fails(six_steps, root, tmp_path):
    lone = shutil.copytree(root, tmp_path / "all-damaged")
    for folder in (root / "iter_0000006", *lone.glob("iter_*")):
        header = 8 + int.from_bytes((folder / FILES[3]).read_bytes()[:8], "little")
        flip_a_bit(folder / FILES[3], header)  # in a weight
    variants = [
        f"--load {lone} --save {lone} --pretrained-checkpoint {root}/iter_0000002",
        f"--load {root} --ckpt-step 6",
        f"--load {root}/iter_0000006",
        f"--load {root} --finetune",
        f"--pretrained-checkpoint {root}",
    ]
    first, second = six_steps.run(failures, variants)
    assert first == second
    assert all(f"iter_0000006/{FILES[3]} is damaged" in message for message in first)
    assert first[0].count("is damaged") == 3


def inherited(mpu, job):
    config = parse_job(job.argv, 1, stored_flags=flags_from_checkpoint)
    with contextlib.redirect_stdout(io.StringIO()):
        session = start(config, mpu, job.recipe)
    session.close()
    return config.model.norm_epsilon, session.trainer.config.model.norm_epsilon, session.trainer.progress.iteration


def test_flags_that_come_from_the_checkpoint_follow_the_fallback(six_steps, root):
    job = six_steps.plus(f"--load {root} --save {root} --train-iters 7 --override-opt_param-scheduler", dp=1)
    job.plus("--norm-epsilon 0.001").train()
    flip_a_bit(root / "iter_0000007" / FILES[2])
    assert job.plus("--use-checkpoint-args").run(inherited) == [(0.001, 1e-5, 6)]
