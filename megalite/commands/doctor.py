"""`megalite doctor`: report the versions, devices and kernels that a job would use, and find slow ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from megalite.cluster.env import adopt_launcher
from megalite.config.flags import FlagParser, build, flag, refuse
from megalite.config.parallel import ComputeConfig


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    """Timings, under a launcher."""

    matmul_size: int | None = flag(None, "side of the matrices (8192 on a GPU, 512 on a CPU)", at_least=1)
    message_megabytes: float | None = flag(None, "size of a message (256 on a GPU, 4 on a CPU)", above=0)


def main(argv: Sequence[str]) -> None:
    description = "Report the versions, devices and kernels that a job would use. Under a launcher, time each rank."
    given = FlagParser("megalite doctor", description, [DoctorConfig, ComputeConfig]).read(argv)
    config = build(DoctorConfig, given)
    compute = build(ComputeConfig, given)
    refuse(list(compute.problems()))
    adopt_launcher()

    # These import torch, which --help and a wrong flag should not wait for.
    from megalite.cluster.doctor import check_gpus, check_ranks
    from megalite.cluster.launch import initialize

    check_gpus()
    with initialize() as mpu:
        check_ranks(mpu, compute, config.matmul_size, config.message_megabytes)
