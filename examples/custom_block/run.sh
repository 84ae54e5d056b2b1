#!/usr/bin/env bash
# A GPT with an attention of its own: checked on 8 ranks, and then trained on one. Further flags are passed on.
set -euo pipefail
cd "$(dirname "$0")/../.."
source examples/real_text.sh

FLAGS=("${TEXT[@]}" --position-embedding-type rope --no-compile
    --num-layers 2 --hidden-size 48 --num-attention-heads 4 --seq-length 32
    --micro-batch-size 8 --global-batch-size 16 --train-iters 200 --lr 5e-3 --log-interval 20 --eval-iters 2 "$@")

python -m megalite verify examples/custom_block/pretrain_custom.py --world-size 8 "${FLAGS[@]}" \
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2 --pipeline-model-parallel-size 2
CUDA_VISIBLE_DEVICES="" python examples/custom_block/pretrain_custom.py "${FLAGS[@]}"
