"""Checks that a refactoring changed no bit: the same jobs must log the same losses and write the same checkpoints.

    python -m benchmarks.same_bits --record before.json     # on the commit to compare with
    python -m benchmarks.same_bits --compare before.json    # after the change

Bits depend on the CPU and on torch's build, so both runs need the same machine. Only the command line is used.
"""

import argparse
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

COMMON = """
    --num-layers 4 --hidden-size 24 --ffn-hidden-size 40 --num-attention-heads 4 --seq-length 12
    --max-position-embeddings 12 --tokenizer-type NullTokenizer --vocab-size 96 --make-vocab-size-divisible-by 1
    --data-path 0.3 a_text_document 0.7 b_text_document --split 80,10,10 --eod-mask-loss
    --micro-batch-size 2 --global-batch-size 16 --train-iters 4 --eval-iters 1 --eval-interval 2 --log-interval 1
    --lr 0.01 --lr-decay-style cosine --lr-warmup-iters 1 --weight-decay 0.1 --clip-grad 0.3 --seed 7
    --hidden-dropout 0.2 --attention-dropout 0.3 --log-num-zeros-in-grad --log-params-norm
    --save checkpoints --load checkpoints --save-interval 2
"""
LLAMA = """
    --group-query-attention --num-query-groups 2 --swiglu --normalization RMSNorm --position-embedding-type rope
    --use-rope-scaling --disable-bias-linear --untie-embeddings-and-output-weights --qk-layernorm
    --reset-position-ids --reset-attention-mask
"""
MOE = """
    --num-experts 4 --moe-ffn-hidden-size 8 --moe-layer-freq 2 --moe-z-loss-coeff 0.3
    --moe-router-load-balancing-type aux_loss seq_aux_loss --moe-aux-loss-coeff 1 0.7
    --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate
"""
SIGMOID_MOE = """
    --num-experts 8 --moe-ffn-hidden-size 8 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 4 --moe-aux-loss-coeff 0.1
"""
TP2 = "--tensor-model-parallel-size 2"
PP2 = "--pipeline-model-parallel-size 2"
EAGER = "--no-compile"

# Each job's ranks and flags.
JOBS = {
    "gpt2": (1, EAGER),
    "gpt2-compiled-bf16": (1, "--bf16"),
    "llama-moe-compiled": (1, f"{LLAMA} {MOE} --window-size 4,0 --window-attn-skip-freq 2"),
    "fp16-sgd-cyclic": (2, f"{EAGER} --fp16 --optimizer sgd --decoupled-lr 0.02 --dataloader-type cyclic"),
    "tp-recompute": (2, f"{EAGER} {TP2} --fp64 --recompute-granularity full --apply-layernorm-1p --squared-relu"),
    "sp-overlap-mqa": (2, f"{EAGER} {LLAMA} --num-query-groups 1 {TP2} --sequence-parallel --tp-comm-overlap --bf16"),
    "2d": (4, f"{EAGER} --tensor-model-parallel-size 4 --tensor-parallel-mode 2d --qk-layernorm"),
    "tied-zero1": (4, f"{EAGER} {PP2} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --bf16"),
    "interleaved-zero2": (4, f"{EAGER} {LLAMA} {PP2} --pipeline-schedule interleaved --zero-stage 2"),
    "zb-v": (2, f"{EAGER} {PP2} --pipeline-schedule zb-v --recompute-activations --recompute-modules mlp"),
    "zb-h1-moe": (2, f"{EAGER} {MOE} {PP2} --pipeline-schedule zb-h1 --bf16"),
    "zero3-offload": (2, f"{EAGER} --zero-stage 3 --optimizer-cpu-offload --param-offload-fraction 0.5 --bf16"),
    "hsdp": (4, f"{EAGER} --zero-stage 3 --num-distributed-optimizer-instances 2 --async-save --no-fused-adam"),
    "cp": (2, f"{EAGER} {LLAMA} --context-parallel-size 2 --window-size 4,0 --rotary-interleaved"),
    "ep-etp": (4, f"{EAGER} {SIGMOID_MOE} {TP2} --sequence-parallel --expert-model-parallel-size 2 --zero-stage 1"),
}
LOGGED = re.compile(r"([a-z_ ]*(?:loss|norm|zeros|rate|load|experts|scale)(?: value)?): +([-+.\dE]+) ")


def run(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)}\n{result.stdout}{result.stderr}")
    return result.stdout


def write_corpora(folder: Path) -> None:
    generator = random.Random(0)
    for name in ("a", "b"):
        documents = [generator.choices(range(96), k=generator.randint(1, 20)) for _ in range(300)]
        lines = [json.dumps({"text": " ".join(map(str, document))}) for document in documents]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
        flags = f"--input {name}.jsonl --output-prefix {name} --tokenizer-type NullTokenizer --vocab-size 96"
        run(folder, "-m", "megalite", "preprocess", *flags.split(), "--append-eod", "--workers", "1")


def digest(path: Path) -> str:
    """A manifest holds a random run id, a checksum over that, and the paths of the corpora."""
    content = path.read_bytes()
    if path.name == "manifest.json":
        content = re.sub(rb'"checksum":\d+|"lineage":"\w*"', b"", content)
        content = content.replace(bytes(path.parents[2]), b"")
    return hashlib.sha256(content).hexdigest()


def record_job(ranks: int, flags: str) -> dict[str, object]:
    """Two steps, and then a resume for two more."""
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher += " --local-addr 127.0.0.1"
    command = [*(launcher.split() if ranks > 1 else []), str(ROOT / "pretrain_gpt.py"), *f"{COMMON} {flags}".split()]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        write_corpora(folder)
        log = run(folder, *command, "--exit-interval", "2") + run(folder, *command)
        files = sorted(folder.glob("checkpoints/iter_*/*"))
        record: dict[str, object] = {str(path.relative_to(folder)): digest(path) for path in files}
    record["log"] = [f"{field.strip()}: {value}" for field, value in LOGGED.findall(log)]
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--record", type=Path, help="write the results to this file")
    mode.add_argument("--compare", type=Path, help="compare the results with this file")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()

    if args.record:
        args.record.write_text(json.dumps({name: record_job(*JOBS[name]) for name in args.jobs}, indent=1))
        return
    recorded = json.loads(args.compare.read_text())
    changed_jobs = []
    for name in args.jobs:
        before, after = recorded[name], record_job(*JOBS[name])
        changed = sorted(key for key in before | after if before.get(key) != after.get(key))
        print(f"{name}: {'differs in ' + ', '.join(changed) if changed else 'same bits'}", flush=True)
        if changed:
            changed_jobs.append(name)
    if changed_jobs:
        sys.exit(f"{len(changed_jobs)} of {len(args.jobs)} jobs changed")


if __name__ == "__main__":
    main()
