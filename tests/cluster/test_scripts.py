"""The example scripts, on a real SLURM and on LSF's variables, and the recipes."""

import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from examples.demo import free_port
from megalite.commands import main
from tests.support.cluster import (
    DEADLINE,
    ENVIRONMENT,
    RANK,
    assert_same_checkpoint,
    needs,
    run_to_end,
    saves,
    started,
    wait_for,
)
from tests.support.commands import REPOSITORY
from tests.support.jobs import logged
from tests.support.recipes import VOCABULARIES, parameters_in_transformers

EXAMPLES = REPOSITORY / "examples"
NODES = ("127.0.0.1", "127.0.0.2")  # as names, since the first one becomes the master address


@pytest.fixture(scope="module")
def slurm():
    """A controller and two nodes of their own on the loopback address. Gives a function that runs a client."""
    if os.geteuid():
        pytest.skip("SLURM's daemons need root")
    with tempfile.TemporaryDirectory() as directory, ExitStack() as daemons:  # a socket's path must be short
        folder, host = Path(directory), socket.gethostname().split(".")[0]
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(128))
        settings = {
            "ClusterName": "test",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits for its credential to expire
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SlurmdParameters": "config_overrides",
            "StateSaveLocation": folder,
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "SlurmdSpoolDir": folder / "%n",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}" for node in NODES]
        lines += [
            "PartitionName=all Nodes=ALL Default=YES GraceTime=600",
            "PartitionName=urgent Nodes=ALL PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
        environment, processes = {"SLURM_CONF": str(folder / "slurm.conf")}, []

        def client(*command, cwd=folder, **variables):
            variables = os.environ | ENVIRONMENT | environment | variables
            options = {"cwd": cwd, "env": variables, "text": True, "timeout": DEADLINE}
            return subprocess.check_output(list(map(str, command)), **options).strip()

        def daemon(*command):
            processes.append(daemons.enter_context(started(command, folder / "log", **environment)))

        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        daemon("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists, folder / "log")
        daemon("slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            daemon("slurmd", "-D", "-N", node)

        def ready():
            assert [process.poll() for process in processes] == [None] * 4, (folder / "log").read_text()
            with suppress(subprocess.CalledProcessError):
                return client("sinfo", "-h", "-t", "idle", "-o", "%D") == "2"

        wait_for(ready, folder / "log")
        yield client
        client("scancel", "--partition", "all")
        wait_for(lambda: not client("squeue", "-h"))


on_slurm = needs("munged", "slurmctld", "slurmd", "sbatch")


@pytest.mark.slow
@on_slurm
def test_a_slurm_job_that_is_warned_saves_is_requeued_and_loses_nothing(slurm, job, uninterrupted, tmp_path):
    folder, log = tmp_path / "a run", tmp_path / "log"
    sbatch = ["sbatch", "--parsable", "--nodes", 2, "--output", log, EXAMPLES / "slurm.sh", folder, *RANK, *job.argv]
    number = slurm(*sbatch, cwd=tmp_path, RANKS_PER_NODE="1", MASTER_PORT=str(free_port()))
    wait_for((tmp_path / "held.0").exists, log)
    slurm("scancel", "--batch", "--signal", "USR1", number)  # what --signal=B:USR1 sends before the time limit
    wait_for(lambda: not slurm("squeue", "-h"), log)
    assert re.search(r"JobState=COMPLETED(.|\n)*Restarts=1 ", slurm("scontrol", "show", "job", number)), log.read_text()
    assert (saves(folder), (folder / "status").read_text()) == ([3, 6], "finished\n")
    assert_same_checkpoint(folder, uninterrupted)


@pytest.mark.slow
@on_slurm
def test_plain_srun(slurm, job, uninterrupted, tmp_path):
    slurm("srun", "--nodes", 2, "-K", "python", "-m", "megalite", "pretrain", *job.argv, "--save", tmp_path)
    assert_same_checkpoint(tmp_path, uninterrupted)


SHOW_SIZE = """import os, sys
from megalite.cluster.env import adopt_launcher
adopt_launcher()
print(os.environ.get("WORLD_SIZE", 1), file=open(sys.argv[1], "a"))
"""


@pytest.mark.slow
@on_slurm
def test_only_an_srun_starts_ranks_from_an_interactive_shell_of_several_tasks(slurm, tmp_path):
    (tmp_path / "size.py").write_text(SHOW_SIZE)
    (tmp_path / "typed.sh").write_text("""[[ $SLURM_PROCID == 0 ]] || exit 0
        set -m
        python size.py typed </dev/null
        srun --overlap python size.py srun
        sbatch --nodes 1 --output /dev/null --wrap "python size.py sbatch"
    """)
    ours, theirs = os.openpty()
    slurm("bash", "-c", f"srun --nodes 2 --pty bash typed.sh <>{os.ttyname(theirs)} >&0", cwd=tmp_path)
    wait_for(lambda: not slurm("squeue", "-h"))
    os.close(ours)
    os.close(theirs)
    assert [(tmp_path / name).read_text().split() for name in ("typed", "srun", "sbatch")] == [["1"], ["2", "2"], ["1"]]


def program(folder, name, body):
    """Return a PATH on which it comes first."""
    (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (folder / name).chmod(0o755)
    return f"{folder}:{ENVIRONMENT['PATH']}"


# Stands in for torchrun and its ranks. The file `legs` has a line of shell for each start of the job.
TORCHRUN = """status=${*: -1}
echo running >"$status"
echo "start $((SLURM_RESTART_COUNT + 1))"
hold() { trap 'echo stopped: signal >"$status"; exit 1' TERM; touch held; while :; do sleep 0.1; done; }
eval "$(sed -n "$((SLURM_RESTART_COUNT + 1))p" legs)"
"""
FINISH = "echo finished >$status"


def submit_legs(slurm, tmp_path, legs):
    (tmp_path / "legs").write_text("\n".join(legs))
    sbatch = ["sbatch", "--parsable", "--output", tmp_path / "log", EXAMPLES / "slurm.sh", "run", "rank"]
    return slurm(*sbatch, cwd=tmp_path, PATH=program(tmp_path, "torchrun", TORCHRUN), REQUEUES="1")


def outcome(slurm, tmp_path, number):
    """The job's last state, and the number of starts that its log has."""
    wait_for(lambda: not slurm("squeue", "-h"), tmp_path / "log")
    starts = re.findall(r"^start \d", (tmp_path / "log").read_text(), re.MULTILINE)
    return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", number))[1], len(starts)


@pytest.mark.slow
@on_slurm
def test_a_preempted_slurm_job_is_requeued_but_not_once_it_is_cancelled(slurm, tmp_path):
    number = submit_legs(slurm, tmp_path, ["hold", "hold", FINISH])
    wait_for((tmp_path / "held").exists, tmp_path / "log")
    (tmp_path / "held").unlink()
    slurm("sbatch", "--partition", "urgent", "--nodes", 2, "--exclusive", "--output", os.devnull, "--wrap", "true")
    wait_for(lambda: (tmp_path / "held").exists() or not slurm("squeue", "-h"), tmp_path / "log")
    slurm("scancel", number)
    assert outcome(slurm, tmp_path, number) == ("CANCELLED", 2), (tmp_path / "log").read_text()


# Stand-ins for SLURM. $RECORD is what `scontrol show job` prints, and $LEG is what srun does.
SCONTROL = """case "$1 $2" in
    "show hostnames") echo h ;;
    "show job") echo "$RECORD" ;;
    requeue*) echo REQUEUED ;;
esac"""
RUNNING, PREEMPTED = "JobState=RUNNING PreemptTime=None", "JobState=RUNNING PreemptTime=2030-01-01T00:00:00"


def run_slurm_script(tmp_path, leg, record=RUNNING, command=("rank",), folder="run"):
    """Return whether it requeued the job, and its status."""
    program(tmp_path, "scontrol", SCONTROL)
    variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "h", "SLURM_CPUS_ON_NODE": 1, "RECORD": record, "LEG": leg}
    variables |= {"PATH": program(tmp_path, "srun", 'eval "$LEG"'), "REQUEUES": 2}
    (tmp_path / "log").unlink(missing_ok=True)
    with started([EXAMPLES / "slurm.sh", folder, *command], tmp_path / "log", **variables) as script:
        script.wait(DEADLINE)
    return "REQUEUED" in (tmp_path / "log").read_text(), script.returncode


@pytest.mark.parametrize(
    ("status", "code", "record", "expected"),
    [
        ("stopped: signal", 1, PREEMPTED, (True, 0)),
        ("running", 1, PREEMPTED, (True, 0)),
        ("stopped: interval", 0, RUNNING, (True, 0)),
        ("running", 1, "JobState=COMPLETING Reason=TimeLimit", (True, 0)),
        ("finished", 1, PREEMPTED, (False, 0)),
        ("stopped: trigger", 0, PREEMPTED, (False, 0)),
        ("stopped: signal", 1, RUNNING, (False, 1)),  # scancel --signal
        ("running", 1, "JobState=COMPLETING PreemptTime=None", (False, 1)),  # scancel
        ("stopped: signal", 1, PREEMPTED.replace("RUNNING", "COMPLETING"), (False, 1)),
    ],
)
def test_the_slurm_script_requeues_only_a_run_that_is_meant_to_go_on(tmp_path, status, code, record, expected):
    assert run_slurm_script(tmp_path, f"echo {status} >run/status; exit {code}", record) == expected


def test_the_slurm_script_retries_a_failure_a_few_times_for_each_checkpoint(tmp_path):
    legs = ["exit 3", "exit 3", "echo 8 >run/latest_checkpointed_iteration.txt; exit 3", "exit 3", "exit 3"]
    assert [run_slurm_script(tmp_path, leg) for leg in legs] == [(True, 0)] * 4 + [(False, 3)]


# Like rsh, it hands the command to a shell, unless told not to.
BLAUNCH = """[[ $1 == -z ]] || exit 2
if [[ $3 == -no-shell ]]; then command=("${@:4}"); else command=(sh -c "${*:3}"); fi
for host in $2; do "${command[@]}" & tasks+=($!); done
for task in "${tasks[@]}"; do wait "$task" || exit; done"""

LINES = """rank --a 1
    --path "my data" \\\r
    # --dropped 'it's

    --freq '([1]*3)' --glob * --last"""


def test_the_scripts_keep_the_whole_of_a_quoted_command_of_several_lines(tmp_path):
    expected = ["rank", "--a", "1", "--path", "my data", "--freq", "([1]*3)", "--glob", "*", "--last"]
    expected += ["--save", "a run"]
    note = 'printf "%s\\n" "$@" >words'

    def words():
        noted = (tmp_path / "words").read_text().splitlines()
        (tmp_path / "words").unlink()
        return noted[noted.index("--no-python") + 1 : noted.index("--load")]

    for command in ([LINES], expected[:-2]):
        run_slurm_script(tmp_path, note, command=command, folder="a run")
        assert words() == expected
    program(tmp_path, "torchrun", note)
    lsf = {"LSB_JOBID": 41, "LSB_MCPU_HOSTS": "h 1", "PATH": program(tmp_path, "blaunch", BLAUNCH), "FOLDER": "a run"}
    run_to_end([EXAMPLES / "lsf.sh"], tmp_path / "log", COMMAND=LINES, **lsf)
    assert words() == expected
    assert "unmatched" in run_to_end([EXAMPLES / "lsf.sh"], tmp_path / "log", 1, COMMAND="rank 'open", **lsf)


@pytest.mark.slow
def test_the_lsf_script_asks_for_a_requeue_when_it_is_warned(job, uninterrupted, tmp_path):
    lsf = {"LSB_JOBID": 41, "LSB_MCPU_HOSTS": "localhost 1 second 1 ", "PATH": program(tmp_path, "blaunch", BLAUNCH)}
    lsf |= {"FOLDER": "run", "COMMAND": shlex.join([*RANK, *job.argv]), "RANKS_PER_NODE": 1, "MASTER_PORT": free_port()}
    with started([EXAMPLES / "lsf.sh"], tmp_path / "log", **lsf) as script:
        wait_for((tmp_path / "held.0").exists, tmp_path / "log")
        for group in (script.pid, int((tmp_path / "held.0").read_text())):
            os.killpg(group, signal.SIGURG)
        assert script.wait(DEADLINE) == 99, (tmp_path / "log").read_text()
    assert saves(tmp_path / "run") == [3]
    assert list(logged((tmp_path / "run" / "log").read_text(), "lm loss")) == [1, 2, 3]
    job.plus(f"--save {tmp_path}/run --load {tmp_path}/run").train()
    assert_same_checkpoint(tmp_path / "run", uninterrupted)


def test_a_requeued_lsf_job_loads_its_folder_and_appends_to_its_log(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/log").write_text("the first start\n")
    (tmp_path / "run/exit").touch()  # if the job was killed before it had saved
    blaunch = program(tmp_path, "blaunch", 'echo "$@"; echo finished >run/status')
    lsf = {"LSB_JOBID": 41, "LSB_MCPU_HOSTS": "h 1", "PATH": blaunch}
    run_to_end([EXAMPLES / "lsf.sh"], tmp_path / "log", FOLDER="run", COMMAND="rank", **lsf)
    assert re.match(r"the first start\n.* rank --save run --load run ", (tmp_path / "run/log").read_text())
    assert not (tmp_path / "run/exit").exists()


@pytest.mark.parametrize(
    ("ending", "expected"), [("exit 3", 3), ("echo stopped: trigger", 0), ("echo stopped: duration", 99)]
)
def test_the_lsf_script_requeues_neither_a_failure_nor_a_wanted_stop(tmp_path, ending, expected):
    lsf = {"LSB_JOBID": 41, "LSB_MCPU_HOSTS": "h 1", "PATH": program(tmp_path, "blaunch", f"{ending} >run/status")}
    run_to_end([EXAMPLES / "lsf.sh"], tmp_path / "log", expected, FOLDER="run", COMMAND="rank", **lsf)


@pytest.mark.parametrize("flags", ["--load base --finetune", "--ckpt-step=4", "@outer"])
def test_the_scripts_refuse_flags_that_they_would_override_or_repeat(tmp_path, flags):
    (tmp_path / "outer").write_text("--lr 1  # not --ckpt-step 2\n@inner")
    (tmp_path / "inner").write_bytes("--load\r\nbase\r\n".encode("utf-8-sig"))
    for number, command in enumerate([[EXAMPLES / "slurm.sh", "run", "rank", *flags.split()], [EXAMPLES / "lsf.sh"]]):
        log = run_to_end(command, tmp_path / f"log{number}", 2, FOLDER="run", COMMAND=f"rank {flags}")
        assert "--pretrained-checkpoint" in log
        assert ("drop --ckpt-step" in log) == ("step" in flags)


@pytest.mark.parametrize("recipe", sorted((EXAMPLES / "recipes").glob("*.sh")), ids=lambda path: path.stem)
def test_a_recipe_passes_its_dry_run(recipe, tmp_path, capsys):
    vocabulary = VOCABULARIES[recipe.stem]
    gpus, memory = re.search(r"for (\d+) A100s of (\d+) GB", recipe.with_suffix(".flags").read_text()).groups()
    flags = f"--dry-run --world-size {gpus} --mock-data --tokenizer-type NullTokenizer --vocab-size {vocabulary - 1}"
    flags += f" --save {tmp_path} --gpu-type a100-{memory}gb"
    words = run_to_end([recipe, *flags.split()], tmp_path / "log", PATH=program(tmp_path, "python", 'echo "${@:3}"'))
    main(words.split())
    output = capsys.readouterr().out
    assert "no effect" not in output
    assert "warning" not in output
    assert int(re.search(r"at most (\d+) exist at once", output)[1]) == 4
    assert int(re.search(r"([\d,]+) parameters", output)[1].replace(",", "")) == parameters_in_transformers(recipe.stem)
