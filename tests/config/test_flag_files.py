"""@FILE gives the job of the same words on the command line, however the file was saved."""

import shlex

import pytest

from tests.support.command_lines import MINIMAL, parse, problems
from tests.support.data import NULL, run, stored

TEXT = f"""# The model's flags
{MINIMAL}

--wandb-project "a # b" --wandb-exp-name run#2   # it's a comment
--iterations-to-skip 3 \\
    4
--lr=0.5 --tensorboard-dir '$literal'
"""
WORDS = """--wandb-project 'a # b' --wandb-exp-name 'run#2' --iterations-to-skip 3 4 --lr 0.5
    --tensorboard-dir '$literal'"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \t\n\n").rstrip().encode(),
    ],
)
def test_a_file_is_its_words(tmp_path, save):
    (tmp_path / "job").write_bytes(save(TEXT))
    assert parse("@job", base="") == parse(WORDS)


def test_later_flags_win_and_files_nest(tmp_path):
    (tmp_path / "base").write_text(f"{MINIMAL} --seed 1 --lr 0.1 --clip-grad 1")
    (tmp_path / "job").write_text("--seed 2\n@base\n--lr 0.2 --clip-grad 2")
    assert parse("--seed 3 @job --clip-grad 3", base="") == parse("--seed 1 --lr 0.2 --clip-grad 3")


def test_a_value_may_begin_with_an_at_sign(tmp_path):
    (tmp_path / "seed").write_text("--seed 5")

    def extra_flags(parser):
        parser.add_argument("--prompt")
        parser.add_argument("--files", nargs="+")
        parser.add_argument("--on", action="store_true")

    config = parse("--wandb-project @seed --prompt @seed --files @seed @seed", extra_flags=extra_flags)
    assert (config.logging.wandb_project, config.run.seed) == ("@seed", 1234)
    assert dict(config.script_flags) == {"prompt": "@seed", "files": ["@seed", "@seed"], "on": False}
    for before in ("--prompt x", "--on", "--bf16", "--lr=1", "--iterations-to-skip 1 2", "--use-mcore-models"):
        assert parse(f"{before} @seed", extra_flags=extra_flags).run.seed == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "the flag file job: No such file or directory"),
        (b"--save 'run", "the flag file job: No closing quotation"),
        (b'--save "$RUN/a"', "the flag file job: $RUN is not expanded; give that flag on the command line"),
        (b"--save ${RUN}", "the flag file job: ${RUN is not expanded"),
        (b"--lr 1\n@job", "the flag file job includes itself"),
        (b"lr: 0.1", "the flag file job must begin with a flag, not with 'lr:'"),
        ("--lr 1".encode("utf-16"), "the flag file job: 'utf-8' codec can't decode"),
        (b"--lr fast", "--lr: invalid float value 'fast'"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, content, message):
    if content:
        (tmp_path / "job").write_bytes(content)
    (problem,) = problems("@job")
    assert problem.startswith(message)


def test_other_commands_read_flag_files(tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"text": "1 2"}')
    (tmp_path / "flags").write_text(shlex.join(map(str, NULL)) + "\n--input in.jsonl --workers 1 --chunk-size 3")
    run("preprocess", "@flags", "--output-prefix", "out")
    assert stored("out_text_document") == [[1, 2]]
    (tmp_path / "job").write_text(f"{MINIMAL} --global-batch-size 2 --hidden-size 64 --top 1")
    run("plan", "--world-size", 1, "@job")
    planned = capsys.readouterr().out.splitlines()[-1]
    assert parse(planned, base="").model.hidden_size == 64
