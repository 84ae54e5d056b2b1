#!/usr/bin/env bash
# SmolLM3 3B's architecture on 1T tokens, for 64 A100s of 80 GB.
# Add --data-path and --tokenizer-model. The job scripts add --save and --load: see docs/clusters.md.
exec python -m megalite pretrain \
    --use-distributed-optimizer --bf16 \
    --num-layers 36 --hidden-size 2048 --ffn-hidden-size 11008 --num-attention-heads 16 --padded-vocab-size 128256 \
    --group-query-attention --num-query-groups 4 --swiglu --normalization RMSNorm --norm-epsilon 1e-6 \
    --disable-bias-linear --position-embedding-type rope --rotary-base 50000 --no-rope-freq 4 \
    --hidden-dropout 0 --attention-dropout 0 --reset-attention-mask --reset-position-ids \
    --seq-length 4096 --tokenizer-type HuggingFaceTokenizer --split 998,1,1 \
    --micro-batch-size 2 --global-batch-size 512 --train-iters 480000 --lr-warmup-iters 2000 \
    --lr 2e-4 --lr-decay-style WSD --lr-wsd-decay-iters 48000 --lr-wsd-decay-style linear \
    --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 250 "$@"
