#!/usr/bin/env bash
# DeepSeek-V2-Lite's sizes, DeepSeek-V3's routing and Muon, on 1T tokens, for 64 A100s of 80 GB.
# Add --data-path and --tokenizer-model. The job scripts add --save and --load: see docs/clusters.md.
exec python -m megalite pretrain \
    --expert-model-parallel-size 8 --use-distributed-optimizer --bf16 \
    --num-layers 27 --hidden-size 2048 --ffn-hidden-size 10944 --num-attention-heads 16 --padded-vocab-size 102400 \
    --multi-latent-attention --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 \
    --qk-layernorm --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear \
    --position-embedding-type rope --rope-type rope --rotary-base 50000 --untie-embeddings-and-output-weights \
    --num-experts 64 --moe-router-topk 6 --moe-ffn-hidden-size 1408 --moe-layer-freq '[0]+[1]*26' \
    --moe-shared-expert-intermediate-size 2816 --moe-router-score-function sigmoid --moe-router-enable-expert-bias \
    --moe-router-topk-scaling-factor 2.446 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4 \
    --hidden-dropout 0 --attention-dropout 0 \
    --seq-length 4096 --tokenizer-type HuggingFaceTokenizer --split 998,1,1 \
    --micro-batch-size 1 --global-batch-size 1024 --train-iters 240000 --lr-warmup-iters 2000 \
    --optimizer muon --muon-nesterov --muon-momentum 0.95 --muon-extra-scale-factor 0.2 \
    --lr 4e-4 --min-lr 4e-5 --lr-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 250 "$@"
