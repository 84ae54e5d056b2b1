"""From each launcher's variables to a rank and its GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from megalite.cluster.device import choose_device
from megalite.cluster.env import adopt_launcher, torchrun_variables
from megalite.errors import UserError
from tests.support.commands import run

BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=20 SLURM_JOB_NODELIST=a[1-2],gpu[07-08,12]"
SRUN = f"""{BATCH} SLURM_PROCID=17 SLURM_STEP_NUM_TASKS=20 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_ID=0
    SLURM_STEP_TASKS_PER_NODE=8(x2),4 SLURM_STEP_NODELIST=gpu[07-08,12]"""
MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
JSRUN = "JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=6"


def variables(text):
    return {name: value.replace("+", " ") for name, value in re.findall(r"(\w+)=(\S+)", text)}


def translate(text):
    return torchrun_variables(variables(text))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, "17 20 1 4 gpu07"),
        (f"{SRUN} MASTER_ADDR=ib0 WORLD_SIZE=20", "17 20 1 4 ib0"),
        (f"{SRUN} RANK=17", "17 20 1 4 gpu07"),
        (f"{SRUN} RANK=17 LOCAL_RANK=2 WORLD_SIZE=20", "17 20 2 4 gpu07"),
        (f"{SRUN} RANK=0 LOCAL_RANK=0 WORLD_SIZE=20", "17 20 1 4 gpu07"),  # exported by the batch script
        (f"{MPI} RANK=5 WORLD_SIZE=8 MASTER_ADDR=h", "5 8 1 4 h"),
        (f"{JSRUN} {MPI} LSB_MCPU_HOSTS=batch1+1+h1+42+h2+42", "7 12 1 6 h1"),
        (f"{SRUN} {MPI}", "5 8 1 4 a1"),
        (f"{MPI} LSF_PM_TASKID=1 LSB_MCPU_HOSTS=h1+4+h2+4+", "5 8 1 4 h1"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "1 2 1 2 127.0.0.1"),
        (f"{JSRUN} LSB_MCPU_HOSTS=batch1+1+h1+42+h2+42", "7 12 1 6 h1"),
        ("LSF_PM_TASKID=6 LSB_MCPU_HOSTS=h1+4+h2+2", "5 6 1 2 h1"),
    ],
)
def test_each_launchers_variables_become_torchruns(environment, expected):
    found = translate(environment)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [found[name] for name in names] == expected.split()


@pytest.mark.parametrize(
    "environment",
    ["", BATCH, f"{SRUN} RANK=3 TORCHELASTIC_RUN_ID=7", f"{SRUN} RANK=3 WORLD_SIZE=160", "LSB_MCPU_HOSTS=h+4"],
)
def test_a_batch_script_and_the_ranks_of_an_inner_launcher_are_left_alone(environment):
    assert translate(environment) == {}


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="SLURM runs on Linux")
@pytest.mark.parametrize("terminal", [True, False])
def test_a_command_typed_in_an_interactive_shell_is_no_rank_but_a_task_of_its_srun_is(terminal, monkeypatch):
    ours, theirs = os.openpty()
    with subprocess.Popen(["sleep", "600"], stdin=theirs if terminal else subprocess.DEVNULL) as task:
        found = translate(f"{SRUN} SLURM_PTY_PORT=1 SLURM_TASK_PID={task.pid}")
        task.kill()
    os.close(ours)
    os.close(theirs)
    monkeypatch.setattr(os, "isatty", lambda descriptor: terminal)
    assert found == translate(f"{SRUN} SLURM_PTY_PORT=1") == ({} if terminal else translate(SRUN))


def test_the_port_is_the_same_within_a_job_step_and_differs_between_them():
    others = ("", "SLURM_PROCID=3 SLURM_NODEID=0", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8", "MASTER_PORT=5")
    ports = [translate(f"{SRUN} {other}")["MASTER_PORT"] for other in others]
    assert (ports[0], len(set(ports)), ports[-1]) == (ports[1], 4, "5")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (MPI, "-x MASTER_ADDR"),
        (f"{SRUN} WORLD_SIZE=3", "srun started 20"),
        (f"{SRUN} SLURM_NODEID=x", "cannot be read"),
    ],
)
def test_unusable_variables_are_named(environment, message):
    with pytest.raises(UserError, match=message):
        translate(environment)


def test_a_rank_takes_the_gpu_of_its_local_rank_or_the_only_visible_one(monkeypatch):
    monkeypatch.setattr(os, "environ", translate(SRUN) | {"CUDA_VISIBLE_DEVICES": "5"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("megalite.cluster.device.open_gpu", lambda index: torch.device("cuda", index))
    for gpus, index in ((4, 1), (1, 0)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        assert choose_device().index == index
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="this node has 2 GPUs"):
        choose_device()


@pytest.mark.parametrize(
    ("environment", "flags", "gpu", "followed"),
    [
        ("RANK=5 WORLD_SIZE=8", "--local-rank 3", 3, True),
        ("RANK=5 WORLD_SIZE=8", "--local_rank=2 --bf16", 2, True),
        ("RANK=6 WORLD_SIZE=8", "--local-rank -1", 2, False),
        (f"{SRUN} RANK=17", "", 1, False),
        (f"{SRUN} RANK=17", "--local-rank 2", 2, True),
        (SRUN, "--local-rank 0", 1, False),  # $SLURM_LOCALID, as the batch script expands it
        ("RANK=3 LOCAL_RANK=3 TORCHELASTIC_RUN_ID=7", "--local-rank 0", 3, False),
    ],
)
def test_a_rank_has_its_own_gpu_whatever_is_exported(monkeypatch, environment, flags, gpu, followed):
    monkeypatch.setattr(os, "environ", variables(environment))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("megalite.cluster.device.open_gpu", lambda index: torch.device("cuda", index))
    assert (adopt_launcher(flags.split()), choose_device().index) == (followed, gpu)


def test_the_launcher_and_signals_are_set_up_without_importing_torch():
    script = "import sys, megalite.cluster.env, megalite.cluster.signals; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", script).stdout == "False\n"


def test_a_rank_variable_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "")
    with pytest.raises(UserError, match="WORLD_SIZE is '', not a number"):
        adopt_launcher()
