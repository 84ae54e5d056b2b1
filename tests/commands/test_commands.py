"""The commands, as a user runs them."""

import os
import re
import shutil
import site
import sys
import tomllib
import venv

import pytest
import torch
from packaging.requirements import Requirement

from megalite.commands import main
from tests.support.commands import REPOSITORY, run, torchrun
from tests.support.data import write_dataset
from tests.support.jobs import PP2, TP2, logged
from tests.support.reference_gpt import ReferenceGPT


@pytest.fixture(scope="module")
def plain_python(gpt2, tmp_path_factory):
    """The job in one process that finds no compiler. Two tests share it, since a new interpreter is slow to start."""
    argv = gpt2.without("--no-compile").argv
    cache = str(tmp_path_factory.mktemp("inductor"))
    return run(sys.executable, "pretrain_gpt.py", *argv, CXX="/nonexistent", TORCHINDUCTOR_CACHE_DIR=cache)


def test_without_a_compiler_training_goes_on_with_a_notice(plain_python):
    assert (plain_python.returncode, plain_python.stderr) == (0, "")
    assert plain_python.stdout.count("running as with --no-compile") == 1
    assert len(logged(plain_python.stdout, "lm loss")) == 3


def test_torchrun_and_plain_python_log_the_same_run(gpt2, plain_python):
    result = run(*torchrun(2), "pretrain_gpt.py", *gpt2.plus(PP2).argv)
    assert result.returncode == 0, result.stderr
    assert len(logged(result.stdout, "lm loss")) == 3
    assert logged(result.stdout, "lm loss") == pytest.approx(logged(plain_python.stdout, "lm loss"), abs=1e-5)


def test_ranks_that_meet_the_same_error_print_it_once(gpt2):
    result = run(*torchrun(2), "-m", "megalite", "pretrain", *gpt2.plus("--data-path nowhere").argv)
    assert result.returncode != 0
    assert result.stderr.count("megalite: error:") == 1
    assert "[rank" not in result.stderr  # torch's prefix for a rank's traceback


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path {tmp}/missing", "missing"),
        ("--data-path {tmp}/truncated", "truncated.bin"),
        ("--vocab-size 50", "vocabulary"),
        ("--split 10000,1,1", "--split"),
        ("--load {tmp}", "holds no checkpoint"),
        ("--load {tmp}/typo", "holds no checkpoint"),
        ("--save {tmp}/truncated.bin/below", "--save"),
        ("--padded-vocab-size 96", "--padded-vocab-size 96 is less than"),
    ],
)
def test_bad_input_gets_one_message_before_training(gpt2, tmp_path, capsys, flags, message):
    write_dataset(str(tmp_path / "truncated"), [[1, 2, 3]] * 100, 97)
    os.truncate(tmp_path / "truncated.bin", 101)
    with pytest.raises(SystemExit) as exit:
        main(["pretrain", *gpt2.plus(f"--save {tmp_path}/out {flags.format(tmp=tmp_path)}").argv])
    output = capsys.readouterr()
    assert (exit.value.code, output.err.count("\n")) == (1, 1)
    assert message in output.err
    assert "iteration" not in output.out
    assert not list(tmp_path.glob("out/*"))


def test_a_model_that_cannot_fit_gets_advice_and_no_traceback(gpt2, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["pretrain", *gpt2.plus(f"--padded-vocab-size {10**15}").argv])
    error = capsys.readouterr().err
    assert exit.value.code == 1
    assert "Traceback" not in error
    assert "--zero-stage" in error


def test_greedy_text_is_what_the_reference_model_predicts(llama, tmp_path, capsys):
    job = llama.plus("--init-method-std 0.3 --lr 1e-4")
    job.plus(f"{TP2} --save {tmp_path}").train()
    weights = job.plus(f"--load {tmp_path}").record(untidy=False)["initial"]
    model, tokens = ReferenceGPT(job.argv, lambda name, shape: weights[name]), [3, 4]
    for _ in range(12):  # past the length that it was trained at
        tokens.append(int(model.logits(torch.tensor(tokens[-9:]))[-1].argmax()))
    assert 96 not in tokens
    capsys.readouterr()
    main(["generate", "--load", str(tmp_path), "--prompt", "3 4", "--temperature", "0", "--tokens-to-generate", "12"])
    assert capsys.readouterr().out.split() == list(map(str, tokens))


@pytest.mark.slow
def test_the_demo_learns_and_samples(tmp_path):
    result = run(sys.executable, "examples/demo.py", "--steps", 50, "--folder", tmp_path)
    assert result.returncode == 0, result.stderr
    [final] = re.findall(r"on validation set \| lm loss value: (\S+)", result.stdout)
    assert float(final) < logged(result.stdout, "lm loss")[1] - 1
    assert result.stdout.splitlines()[-1].startswith("This class")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_outside_the_checkout(gpt2, tmp_path, source):
    def succeed(*command, cwd=tmp_path):
        result = run(*command, cwd=cwd, PYTHONPATH="")
        assert result.returncode == 0, result.stderr
        return result.stdout

    clone = tmp_path / "clone"
    shutil.copytree(
        REPOSITORY, clone, ignore=shutil.ignore_patterns(".*", "demo", "build", "*.egg-info", "__pycache__")
    )
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The dependencies are borrowed. A folder that is added in this way brings no editable install with it.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        succeed(python, "-m", "pip", "wheel", *offline, clone)
        [package] = tmp_path.glob("megalite-*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"]):
            succeed("git", *command, cwd=clone)
        package = f"git+file://{clone}"
    succeed(python, "-m", "pip", "install", *offline, "--ignore-installed", package)
    shutil.rmtree(clone)

    assert succeed(python, "-c", "import megalite; print(megalite.__file__)").startswith(str(tmp_path))
    # pip builds the same wheel from either source, so each is started in only one of the two ways.
    megalite = [*torchrun(2, python), "-m", "megalite"] if source == "wheel" else [tmp_path / "venv/bin/megalite"]
    assert len(logged(succeed(*megalite, "pretrain", *gpt2.argv), "lm loss")) == 3


@pytest.mark.parametrize(
    ("version", "fits"),
    [("2.11.0a0+eb65b36914.nv26.02", True), ("2.11.0", True), ("2.16.0", True), ("2.10.0", False)],
)
def test_the_torch_of_nvidias_images_satisfies_the_package(version, fits):
    dependencies = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    [wanted] = (each for each in map(Requirement, dependencies) if each.name == "torch")
    assert wanted.specifier.contains(version, prereleases=True) == fits
