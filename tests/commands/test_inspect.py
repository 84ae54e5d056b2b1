"""Looking at a run: `megalite inspect`, the dry run's data, and validation by corpus."""

import json
import re

import pytest

from megalite.commands import main
from megalite.config.parsing import parse_job
from megalite.data.dataloader import BatchLoader
from tests.support import megatron_oracle as oracle
from tests.support.data import forbid_building, write_dataset
from tests.support.jobs import logged
from tests.support.reading import TINY, command

pytestmark = pytest.mark.usefixtures("two_corpora")


def inputs_in(output):
    return [tuple(map(int, text.split()))[:-1] for text in re.findall(r"--- sample.*\n(.*)", output)]


def test_a_dataset_is_described(capsys):
    write_dataset("small", [[1, 2, 3], [4], [5] * 8], 10)
    output = command(capsys, "inspect small")
    for fact in ("documents: 3,", "tokens: 12 of type uint16", "shortest 1", "median 3", "longest 8", "not recorded"):
        assert fact in output
    assert command(capsys, "inspect small.idx --document 0") == "1 2 3\n"
    main(["inspect", "small\r"])  # from a script with CRLF line ends
    assert capsys.readouterr().out == output


@pytest.mark.parametrize("loader", ["single", "cyclic"])
def test_each_step_shows_what_it_trained_on_through_a_ramp_and_a_new_blend(capsys, tmp_path, monkeypatch, loader):
    trained, load = [], BatchLoader.load

    def recording(self, consumed):
        batches = load(self, consumed)
        trained.append([tuple(row) for batch in batches for row in batch.tensors["tokens"].tolist()])
        return batches

    monkeypatch.setattr(BatchLoader, "load", recording)
    job = f"pretrain {TINY} --save run --load run --dataloader-type {loader} --lr-decay-samples 50"
    command(capsys, job, "--train-data-path a --train-samples 60 --rampup-batch-size 4 4 12 --exit-interval 3")
    changes = "--train-samples 80 --global-batch-size 10 --allow-data-repeats --override-opt_param-scheduler"
    command(capsys, job, "--train-data-path 1 a 3 b", changes)
    assert [len(samples) for samples in trained] == [4, 4, 8, *[10] * 6]
    assert [inputs_in(command(capsys, "inspect run --step", step)) for step in range(1, 10)] == trained

    output = command(capsys, "inspect run")
    for fact in ("iteration: 9", "--hidden-size 8", "76 of 80 training samples", f"from sample 16: 0.25 {tmp_path}/a"):
        assert fact in output
    for suffix in (".bin", ".idx"):
        (tmp_path / f"b{suffix}").rename(f"moved{suffix}")
    assert inputs_in(command(capsys, "inspect run --step 5 --data-path moved")) == trained[4]
    for flags, message in [("--step 5", "give its place with --data-path"), ("--step 11", "beyond the end")]:
        with pytest.raises(SystemExit, match="1"):
            command(capsys, "inspect run", flags)
        assert message in capsys.readouterr().err


def test_the_loss_scale_is_shown(capsys):
    command(capsys, "pretrain", TINY, "--train-data-path a --train-iters 1 --fp16 --initial-loss-scale 64 --save run")
    assert "loss scale 64" in command(capsys, "inspect run")


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("name", ["gpt2-blend", "llama-rampup"])
def test_megatrons_checkpoint_shows_what_its_datasets_gave(megatron_runs, capsys, monkeypatch, tmp_path, name):
    monkeypatch.chdir(run := megatron_runs / name)
    config = parse_job(json.loads((run / "run.json").read_text())["argv"], 1)
    output = command(capsys, "inspect", run / "checkpoint")
    assert "origin: megatron" in output and "iteration: 4" in output and "../corpora/" in output

    tokenizer = oracle.tokenizer("null", vocab_size=config.tokenizer.vocab_size)
    train = oracle.splits(config.data, tokenizer, config.run.seed, (config.train_samples, 0, 0), str(tmp_path))[0]
    consumed = {0: 0} | logged((run / "megatron.log").read_text(), "consumed samples")
    for step in (1, 4, 12):
        expected = [tuple(train[i]["tokens"].tolist()) for i in range(int(consumed[step - 1]), int(consumed[step]))]
        assert inputs_in(command(capsys, "inspect", run / "checkpoint", "--step", step)) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a dataset's prefix or a checkpoint's folder"),
        ("absent", "cannot find absent.bin"),
        (".", "holds no checkpoint; for a dataset, give its prefix, as in a"),
        ("a --step 1", "--step needs a checkpoint"),
        ("a --document 40", "has 40 documents"),
    ],
)
def test_a_wrong_request_is_named(capsys, words, message):
    with pytest.raises(SystemExit, match="1"):
        command(capsys, "inspect", words)
    assert message in capsys.readouterr().err


def test_a_dry_run_gives_each_corpus_epochs_and_builds_no_index(capsys, tmp_path, monkeypatch):
    forbid_building(monkeypatch)
    before = sorted(tmp_path.iterdir())
    output = command(capsys, "pretrain", TINY, "--train-data-path 3 a 1 b --train-samples 48120000000 --dry-run")
    assert "a: weight 0.75, 40 documents, 401 tokens; the run reads 144,360,000,000 tokens, 360,000,000.00 ep" in output
    assert re.search(r"b: weight 0.25, .* 120,000,000.00 epochs", output)
    assert sorted(tmp_path.iterdir()) == before


def test_each_corpus_gets_the_validation_loss_that_it_has_alone(capsys):
    job = f"pretrain {TINY} --train-data-path a --train-iters 2 --eval-iters 2 --eval-interval 1 --eval-per-corpus"
    blended = command(capsys, job, "--valid-data-path 1 a 5 b")
    for name in "ab":
        alone = command(capsys, job, "--valid-data-path", name)
        expected = re.findall(r"validation loss (at .*)", alone)
        assert len(expected) == 3 and re.findall(rf"validation loss of {name} (at .*)", blended) == expected
        assert "--eval-per-corpus has no effect" in alone
