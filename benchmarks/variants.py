"""What the block variants cost the host, on the null GPU: .venv-cuda/bin/python -m benchmarks.variants

Each is Llama 3 8B's block with further flags. Launches are those of one block and microbatch. Host time is that of a
whole step of eight layers, with all variants taking turns.
"""

import argparse
import statistics

from benchmarks import null_steps
from benchmarks.gpu_cases import all_cases
from benchmarks.turns import Side
from benchmarks.workloads import megalite
from megalite.errors import reported_errors

_WINDOWS = "--window-size 1023,0 --window-attn-skip-freq 4"
VARIANTS = {
    "llama": "",
    "granite": "--embedding-multiplier 12 --attention-multiplier 0.01 --residual-multiplier 0.2 --logit-multiplier 0.1",
    "qk-norm": "--qk-layernorm",
    "sandwich": "--norm-placement sandwich",
    "olmo3": f"--norm-placement post --qk-layernorm --qk-layernorm-across-heads --z-loss-weight 1e-5 {_WINDOWS}",
    "gemma3": f"--norm-placement sandwich --qk-layernorm --apply-layernorm-1p --final-logit-softcapping 30 {_WINDOWS}",
    "sinks": f"--softmax-type learnable --activation-func-clamp-value 7 --glu-linear-offset 1 {_WINDOWS}",
    "output-gate": "--attention-output-gate",
    "fp32-residual": "--fp32-residual-connection",
    "latent": "--multi-latent-attention --num-query-groups 32 --kv-lora-rank 512 --qk-layernorm",
    "latent-q": "--multi-latent-attention --num-query-groups 32 --kv-lora-rank 512 --qk-layernorm --q-lora-rank 1536",
}


def block_launches(name: str) -> int:
    return null_steps.block_launches(Side(megalite, VARIANTS[name]), all_cases()["llama-8-layers"].workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each")
    args = parser.parse_args()
    names = dict.fromkeys(["llama", *args.variants])
    sides = {name: Side(megalite, VARIANTS[name]) for name in names}
    measured = null_steps.measure(sides, all_cases()["llama-8-layers"].workload, args.rounds)
    launches = {name: block_launches(name) for name in names}
    print(f"{'':<16}{'block launches':>16}{'over llama':>12}{'host ms':>10}{'over llama':>12}")
    for name in names:
        seconds = measured[name].host_seconds
        ratio = statistics.median(a / b for a, b in zip(seconds, measured["llama"].host_seconds, strict=True))
        counts = f"{launches[name]:>16}{launches[name] / launches['llama']:>11.2f}x"
        print(f"{name:<16}{counts}{1000 * statistics.median(seconds):>10.1f}{ratio:>11.2f}x")


if __name__ == "__main__":
    with reported_errors():
        main()
