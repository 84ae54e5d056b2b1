"""A folder or a glob of shards is one entry of a blend."""

from collections import Counter
from pathlib import Path

import pytest

from megalite.errors import UserError
from tests.support.data import write_dataset
from tests.support.jobs import Job
from tests.support.reading import TINY, command, counting_corpus, read


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    """The ids of web's shards are 0 to 599 and 600 to 799, and those of code are from 1000."""
    monkeypatch.chdir(tmp_path)
    counting_corpus("web/0", 0, 600)
    counting_corpus("web/1", 600, 200)
    counting_corpus("code", 1000)
    Path("web/README").touch()


FLAGS = "--split 1 --train-iters 10 --data-path"


@pytest.mark.parametrize("entry", ["web", "web/", "'web/*'", "'w*/[01].idx'", "'**/?'"])
def test_the_shards_share_the_weight_by_their_tokens(entry):
    samples = read(f"{FLAGS} 2 {entry} 1 code", 10).samples
    assert samples == read(f"{FLAGS} 1.5 web/0 0.5 web/1 1 code", 10).samples
    assert Counter((sample[0] >= 600) + (sample[0] >= 1000) for sample in samples) == {0: 60, 1: 20, 2: 40}


def test_a_folder_alone_repeats_and_takes_a_new_shard_without_repeating():
    assert len(read("--split 1 --train-iters 30 --data-path web", 30).samples) == 360
    first = read(f"{FLAGS} web", 5)
    counting_corpus("web/2", 1000)
    second = read(f"{FLAGS} web", 5, first)
    assert "added web/2" in second.said
    assert len({*first.samples, *second.samples}) == 120


def test_it_has_one_name_in_logs_and_a_small_shard_may_give_no_validation(capsys):
    write_dataset("web/tiny", [[1, 2, 3]], 1500)
    flags = f"{TINY} --split 9,1 --train-iters 1 --data-path 2 web 1 code --eval-iters 1 --eval-per-corpus"
    log = Job(flags).train()
    assert [line.split()[3] for line in log.splitlines() if "validation loss of" in line] == ["web", "code"]
    assert "  web (3 shards): weight 0.6667, " in command(capsys, "pretrain", flags, "--dry-run")


def test_a_missing_shard_is_an_error():
    with pytest.raises(UserError, match=r"web/x\* has no .bin and .idx files"):
        read(f"{FLAGS} 'web/x*'", 1)
    Path("web/1.idx").unlink()
    with pytest.raises(UserError, match=r"cannot find web/1\.idx"):
        read(f"{FLAGS} web", 1)
