#!/usr/bin/env bash
# Trains until the run is finished, requeueing the job at each time limit:
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 examples/slurm.sh FOLDER examples/recipes/gpt3_1.3b.sh FLAGS
# FOLDER gets the checkpoints, and all nodes must see it. The rest is the command of one rank, as words or as one string.
#SBATCH --job-name=megalite
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
folder=${1:?give the checkpoint folder, then the command}
shift
command=("$@")
if [[ $# == 1 && ! -f $1 ]]; then
    # It may have several lines, backslashes at their ends, comment lines and quotes. Nothing in it is expanded.
    words=$(sed -E '/^\s*#/d; s/\\?\r?$//' <<<"$1" | xargs printf '%s\n')
    mapfile -t command <<<"$words"
fi
with_flag_files() { # prints the words, and those of the files that they name with an @
    for word; do
        printf '%s ' "$word"
        if [[ $word == @* && -f ${word#@} && ${#FUNCNAME[@]} -lt 9 ]]; then
            read -r -d '' -a inner < <(sed -E 's/^\xEF\xBB\xBF//; s/(^|\s)#.*//; s/\r//' "${word#@}") || true
            with_flag_files "${inner[@]}"
        fi
    done
}
if [[ " $(with_flag_files "${command[@]}")" =~ \ (--load|--ckpt-step)[\ =] ]]; then
    echo "drop ${BASH_REMATCH[1]}: each start resumes $folder. To begin from another run," \
        "give --branch-from or --pretrained-checkpoint, with DIR or DIR/iter_N" >&2
    exit 2
fi
mkdir -p "$folder"
rm -f "$folder/exit"
: >"$folder/status" # not removed, or NFS could go on saying that it is missing

# SLURM's time-limit warning (USR1) comes only to this shell, which tells the ranks through the exit file. A signal
# would have to pass through torchrun, which kills the ranks 30 s later, saved or not.
warned=false
trap 'warned=true; touch "$folder/exit"' USR1
# Preemption and scancel signal torchrun directly. Give the save the time that SLURM allows,
# if this torchrun has --shutdown-timeout. An older one allows 30 s.
trap : TERM
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
srun --kill-on-bad-exit --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    torchrun --nnodes "${#hosts[@]}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-conf read_timeout=600 \
    --rdzv-endpoint "${MASTER_ADDR:-${hosts[0]}}:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 9000))}" \
    --no-python "${command[@]}" --save "$folder" --load "$folder" --exit-signal-handler --status-file "$folder/status" &
job=$!
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # a trap ends `wait` early
code=0
wait "$job" || code=$? # after a signal, torchrun fails even if the ranks saved, so the status file decides

requeue() {
    echo "requeueing the job, because $1"
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

status=$(<"$folder/status")
if [[ $status == finished ]]; then exit 0; fi

# A job that is cancelled is no longer RUNNING. It must be left so: `scontrol requeue` would revive it.
record=$(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID")
[[ $record == *JobState=RUNNING* || $record == *Reason=TimeLimit* ]] || exit "$code"

case $status in
    "stopped: duration" | "stopped: interval") requeue "the run $status" ;;
    "stopped: trigger")
        if $warned; then requeue "SLURM warned of its end"; fi
        exit "$code" # somebody else made the exit file
        ;;
esac

# Before 24.05, SLURM does not requeue a preempted job that ends within its GraceTime.
if [[ $record =~ PreemptTime=[0-9] ]]; then requeue "it was pre-empted"; fi
if [[ $status == stopped:* || $code == 0 ]]; then exit "$code"; fi

# Failures are counted for each checkpoint, so a run that makes progress gets new retries.
attempt="job $SLURM_JOB_ID at iteration $(cat "$folder/latest_checkpointed_iteration.txt" 2>/dev/null || echo 0)"
echo "$attempt" >>"$folder/failures"
failures=$(grep --count --line-regexp --fixed-strings "$attempt" "$folder/failures")
if ((failures <= ${REQUEUES:-3})); then requeue "srun failed with status $code"; fi
echo "giving up: $attempt has failed $failures times" >&2
exit "$code"
