"""Flags that name the data, or say how it is masked."""

import json
from pathlib import Path

import numpy as np
import pytest

from megalite.errors import UserError
from tests.support.data import write_dataset
from tests.support.jobs import logged
from tests.support.reading import TINY, command, read

pytestmark = pytest.mark.usefixtures("two_corpora")


def test_a_file_of_paths_stands_for_its_words():
    Path("blend.txt").write_text("1 a\n3  b\n")
    Path("blend.json").write_text(json.dumps({"train": [1, "a", "3", "b"], "valid": "b", "test": None}))
    for listed, plain in [
        ("--data-args-path blend.txt --split 8,2", "--data-path 1 a 3 b --split 8,2"),
        ("--per-split-data-args-path blend.json", "--train-data-path 1 a 3 b --valid-data-path b"),
    ]:
        ours, expected = (read(f"{flags} --train-iters 3 --eval-iters 1", 3) for flags in (listed, plain))
        assert (ours.samples, ours.said) == (expected.samples, expected.said)


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--data-args-path", None, "No such file"),
        ("--data-args-path", "", "no data"),
        ("--data-args-path", "1 a b", "a weight before every prefix"),
        ("--per-split-data-args-path", "a b", "Expecting value"),
        ("--per-split-data-args-path", '{"training": "a"}', "under each of train, valid and test"),
    ],
)
def test_a_bad_file_of_paths_is_named(flag, text, message):
    if text is not None:
        Path("list").write_text(text)
    with pytest.raises(UserError, match=f"{flag} list: .*{message}"):
        read(f"{flag} list --train-iters 1", 1)


def losses(capsys, *flags):
    return logged(command(capsys, "pretrain", TINY, "--train-iters 2 --seq-length 8", *flags), "lm loss")


@pytest.mark.parametrize("positions", ["learned_absolute", "rope"])
def test_inter_document_masking_needs_no_end_tokens(capsys, positions):
    random = np.random.default_rng(0)
    write_dataset("ended", [[*random.integers(0, 9, random.integers(6)), 9] for _ in range(99)], 1500)
    job = f"--train-data-path ended --position-embedding-type {positions} --init-method-std 0.5"
    resets = "--reset-attention-mask --reset-position-ids --null-tokenizer-eod-id 9 --padded-vocab-size 1500"
    masked = losses(capsys, job, "--dataloader-inter-document-masking")
    assert masked == losses(capsys, job, resets) != losses(capsys, job)


def test_a_pad_token_is_read_by_the_model_and_not_predicted(capsys):
    def first_loss(document, *flags):
        write_dataset("padded", [document] * 50, 1500)
        return losses(capsys, "--train-data-path padded --init-method-std 0.5", *flags)[1]

    # Every sample is 7 1 2 3 7 1 2 3 7. Both flags leave out the two labels that follow a 3.
    padded = first_loss([7, 1, 2, 3], "--null-tokenizer-pad-id 7")
    assert padded == first_loss([7, 1, 2, 3], "--eod-mask-loss --null-tokenizer-eod-id 3 --padded-vocab-size 1500")
    assert padded != first_loss([7, 1, 2, 3])


def test_an_evaluation_needs_no_training_data(capsys):
    job = f"pretrain {TINY} --train-iters 2 --eval-iters 1 --valid-data-path b"
    trained = command(capsys, job, "--train-data-path a --save run")
    evaluated = command(capsys, job, "--skip-train --load run")
    assert "on validation set" in evaluated and evaluated.splitlines()[-2:] == trained.splitlines()[-2:]


def test_data_flags_beside_a_dataset_function_get_a_notice():
    items = [[1, 2, 3, 4, 5]] * 12
    assert "no effect" not in read("--train-iters 1", 0, dataset=items).said
    said = read("--train-iters 1 --data-path absent --split 1", 0, dataset=items).said
    assert "no effect, unless the dataset function reads them from setup.flags: --data-path --split" in said
