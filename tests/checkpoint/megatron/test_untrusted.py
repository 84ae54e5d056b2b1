"""A checkpoint cannot run code."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.megatron.lazy import Placeholder, SafeUnpickler
from megalite.errors import UserError
from tests.support.megatron_writer import Writer


class Call:
    """Unpickling it calls a function."""

    def __init__(self, function, arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


def call_that_creates(path, function):
    arguments = {shutil.copyfile: (__file__, str(path)), torch.save: (1, str(path)), os.mkdir: (str(path),)}
    return Call(function, arguments.get(function, (path,)))


@pytest.mark.parametrize("file", ["mp_rank_00/model_optim_rng.pt", "common.pt", ".metadata"])
def test_a_checkpoint_cannot_run_code(tmp_path, file):
    path = Writer(format="torch" if "/" in file else "torch_dist").write(tmp_path)
    for function in (os.mkdir, shutil.copyfile, torch.save, Path.touch):
        control = tmp_path / f"control-{function.__name__}"
        pickle.loads(pickle.dumps(call_that_creates(control, function)))
        assert control.exists(), "an ordinary reader does run it"

        mark = tmp_path / "mark"
        payload = {"args": call_that_creates(mark, function)}
        if file == ".metadata":
            (path / file).write_bytes(pickle.dumps(payload))
        else:
            torch.save(payload, path / file)
        with pytest.raises(UserError):
            open_checkpoint(path)
        assert not mark.exists(), function


def test_a_pickle_imports_nothing(tmp_path):
    path = tmp_path / "pickle"
    path.write_bytes(b"cthis\ns\n.")
    with path.open("rb") as file:
        assert issubclass(SafeUnpickler(file, path).load(), Placeholder)
    assert "this" not in sys.modules
