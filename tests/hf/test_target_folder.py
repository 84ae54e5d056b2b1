"""A conversion's folder, when the conversion is killed or has company."""

import errno
import fcntl
import shutil
from pathlib import Path

import pytest

from megalite.errors import UserError
from megalite.hf.files import atomic_output_folder


def fill(folder, content, during=lambda: None):
    with atomic_output_folder("--to-hf", folder, move_last=["config.json"]) as draft:
        (draft / "config.json").write_text(content)
        (draft / content).mkdir()
        (draft / content / "weights").write_text(content)
        during()


def held(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def killed_states(tmp_path, monkeypatch):
    """Copies of the folder before each rename and removal: what SIGKILL leaves there, since no lock is copied."""
    states = []

    def copying_first(method):
        def call(path, *args, **options):
            states.append(shutil.copytree(tmp_path / "live", tmp_path / f"killed{len(states)}"))
            return method(path, *args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        fill(tmp_path / "live", "old")
    return states


def test_a_conversion_killed_at_any_point_is_either_complete_or_can_be_retried(tmp_path, monkeypatch):
    states = killed_states(tmp_path, monkeypatch)
    complete = [folder for folder in states if (folder / "config.json").exists()]
    unfinished = [folder for folder in states if folder not in complete]
    assert complete and any((folder / "old").exists() for folder in unfinished)
    for folder in unfinished:
        fill(folder, "new")
        assert held(folder) == ["config.json", "new", "new/weights"]
    for folder in complete:
        with pytest.raises(UserError, match=r"already holds config\.json"):
            fill(folder, "new")
        assert (folder / "old" / "weights").exists()


def refuse_locks(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(("flock", "message"), [(fcntl.flock, "another conversion"), (refuse_locks, "delete")])
def test_a_second_conversion_leaves_the_first_alone(tmp_path, monkeypatch, flock, message):
    def second():
        with pytest.raises(UserError, match=message):
            fill(tmp_path / "hf", "second")

    monkeypatch.setattr(fcntl, "flock", flock)
    fill(tmp_path / "hf", "first", second)
    assert held(tmp_path / "hf") == ["config.json", "first", "first/weights"]


def test_files_that_no_conversion_made_are_kept(tmp_path, monkeypatch):
    beside = killed_states(tmp_path, monkeypatch)[0]
    (beside / "notes").write_text("mine")
    (tmp_path / "own" / "unfinished").mkdir(parents=True)
    (tmp_path / "own" / "unfinished" / "notes").write_text("mine")
    for folder in (beside, tmp_path / "own"):
        before = held(folder)
        with pytest.raises(UserError, match="already holds"):
            fill(folder, "new")
        assert held(folder) == before
