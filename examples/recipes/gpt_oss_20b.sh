#!/usr/bin/env bash
# gpt-oss-20b's architecture on 1T tokens, for 64 A100s of 80 GB.
# Add --data-path and --tokenizer-model. The job scripts add --save and --load: see docs/clusters.md.
exec python -m megalite pretrain \
    --expert-model-parallel-size 8 --use-distributed-optimizer --bf16 \
    --num-layers 24 --hidden-size 2880 --ffn-hidden-size 2880 --num-attention-heads 64 --kv-channels 64 \
    --group-query-attention --num-query-groups 8 --normalization RMSNorm --padded-vocab-size 201088 \
    --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 7 --untie-embeddings-and-output-weights \
    --softmax-type learnable --window-size 127,0 --window-attn-skip-freq 2 \
    --position-embedding-type yarn --rotary-base 150000 --rotary-scaling-factor 32 \
    --no-yarn-correction-range-round-to-int --max-position-embeddings 131072 \
    --num-experts 32 --moe-router-topk 4 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.001 \
    --hidden-dropout 0 --attention-dropout 0 \
    --seq-length 4096 --tokenizer-type HuggingFaceTokenizer --split 998,1,1 \
    --micro-batch-size 1 --global-batch-size 1024 --train-iters 240000 --lr-warmup-iters 2000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 --save-interval 250 "$@"
