#!/usr/bin/env bash
# Qwen3-30B-A3B's architecture on 1T tokens, for 64 A100s of 80 GB.
# Add --data-path and --tokenizer-model. The job scripts add --save and --load: see docs/clusters.md.
exec python -m megalite pretrain \
    --expert-model-parallel-size 8 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 6 \
    --use-distributed-optimizer --bf16 \
    --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 --padded-vocab-size 151936 \
    --group-query-attention --num-query-groups 4 --qk-layernorm --swiglu --normalization RMSNorm --norm-epsilon 1e-6 \
    --disable-bias-linear --position-embedding-type rope --rotary-base 1000000 --untie-embeddings-and-output-weights \
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 \
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.001 \
    --hidden-dropout 0 --attention-dropout 0 \
    --seq-length 4096 --tokenizer-type HuggingFaceTokenizer --split 998,1,1 \
    --micro-batch-size 1 --global-batch-size 1024 --train-iters 240000 --lr-warmup-iters 2000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 250 "$@"
