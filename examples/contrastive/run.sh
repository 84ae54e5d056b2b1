#!/usr/bin/env bash
# A loss over samples all-gathered over the DP group, under tensor and pipeline parallelism. Further flags are passed on.
set -euo pipefail
cd "$(dirname "$0")/../.."
source examples/real_text.sh

FLAGS=("${TEXT[@]}" --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --no-compile
    --num-layers 2 --hidden-size 48 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 8 --global-batch-size 16 --train-iters 60 --lr 1e-3 --log-interval 10 --eval-iters 2 "$@")

python -m megalite verify examples/contrastive/pretrain_contrastive.py --world-size 8 "${FLAGS[@]}"
CUDA_VISIBLE_DEVICES="" torchrun --nproc-per-node 8 --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" \
    examples/contrastive/pretrain_contrastive.py "${FLAGS[@]}"
