#!/usr/bin/env bash
# Llama in bf16 with activation checkpointing, ZeRO-3, partial CPU offload and TP 2.
# It is compared with one process for 50 steps of real text.
set -euo pipefail
cd "$(dirname "$0")/../.."
source examples/real_text.sh

python -m megalite verify --world-size 4 --verify-steps 50 "${TEXT[@]}" --no-compile \
    --tensor-model-parallel-size 2 --bf16 --recompute-granularity full --zero-stage 3 --shard-param-fraction 0.8 \
    --optimizer-cpu-offload --optimizer-offload-fraction 0.7 --param-offload-fraction 0.4 \
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear \
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --num-layers 3 --hidden-size 32 --ffn-hidden-size 88 --num-attention-heads 4 --seq-length 16 \
    --micro-batch-size 1 --global-batch-size 2 --train-iters 50 --lr 1e-3 "$@"
