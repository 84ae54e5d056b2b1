"""`pretrain(callbacks=...)`: when they are called, what they log, and what one rank can ask of all."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megalite
from megalite.training.loop import train
from tests.support.checkpoints import kept
from tests.support.jobs import PP2, logged


class Scripted(megalite.Callback):
    """Keeps its calls. `requests` maps (hook, step) to a method of the event, which only rank 1 calls."""

    def __init__(self, requests):
        self.requests = requests
        self.calls = []

    def note(self, hook, event):
        self.calls.append((hook, event.step))
        if event.rank == 1 and (hook, event.step) in self.requests:
            getattr(event, self.requests[hook, event.step])()

    def after_step(self, event):
        assert (event.samples, event.tokens) == (12 * event.step, 108 * event.step)
        assert event.skipped == (event.step == 2) == ("lm loss" not in event.metrics)
        self.note("step", event)

    def after_evaluation(self, event):
        self.note(*event.metrics, event)

    def after_save(self, event):
        assert event.checkpoint.name == f"iter_{event.step:07d}"
        assert (event.checkpoint / "manifest.json").exists()
        self.note("save", event)


def calls_of(mpu, job, requests):
    callback = Scripted(requests)
    train(job.config, mpu, job.recipe, callbacks=[callback])
    return callback.calls


@pytest.fixture
def job(gpt2, tmp_path):
    flags = f"--num-layers 2 --train-iters 4 --eval-interval 3 --iterations-to-skip 2 --status-file {tmp_path}/status"
    return gpt2.plus(f"{flags} {PP2} --save {tmp_path}")


VALIDATION = "lm loss validation"
FIRST_STEPS = [("step", 1), ("step", 2), ("step", 3), (VALIDATION, 3)]


@pytest.mark.parametrize(
    ("flags", "requests", "calls", "status"),
    [
        ("", {}, [*FIRST_STEPS, ("step", 4), ("save", 4), (VALIDATION, 4), ("lm loss test", 4)], "finished"),
        ("--async-save", {(VALIDATION, 3): "request_stop"}, [*FIRST_STEPS, ("save", 3)], "stopped: callback"),
        (
            "--async-save",
            {("step", 1): "request_save", ("step", 2): "request_stop"},
            [("step", 1), ("save", 1), ("step", 2), ("save", 2)],
            "stopped: callback",
        ),
        ("--exit-interval 1", {("save", 1): "request_stop"}, [("step", 1), ("save", 1)], "stopped: callback"),
        (
            "--exit-duration-in-mins 1e-9",
            {("step", 1): "request_stop"},
            [("step", 1), ("save", 1)],
            "stopped: callback",
        ),
        ("--save-interval 3", {("save", 3): "request_stop"}, [*FIRST_STEPS, ("save", 3)], "stopped: callback"),
    ],
)
def test_all_ranks_are_called_alike_and_follow_one_ranks_request(job, tmp_path, flags, requests, calls, status):
    assert job.plus(flags).run(calls_of, requests) == [calls, calls]
    assert kept(tmp_path) == [str(step) for hook, step in calls if hook == "save"]
    assert (tmp_path / "status").read_text() == f"{status}\n"


def test_every_asynchronous_save_is_reported_once(job):
    first, second = job.plus("--async-save --save-interval 1").run(calls_of, {})
    assert first == second
    assert [step for hook, step in first if hook == "save"] == [1, 2, 3, 4]


class Logging(megalite.Callback):
    def after_step(self, event):
        event.log({"mean rank": torch.tensor(event.rank)})
        if event.rank == 0:
            event.log({"doubled": 2 * event.metrics["lm loss"]})


def train_and_log(mpu, job):
    train(job.config, mpu, job.recipe, callbacks=[Logging()])


def test_any_rank_can_log(gpt2, tmp_path):
    gpt2.plus(f"--tensorboard-dir {tmp_path}", dp=2).run(train_and_log)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("mean rank")] == [0.5] * 3
    losses = [event.value for event in events.Scalars("lm loss")]
    assert [event.value / 2 for event in events.Scalars("doubled vs tokens")] == pytest.approx(losses)


def test_pretrain_takes_callbacks_and_refuses_other_things(gpt2, capsys):
    megalite.pretrain(argv=gpt2.argv, callbacks=[Logging()])
    log = capsys.readouterr().out
    assert f" callbacks at step 3 | mean rank: 0.000000E+00 | doubled: {2 * logged(log, 'lm loss')[3]:.4f}" in log

    class Wrong(megalite.Callback):
        def after_step(self, event):
            event.log({"vector": torch.ones(2)})

    for callbacks, message in ((Logging(), "must be a list"), ([Logging], "instances"), ([Wrong()], "single numbers")):
        with pytest.raises(SystemExit):
            megalite.pretrain(argv=gpt2.argv, callbacks=callbacks)
        assert message in capsys.readouterr().err
