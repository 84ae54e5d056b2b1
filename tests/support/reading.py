"""Reading a job's samples without a model, from corpora in which no id occurs twice."""

import functools
import json
import shlex
from dataclasses import dataclass, field

import numpy as np
import torch

from megalite.checkpoint.format import RunMetadata
from megalite.commands import main
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.train_state import TrainState
from megalite.data.dataloader import open_data
from megalite.data.tokenizer import build_tokenizer
from tests.support.data import write_dataset
from tests.support.jobs import Job

TINY = """--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 4 --max-position-embeddings 8
    --tokenizer-type NullTokenizer --vocab-size 1499 --make-vocab-size-divisible-by 1 --micro-batch-size 2 --lr 0.01
    --global-batch-size 12 --eval-iters 0 --log-interval 1 --no-compile"""


def counting_corpus(prefix, first, tokens=401):
    """The ids from `first` on, in 40 uneven documents. By default an epoch is 100 samples."""
    cuts = np.sort(np.random.default_rng(first).choice(np.arange(1, tokens), 39, replace=False))
    write_dataset(prefix, np.split(np.arange(first, first + tokens), cuts), 1500)
    return str(prefix)


@dataclass
class Reading:
    samples: list  # tuples of input ids, in the order read
    run: RunMetadata  # what a checkpoint after them would hold
    said: str
    validated: list = field(default_factory=list)  # the samples of the validations


def read(flags, steps, after=None, dp=1, dataset=None):
    """Read in one process what all `dp` ranks would, resuming from the `Reading` given as `after`."""
    job = Job(f"{TINY} {flags}", dp)
    if dataset is not None:
        job = job.plus(recipe=type(job.recipe)(dataset=lambda setup, sizes: (dataset, None, None)))
    config = job.config
    resumed = after.run if after else None
    said = []
    mpu = MPU(Layout(), 0, torch.device("cpu"))
    user_datasets = job.recipe.dataset and functools.partial(job.recipe.dataset, None)
    data = open_data(config, mpu, build_tokenizer(config.tokenizer), 1500, user_datasets, resumed, said.append)
    start = resumed.progress if resumed else TrainState()
    samples = []
    validated = []
    for _ in range(steps):
        for batch in data.train.load(start.consumed_train_samples + len(samples)):
            samples += map(tuple, batch.tensors["tokens"].tolist())
        if config.run.eval_interval == config.run.eval_iters == 1:
            for batch in data.valid.load(start.consumed_valid_samples + len(validated)):
                validated += map(tuple, batch.tensors["tokens"].tolist())
    data.close()
    consumed = start.consumed_train_samples + len(samples)
    run = RunMetadata(
        flags=config.json_flags(),
        vocab_size=1500,
        tokenizer="",
        schedule={},
        train_samples=config.train_samples,
        progress=TrainState(
            iteration=start.iteration + steps,
            consumed_train_samples=consumed,
            consumed_valid_samples=start.consumed_valid_samples + len(validated),
        ),
        data=json.loads(json.dumps(data.record)),
    )
    return Reading(samples, run, "\n".join(said), validated)


def as_megatrons(reading, dp=1):
    """Return the reading as Megatron would have saved it: with the flags, and no data record."""
    flags = reading.run.flags | {"data_parallel_size": dp}
    run = RunMetadata(**vars(reading.run) | {"flags": flags, "origin": "megatron", "data": None})
    return Reading(reading.samples, run, "")


def command(capsys, *words):
    main(shlex.split(" ".join(map(str, words))))
    return capsys.readouterr().out
