"""This process's place in the job, from torchrun's environment variables.

Under srun, mpirun or LSF, `cluster.env.adopt_launcher` sets the same variables first.
"""

import os

LAUNCHER_VARIABLE = "MEGALITE_LAUNCHER"  # holds the launcher's name, if that is not torchrun


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size(default: int = 1) -> int:
    return int(os.environ.get("WORLD_SIZE", default))


def local_rank(default: int = 0) -> int:
    return int(os.environ.get("LOCAL_RANK", default))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def under_launcher() -> bool:
    """Return whether a launcher started this process, and so ends all ranks when one fails."""
    return "TORCHELASTIC_RUN_ID" in os.environ or LAUNCHER_VARIABLE in os.environ
