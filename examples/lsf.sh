#!/usr/bin/env bash
# Trains until the run is finished, requeueing the job at each time limit:
#   FOLDER=checkpoints COMMAND="examples/recipes/gpt3_1.3b.sh FLAGS" bsub < examples/lsf.sh
# FOLDER gets the checkpoints and the log, and all hosts must see it. COMMAND runs one rank. -n counts hosts.
#BSUB -J megalite
#BSUB -n 4
#BSUB -R "span[ptile=1]"
#BSUB -gpu "num=8:j_exclusive=yes"
#BSUB -x
#BSUB -W 4:00
#BSUB -wa URG
#BSUB -wt 10
#BSUB -Q 99
#BSUB -o megalite-%J.out
set -euo pipefail
folder=${FOLDER:?set it to the checkpoint folder}
# It may have several lines, backslashes at their ends, comment lines and quotes. Nothing in it is expanded.
: "${COMMAND:?set it to the command of one rank}"
words=$(sed -E '/^\s*#/d; s/\\?\r?$//' <<<"$COMMAND" | xargs printf '%s\n')
mapfile -t command <<<"$words"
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
echo "the log is $folder/log"
exec >>"$folder/log" 2>&1 # LSF drops the output of a job that it requeues
rm -f "$folder/exit"
: >"$folder/status" # not removed, or NFS could go on saying that it is missing

# LSF warns every process of the job. All but this shell ignore SIGURG, and the ranks learn of it from the exit file.
warned=false
trap 'warned=true; touch "$folder/exit"' URG

mapfile -t hosts < <(xargs -n 2 <<<"$LSB_MCPU_HOSTS" | cut -d " " -f 1) # from "HOST SLOTS HOST SLOTS"
options=(-z "${hosts[*]}")
# blaunch would hand such words to a shell, which reads them a second time.
if grep -q '[^[:alnum:]_./:=,+@%-]' <<<"$folder$words"; then options+=(-no-shell); fi
blaunch "${options[@]}" \
    torchrun --nnodes "${#hosts[@]}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-id "$LSB_JOBID" --rdzv-conf read_timeout=600 \
    --rdzv-endpoint "${MASTER_ADDR:-${hosts[0]}}:${MASTER_PORT:-$((20000 + LSB_JOBID % 9000))}" \
    --no-python "${command[@]}" --save "$folder" --load "$folder" --exit-signal-handler --status-file "$folder/status" &
job=$!
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # a trap ends `wait` early
wait "$job"

# -Q requeues a job that exits with 99. After a signal, or an exit file that somebody else made, the run stays stopped.
case "$(<"$folder/status") $warned" in
    "stopped: trigger true" | "stopped: duration "* | "stopped: interval "*) exit 99 ;;
esac
