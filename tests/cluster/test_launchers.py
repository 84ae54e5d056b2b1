"""Each launcher's variables, and the real torchrun and mpirun."""

import os
import re
import signal
import subprocess

import pytest
import torch

from examples.demo import free_port
from megalite.cluster.device import choose_device
from megalite.cluster.doctor import format_doctor_report
from megalite.cluster.env import adopt_launcher, torchrun_variables
from megalite.cluster.launch import launch
from megalite.errors import UserError
from tests.support.cluster import (
    DEADLINE,
    RANK,
    alive,
    assert_same_checkpoint,
    by_hand,
    needs,
    run_forked,
    run_to_end,
    saves,
    started,
    wait_for,
)
from tests.support.jobs import logged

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
def test_a_rank_finds_its_place(environment, expected):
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


def test_the_port_is_the_steps_own():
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
def test_variables_that_do_not_do_are_named(environment, message):
    with pytest.raises(UserError, match=message):
        translate(environment)


def test_a_rank_takes_the_gpu_of_its_place_or_the_only_one_that_it_is_shown(monkeypatch):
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


def test_a_rank_outside_the_job_is_refused(gpt2, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(UserError, match="RANK is 1, but the job has 1"), launch(gpt2.config):
        pass


def test_ranks_train_from_lsfs_variables(job, uninterrupted, tmp_path):
    shared = {"LSB_JOBID": "5", "LSB_MCPU_HOSTS": "127.0.0.1 1 other 1 ", "MASTER_PORT": str(free_port())}
    environments = [shared | {"LSF_PM_TASKID": task} for task in "12"]
    argv = ["pretrain", *job.argv, "--save", str(tmp_path), "--local-rank", "0"]
    statuses, log = run_forked(argv, environments, tmp_path / "log")
    assert statuses == [0, 0], log
    assert "--local-rank" not in log  # among the flags with no effect
    assert_same_checkpoint(tmp_path, uninterrupted)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_doctor_reports_and_times_each_rank(tmp_path, ranks):
    argv = ["doctor", "--no-compile", "--use-flash-attn", "--matmul-size", "64", "--message-megabytes", "0.1"]
    statuses, log = run_forked(argv, by_hand(ranks), tmp_path / "log")
    assert statuses == [0] * ranks, log
    assert re.search(r"torch +2\.(.|\n)*backend +gloo(.|\n)*norms uncompiled.*\nnotices +flash-attn needs", log)
    assert len(re.findall(r"^ +\d  \S+( +\d+\.\d+){6}$", log, re.MULTILINE)) == (ranks if ranks > 1 else 0)


def test_the_doctor_singles_out_a_slow_rank_a_slow_link_and_an_odd_node():
    ranks = [
        {
            "host": f"n{rank // 4}",
            "info": {"torch": "2.12"},
            "speeds": {"matmul": 250, "send": 20 if rank % 4 == 3 else 200},
        }
        for rank in range(12)
    ]
    ranks[5]["speeds"]["matmul"], ranks[7]["speeds"]["send"], ranks[8]["info"]["torch"] = 100, 2, "2.11"
    assert [line for line in format_doctor_report(ranks) if line.startswith(("slow", "  but"))] == [
        "  but on n2: 2.11",
        "slow: rank 5 on n1 has 40% of the median speed in matmul",
        "slow: rank 7 on n1 has 10% of the median speed in send",
    ]


@pytest.mark.slow
@needs("mpirun")
def test_mpirun(job, uninterrupted, tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    run_to_end([*mpirun, "python", "-m", "megalite", "pretrain", *job.argv, "--save", tmp_path], tmp_path / "log")
    assert_same_checkpoint(tmp_path, uninterrupted)


def held(folder):
    wait_for(lambda: len(list(folder.glob("held.*"))) == 2, folder / "log")
    return [int((folder / f"held.{rank}").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_save_and_passes_a_signal_on(job, uninterrupted, tmp_path):
    flags = job.plus(f"--save {tmp_path} --load {tmp_path} --save-interval 2 --exit-signal-handler")
    torchrun = ["torchrun", "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", free_port(), "--no-python"]
    with started([*torchrun, *RANK, *flags.argv], tmp_path / "log") as launcher:
        pids = held(tmp_path)
        for rank in range(2):
            (tmp_path / f"held.{rank}").unlink()
        os.kill(pids[1], signal.SIGKILL)
        pids += held(tmp_path)
        os.killpg(launcher.pid, signal.SIGTERM)
        launcher.wait(DEADLINE)
    log = (tmp_path / "log").read_text()
    assert (saves(tmp_path), list(filter(alive, pids))) == ([2, 3], []), log
    assert "at iteration 2" in log
    flags.train()
    assert_same_checkpoint(tmp_path, uninterrupted)


@pytest.mark.slow
def test_a_job_that_loses_a_node_carries_on_with_the_rest_and_leaves_no_orphan(job, tmp_path):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-conf"]
    timing = "keep_alive_interval=2,last_call_timeout=15,is_host="
    rank = ["--nnodes", "1:2", "--max-restarts", 3, "--no-python", *RANK, *job.argv]
    rank += ["--fp64", "--save", tmp_path, "--load", tmp_path, "--save-interval", 2]
    with (
        started(["torchrun", *rendezvous, f"{timing}1", *rank], tmp_path / "log") as kept,
        started(["torchrun", *rendezvous, f"{timing}0", *rank], tmp_path / "log") as lost,
    ):
        pids = held(tmp_path)
        lost.kill()
        wait_for(lambda: not all(map(alive, pids)), tmp_path / "log")
        (tmp_path / "save").touch()  # ends the hold
        assert kept.wait(DEADLINE) == 0, (tmp_path / "log").read_text()
    log = (tmp_path / "log").read_text()
    assert "because its launcher has ended" in log
    assert re.findall(r"on (\d) x cpu", log) == ["2", "1"]
    assert logged(log, "lm loss") == logged(job.plus("--fp64").train(), "lm loss")
    assert not any(map(alive, pids))
