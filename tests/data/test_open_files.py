"""A corpus that changes under a job is named, and no changed token is handed out."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from megalite import fs as retry
from megalite.data import checks, open_files
from megalite.errors import UserError
from megalite.training.loop import train
from megalite.training.trainer import Trainer
from tests.support.data import failure, listed, run, splits_of
from tests.support.jobs import Job, logged
from tests.support.reading import TINY, counting_corpus

JOB = f"{TINY} --train-data-path a --train-iters 8"


@pytest.fixture(autouse=True)
def old_corpora(two_corpora, tmp_path):
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))  # a write in the same tick of the clock would leave the time as it was


def truncate(path):
    os.truncate(path, 0)


def append(path):
    with open(path, "ab") as file:
        file.write(b"ab")


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(300)
        file.write(b"\7\1")


def overwrite_keeping_the_time(path):
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, source="b"):
    shutil.copy(Path(path).with_stem(source), "new")
    os.replace("new", path)


def rewrite_alike(path):
    Path(path).write_bytes(Path(path).read_bytes())


def open_a():
    samples = splits_of((50, 0, 0), train_data_path=("a",))[0]
    return samples, listed(samples)


@pytest.mark.parametrize("path", ["a.bin", "a.idx"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (truncate, "was truncated"),
        (append, "grew"),
        (overwrite, "was overw"),
        (overwrite_keeping_the_time, "was overw"),
    ],
)
def test_the_next_read_names_a_changed_file(path, change, message):
    samples, _ = open_a()
    change(path)
    with pytest.raises(UserError, match=f"{path} {message}"):
        samples[0]


@pytest.mark.parametrize("path", ["a.bin", "a.idx"])
@pytest.mark.parametrize("change", [os.utime, lambda path: os.chmod(path, 0o400), rewrite_alike, replace, os.remove])
def test_the_same_content_is_read_on(path, change):
    samples, expected = open_a()
    change(path)
    assert listed(samples) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda path: replace(path, "a"), None), (replace, "a.bin was replaced"), (os.remove, "a.bin can no longer be")],
)
@pytest.mark.parametrize("lost", ["evicted", "stale"])
def test_a_file_that_has_to_be_opened_again_must_be_as_it_was(monkeypatch, lost, change, message):
    if lost == "evicted":
        monkeypatch.setattr(open_files, "_reserve_descriptors", lambda count: 1)
    samples, expected = open_a()
    samples.corpus.lengths[:1]  # the .bin is now the least recently used
    change("a.bin")
    if lost == "stale":  # as on NFS, when another client has replaced the file
        pread, errors = os.pread, [OSError(errno.ESTALE, "Stale file handle")]

        def failing_once(descriptor, *span):
            if errors and not os.fstat(descriptor).st_nlink:
                raise errors.pop()
            return pread(descriptor, *span)

        monkeypatch.setattr(os, "pread", failing_once)
    if message is None:
        assert listed(samples) == expected
    else:
        with pytest.raises(UserError, match=message):
            samples[0]


def test_a_truncation_is_named_though_the_attributes_are_cached(monkeypatch):
    samples, _ = open_a()
    cached = {os.stat(path).st_ino: os.stat(path) for path in ("a.bin", "a.idx")}
    monkeypatch.setattr(os, "fstat", lambda descriptor: cached.get(os.stat(descriptor).st_ino, os.stat(descriptor)))
    truncate("a.bin")
    with pytest.raises(UserError, match=r"a\.bin was truncated"):
        samples[0]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_no_corpus_is_mapped(tmp_path):
    samples = splits_of((50, 0, 0), train_data_path=("a",), no_mmap_bin_files=True)[0]
    assert listed(samples) == open_a()[1]
    maps = Path("/proc/self/maps").read_text()
    assert f"{tmp_path}/megalite-cache" in maps and f"{tmp_path}/a." not in maps


def after_step_2(monkeypatch, change):
    update = Trainer.clip_and_update

    def hooked(trainer, result):
        update(trainer, result)
        if trainer.progress.iteration == 2:
            change()

    monkeypatch.setattr(Trainer, "clip_and_update", hooked)


def saved():
    return sorted(path.name[-1] for path in Path("run").glob("iter_*"))


@pytest.mark.parametrize("path", ["a.bin", "b.idx"])
def test_nothing_is_saved_once_a_file_has_changed(monkeypatch, capsys, path):
    """No step reads b, which is for the final test."""
    after_step_2(monkeypatch, lambda: overwrite(path))
    flags = f"{JOB} --test-data-path b --eval-iters 1 --save run --save-interval 1"
    assert f"{path} was overwritten" in failure(capsys, "pretrain", *flags.split())
    assert saved() == ["1"]


def test_a_job_outlasts_a_touch_and_a_rename_and_says_what_it_cannot_be_sure_of(monkeypatch, capsys):
    run("pretrain", *JOB.split())
    expected = logged(capsys.readouterr().out, "lm loss")
    monkeypatch.setattr(checks, "CHECKSUM_BYTES", 64)
    monkeypatch.setattr(open_files, "CHECKSUM_BLOCK", 16)
    after_step_2(monkeypatch, lambda: (os.utime("a.idx"), replace("a.bin")))
    run("pretrain", *JOB.split(), "--save", "run", "--save-interval", 4)
    output = capsys.readouterr().out
    assert logged(output, "lm loss") == expected and saved() == ["4", "8"]
    assert output.count("warning: a.idx: touched or written to") == output.count("warning: a.bin: replaced") == 1


def fail_with_eio(monkeypatch, times):
    stamp, errors = open_files._Stamp.of, iter(range(times))

    def failing(descriptor):
        if next(errors, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return stamp(descriptor)

    monkeypatch.setattr(open_files._Stamp, "of", failing)


def test_an_io_error_is_waited_out_and_is_no_change(monkeypatch):
    samples, expected = open_a()
    fail_with_eio(monkeypatch, 4)
    assert listed(samples) == expected
    monkeypatch.setattr(retry, "RETRY_SECONDS", -1)
    fail_with_eio(monkeypatch, 1)
    with pytest.raises(UserError, match=r"Input/output error.*check its file system"):
        samples[0]
    assert listed(samples) == expected


def test_an_io_error_of_the_data_does_not_cost_a_save(monkeypatch, capsys):
    after_step_2(monkeypatch, lambda: fail_with_eio(monkeypatch, 10**9))
    run("pretrain", *JOB.split(), "--train-iters", 2, "--save", "run")
    assert "not checked (Input/output error)" in capsys.readouterr().out
    assert saved() == ["2"]


def train_while_one_rank_notices(mpu, job, folder):
    """Rank 1 reads ahead into a truncated copy of its own, which is rank 0's to look at before a save."""
    os.chdir(folder / str(mpu.rank))
    with pytest.MonkeyPatch.context() as monkeypatch:
        read, files = open_files.DataFile.read, {}
        monkeypatch.setattr(open_files.DataFile, "read", lambda f, spans: read(files.setdefault(f.path.name, f), spans))

        def notice():
            if mpu.rank == 1:
                truncate("a.bin")
                with pytest.raises(UserError):
                    files["a.bin"].read([(0, 2)])

        after_step_2(monkeypatch, notice)
        with pytest.raises(UserError) as error:
            train(job.config, mpu, job.recipe)
    return str(error.value)


def test_a_change_that_one_rank_has_noticed_stops_the_save_of_all(tmp_path):
    for rank in "01":
        counting_corpus(f"{rank}/a", 0)
    job = Job(f"{JOB} --save {tmp_path}/run --save-interval 1", 2)
    for message in job.run(train_while_one_rank_notices, tmp_path):
        assert "a.bin was truncated" in message and "(rank 1)" in message
    assert saved() == ["1"]
