#!/usr/bin/env bash
# OLMo 3 7B's architecture on 1T tokens, for 64 A100s of 80 GB.
# Add --data-path and --tokenizer-model. The job scripts add --save and --load: see docs/clusters.md.
exec python -m megalite pretrain \
    --pipeline-model-parallel-size 2 --pipeline-schedule zb-v --balance-pipeline-stages \
    --use-distributed-optimizer --bf16 \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 --padded-vocab-size 100278 \
    --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --norm-placement post --disable-bias-linear \
    --qk-layernorm --qk-layernorm-across-heads --window-size 4095,0 --window-attn-skip-freq 4 \
    --position-embedding-type rope --rotary-base 500000 --untie-embeddings-and-output-weights --z-loss-weight 1e-5 \
    --hidden-dropout 0 --attention-dropout 0 \
    --seq-length 8192 --tokenizer-type HuggingFaceTokenizer --split 998,1,1 \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 240000 --lr-warmup-iters 2000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 250 "$@"
