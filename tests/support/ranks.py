"""Run a function as several ranks. They are forked from a server that has imported torch once, so they start fast."""

import functools
import multiprocessing

from megalite.cluster.launch import LocalRanks

# Each rank imports again whatever is missing here, including the test module that defines its function.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "megalite.model.gpt", "tests.support.jobs", "tests.support.cluster"]
)


def run_ranks(layout, function, *args, strict=True, on_gpus=False):
    """Return `function(mpu, *args)` of each rank, or raise what the first failing rank raised."""
    ranks = LocalRanks(start_method="forkserver", strict=strict and not on_gpus, on_gpus=on_gpus)
    return ranks.run(layout, functools.partial(_call, function, args))


def _call(function, args, mpu):
    return function(mpu, *args)
