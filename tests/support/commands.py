"""Run commands in a subprocess, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

from examples.demo import free_port

REPOSITORY = Path(__file__).parents[2]


def run(*command, cwd=REPOSITORY, **environment):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **environment}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def torchrun(ranks, python=sys.executable):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [python, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]
