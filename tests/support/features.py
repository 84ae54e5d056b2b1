"""The features that must combine. The test matrix and the table in the docs both come from this list."""

import itertools
import random
from dataclasses import dataclass

from tests.support.jobs import BF16_MOMENTS, CP2, EP2, GRID, PP2, SP, TP2


@dataclass(frozen=True)
class Feature:
    name: str
    choice: str  # features of one choice are alternatives
    flags: str
    needs: tuple[str, ...] = ()  # one of these
    ranks: int = 1
    in_triples: bool = False


DATA = ("dp2", "dp3", "instances")
SHARDED = ("zero1", "zero2", "zero3")
FEATURES = [
    Feature("tp", "tensor", TP2, ranks=2),
    Feature("sp", "tensor", f"{TP2} {SP}", ranks=2),
    Feature("2d", "tensor", GRID, ranks=4),
    Feature("tp-overlap", "tensor overlap", "--tp-comm-overlap", ("sp",)),
    Feature("pp", "pipeline", PP2, ranks=2, in_triples=True),
    Feature("interleaved", "schedule", "--pipeline-schedule interleaved", ("pp",)),
    Feature("zb-h1", "schedule", "--pipeline-schedule zb-h1", ("pp",)),
    Feature("zb-v", "schedule", "--pipeline-schedule zb-v", ("pp",)),
    Feature("cp", "context", CP2, ranks=2),
    Feature("experts", "experts", ""),
    Feature("ep", "experts", EP2, ("dp2", "instances")),
    Feature("dp2", "data", "", ranks=2),
    Feature("dp3", "data", "", ranks=3),
    Feature("instances", "data", "--num-distributed-optimizer-instances 2", SHARDED, ranks=4),
    Feature("zero1", "sharding", "--zero-stage 1", DATA, in_triples=True),
    Feature("zero2", "sharding", "--zero-stage 2", DATA, in_triples=True),
    Feature("zero3", "sharding", "--zero-stage 3", DATA, in_triples=True),
    Feature("partly-sharded", "partial sharding", "--shard-param-fraction 0.6", ("zero3",)),
    Feature("kept", "keeping", "--keep-gathered-params", ("zero3",)),
    Feature("host-optimizer", "optimizer offload", "--optimizer-cpu-offload --optimizer-offload-fraction 0.7"),
    Feature("host-weights", "weight offload", "--param-offload-fraction 0.5", ("zero3",)),
    Feature("blocking-reduce", "reduction overlap", "--no-overlap-grad-reduce"),
    Feature("blocking-gather", "gather overlap", "--no-overlap-param-gather", SHARDED),
    Feature("tied", "embedding", "", in_triples=True),
    Feature("untied", "embedding", "--untie-embeddings-and-output-weights"),
    Feature("selective", "recomputation", "--recompute-activations --recompute-modules mlp"),
    Feature("full", "recomputation", "--recompute-granularity full"),
    Feature("loss-scale", "loss scale", ""),
    Feature("sgd", "optimizer", "--optimizer sgd"),
    Feature("muon", "optimizer", ""),
    Feature("bf16-moments", "moments", BF16_MOMENTS),
    Feature("llama", "model", ""),
    Feature("gemma", "block", ""),
    Feature("olmo", "block", ""),
    Feature("gpt-oss", "block", ""),
    Feature("mla", "block", ""),
    Feature("mtp", "prediction", ""),
    Feature("mup", "parametrization", ""),
    Feature("reshard", "checkpoint", ""),
]
IN_WORDS = {
    "dp2": "2 DP ranks",
    "dp3": "3 DP ranks",
    "experts": "experts on every rank, with all router losses",
    "tied": "the default embedding",
    "loss-scale": "the dynamic scale of `--fp16`",
    "llama": "Llama with grouped queries and packed documents, in place of GPT-2",
    "muon": "`--optimizer muon`",
    "gemma": "sandwich norms, gated GELU, an output gate, multipliers, a soft cap, and rotary settings by layer",
    "olmo": "post norms, a QK norm over all heads, a layer without positions, and the z-loss",
    "gpt-oss": "sinks, YaRN, and a clamped GELU",
    "mla": "`--multi-latent-attention`",
    "mtp": "`--mtp-num-layers 2`",
    "mup": "`--use-mup`",
    "reshard": "a save, a step in one process, and a load",
}

BY_NAME = {feature.name: feature for feature in FEATURES}
CHOICES = {
    choice: [feature.name for feature in FEATURES if feature.choice == choice]
    for choice in dict.fromkeys(feature.choice for feature in FEATURES)
}


def is_valid(names):
    features = [BY_NAME[name] for name in names]
    no_alternatives = len({feature.choice for feature in features}) == len(features)
    fits = ranks_of(names) <= (16 if "cp" in names else 32)
    return (
        fits and no_alternatives and all(not feature.needs or set(feature.needs) & set(names) for feature in features)
    )


def is_possible(names):
    """With whatever they need added."""
    extras = itertools.product([None, *DATA], [None, *SHARDED], [None, "pp"], [None, "sp"])
    return any(is_valid({*names, *filter(None, extra)}) for extra in extras)


def required_combinations():
    """Every pair, and every triple with tying, a pipeline or a sharded optimizer."""
    triples = (names for names in itertools.combinations(BY_NAME, 3) if any(BY_NAME[n].in_triples for n in names))
    return [names for names in (*triples, *itertools.combinations(BY_NAME, 2)) if is_possible(names)]


def ranks_of(names):
    count = 1
    for name in names:
        count *= BY_NAME[name].ranks
    return count


def matrix():
    """Few jobs that hold all required combinations between them. Each is a seeded draw, improved by hill climbing."""
    generator = random.Random(0)
    missing = dict.fromkeys(required_combinations())

    def covered(job):
        return [names for size in (2, 3) for names in itertools.combinations(job, size) if names in missing]

    def coverage_per_cost(job):
        return len(covered(job)) / (4 + ranks_of(job))

    jobs = []
    while missing:
        wanted = next(iter(missing))
        job = _redraw((), wanted, len(CHOICES), generator)
        for _ in range(100):
            job = max(job, _redraw(job, wanted, 2, generator), key=coverage_per_cost)
        jobs.append(job)
        for names in covered(job):
            del missing[names]
    return jobs


def _redraw(job, wanted, count, generator):
    """Return a valid job that has the `wanted` features, and `count` choices drawn anew."""
    while True:
        picks = {BY_NAME[name].choice: name for name in job}
        for choice in generator.sample(list(CHOICES), count):
            picks[choice] = generator.choice([*CHOICES[choice], None])
        picks["embedding"] = picks["embedding"] or "tied"
        picks |= {BY_NAME[name].choice: name for name in wanted}
        names = {name for name in picks.values() if name}
        names -= {name for name in names - set(wanted) if BY_NAME[name].needs and not names & {*BY_NAME[name].needs}}
        if is_valid(names):
            return tuple(name for name in BY_NAME if name in names)


def table():
    def words(name):
        return IN_WORDS.get(name) or f"`{BY_NAME[name].flags}`"

    rows = ["| Choice | Tested as | Needs |", "|---|---|---|"]
    for choice, names in CHOICES.items():
        needs = {
            DATA: "",
            SHARDED: "a ZeRO stage above 0",
            ("zero3",): "ZeRO stage 3",
            ("pp",): "a pipeline",
            ("sp",): "sequence parallelism",
        }
        needed = needs.get(BY_NAME[names[-1]].needs, "")
        if needed and not BY_NAME[names[0]].needs:
            needed = f"the last: {needed}"
        rows.append(f"| {choice.capitalize()} | {'<br>'.join(map(words, names))} | {needed} |")
    return "\n".join(rows)
