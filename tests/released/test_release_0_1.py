"""A program of release 0.1 gives the numbers that it gave then. That release wrote the log and the checkpoint here."""

import re
import runpy
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = (HERE / "log_0_1.txt").read_text().splitlines()


def numbers(line):
    return [float(value) for value in re.findall(r" (-?\d\.\d+E[-+]\d+)", line)]


def assert_logs(lines, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["program", *flags])
    runpy.run_path(str(HERE / "program_0_1.py"), run_name="__main__")
    logged = re.findall(r"^(?:.*\] iteration | validation |own loop).*", capsys.readouterr().out, re.MULTILINE)
    assert len(logged) == len(lines)
    for line, released in zip(logged, lines, strict=True):
        assert len(numbers(released)) >= 4
        assert numbers(line) == pytest.approx(numbers(released), rel=1e-6)  # the last printed digit


def test_it_trains_from_the_same_weights_masks_and_samples(monkeypatch, capsys):
    assert_logs(RELEASED, [], monkeypatch, capsys)


def test_it_resumes_the_checkpoint_that_the_release_wrote(monkeypatch, capsys):
    assert_logs(RELEASED[2:], ["--load", str(HERE / "checkpoint_0_1")], monkeypatch, capsys)
