#!/usr/bin/env bash
# ZeRO-3 on 8 pipeline stages with tied embeddings, activation checkpointing, fp16 and one microbatch.
# It is compared with one process.
set -euo pipefail
cd "$(dirname "$0")/../.."
source examples/real_text.sh

python -m megalite verify --world-size 16 "${TEXT[@]}" --no-compile \
    --pipeline-model-parallel-size 8 --zero-stage 3 --optimizer-cpu-offload --recompute-granularity full \
    --fp16 --initial-loss-scale 32 \
    --num-layers 8 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 \
    --micro-batch-size 2 --global-batch-size 4 --train-iters 50 --lr 1e-3 "$@"
