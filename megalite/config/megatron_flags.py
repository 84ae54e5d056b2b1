"""Compatibility with Megatron-LM's command lines.

megatron_flags.toml lists the flags that have no field here: each has no effect, is refused, or is another spelling of
ours. `megatron_differences` says where the flags that are honoured still give another run (docs/migration.md).
"""

import dataclasses
import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from megalite.config.flags import METAVARS, Argument, Syntax, split_arguments
from megalite.config.job import Config


@dataclass(frozen=True)
class MegatronFlag:
    name: str
    syntax: Syntax
    harmless_values: tuple[str, ...] = ()  # with these, a refused flag is accepted and has no effect

    def passes(self, argument: Argument) -> bool:
        """Return whether every value that was given is harmless."""
        harmless = set(_normalize(self.harmless_values))
        return bool(harmless) and harmless.issuperset(_normalize(argument.values))


@dataclass(frozen=True)
class FlagGroup:
    """One [[no_effect]] or [[refused]] entry. The head of the TOML file explains the fields."""

    title: str
    reason: str
    flags: tuple[MegatronFlag, ...]
    options: tuple[MegatronFlag, ...]
    unless: tuple[MegatronFlag, ...]
    instead: str | None = None  # None for a group of no effect
    otherwise: str = ""
    stored: Literal["refuse", "warn", "ignore"] = "refuse"


class FlagTable:
    """The contents of megatron_flags.toml."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.groups = [_parse_group(entry) for entry in data["no_effect"] + data["refused"]]
        self.rows = {flag.name: (flag, group) for group in self.groups for flag in group.flags + group.options}
        self.spellings: dict[str, str] = data["spellings"]
        self.value_spellings: dict[str, str] = data["value_spellings"]
        self.forks = {name: advice for names, advice in data["forks"].items() for name in names.split()}
        self.values: dict[str, str] = {}  # advice, by "FLAG VALUE"
        for key, advice in data["values"].items():
            name, *values = key.split()
            self.values |= {f"{name} {value}": advice for value in values}
        self.stored_flags: dict[str, str] = data["stored"]["flags"]
        self.stored_harmless = {name for names in data["stored"]["harmless"].values() for name in names.split()}
        self.preprocess_no_effect: list[str] = data["preprocess"]["no_effect"].split()
        self.preprocess_refused: dict[str, str] = data["preprocess"]["refused"]


@functools.cache
def flag_table() -> FlagTable:
    return FlagTable(tomllib.loads(resources.files(__package__).joinpath("megatron_flags.toml").read_text("utf-8")))


def _parse_group(entry: dict[str, Any]) -> FlagGroup:
    parsed: dict[str, Any] = {key: tuple(_parse_flags(entry.get(key, ""))) for key in ("flags", "options", "unless")}
    return FlagGroup(**entry | parsed)


def _parse_flags(text: str) -> Iterator[MegatronFlag]:
    """Parse the table's notation, such as `--a --b N+ --c {x,y} --d [0]`."""
    kinds = {metavar: kind for kind, metavar in METAVARS.items()}
    for name, value, repeat in re.findall(r"(--\S+)(?: ([^-\s]\S*?)([+*]?)(?!\S))?", text):
        count: Any = repeat or 1
        listed = tuple(value[1:-1].split(","))
        if not value:
            yield MegatronFlag(name, Syntax())
        elif value.startswith("["):
            yield MegatronFlag(name, Syntax(count), harmless_values=listed)
        elif value.startswith("{"):
            yield MegatronFlag(name, Syntax(count, choices=listed))
        else:
            yield MegatronFlag(name, Syntax(count, kinds[value]))


def _normalize(words: Sequence[str]) -> Iterator[float | str]:
    """Turn the numbers among the words into floats, so that 1e4 equals 10000."""
    for word in words:
        try:
            yield float(word)
        except ValueError:
            yield word


@dataclass
class FilteredFlags:
    """A command line, after the table's flags have been taken out."""

    own: list[str] = dataclasses.field(default_factory=list)  # the words that are left for our parser
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)  # how start-up lists each flag of no effect
    problems: list[str] = dataclasses.field(default_factory=list)
    bad_values: dict[str, str] = dataclasses.field(default_factory=dict)  # the problem, by the name of a flag of ours


def filter_megatron_flags(argv: Sequence[str], ours: Collection[str], scripts: Collection[str] = ()) -> FilteredFlags:
    """Take the table's flags out of a training command. Our option strings and the script's win over the table."""
    table = flag_table()
    result = FilteredFlags()
    declared = {*ours, *scripts}
    arguments = _respell(split_arguments(argv), declared, scripts, result.problems)
    given = {argument.name: argument for argument in arguments if argument.name not in scripts}  # the last one counts
    refused = defaultdict(list)  # by reason
    for name, argument in given.items():
        if name in ours:
            if str(argument) in table.values:
                result.bad_values[name] = f"{argument} is not supported; {table.values[str(argument)]}"
        elif name in table.forks:
            refused[f"only forks of Megatron have that; {table.forks[name]}"].append(name)
        elif name in table.rows:
            flag, group = table.rows[name]
            try:
                flag.syntax.parse(argument)
            except ValueError as error:
                result.problems.append(str(error))
                continue
            shown = str(argument) if flag.harmless_values else name
            conflicts = [given[f.name] for f in group.unless if f.name in given and not f.passes(given[f.name])]
            if flag in group.options:
                result.ignored[name] = f"{name} (needs {group.flags[0].name})"
            elif conflicts:
                refused[group.otherwise].append(f"{name} with {' '.join(map(str, conflicts))}")
            elif group.instead is None or flag.passes(argument):
                result.ignored[name] = shown
            else:
                refused[f"{group.reason}; {group.instead}"].append(shown)
    for reason, names in refused.items():
        result.problems.append(f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} not supported: {reason}")
    taken_out = {*table.rows, *table.forks} - declared
    result.own = [word for argument in arguments if argument.name not in taken_out for word in argument.words]
    return result


def _respell(
    arguments: Sequence[Argument], declared: Collection[str], scripts: Collection[str], problems: list[str]
) -> list[Argument]:
    """Replace Megatron's other spellings by ours, and add to `problems` where two spellings of a flag disagree."""
    spellings = flag_table().spellings
    value_spellings = flag_table().value_spellings
    last = {argument.name: argument for argument in arguments}
    result = []
    for argument in arguments:
        if argument is last[argument.name] and argument.name not in scripts and str(argument) in value_spellings:
            result += split_arguments(value_spellings[str(argument)].split())
            continue
        if argument.name in declared or argument.name not in spellings:
            result.append(argument)
            continue
        for ours in split_arguments([*spellings[argument.name].split(), *argument.values]):
            other = last.get(ours.name, ours)
            agree = all(a == b for a, b in zip(_normalize(ours.values), _normalize(other.values), strict=False))
            if argument is last[argument.name] and not agree:
                problems.append(f"{argument} means {ours}, which contradicts {other}; drop one")
            result.append(ours)
    return result


def filter_preprocess_flags(argv: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the words of a preprocessing command that are ours, the flags of no effect, and the refusals."""
    no_effect = flag_table().preprocess_no_effect
    refused = flag_table().preprocess_refused
    arguments = split_arguments(argv)
    names = dict.fromkeys(argument.name for argument in arguments)
    ours = [word for argument in arguments if argument.name not in {*no_effect, *refused} for word in argument.words]
    refusals = [f"{name} is not supported: {refused[name]}" for name in names if name in refused]
    return ours, [name for name in names if name in no_effect], refusals


def megatron_differences(
    config: Config, *, vocab_size: int, pad_id: int | None, checkpoint_origin: str | None, resumed: bool
) -> Iterator[str]:
    """Yield a line for each way in which Megatron would make another run of these flags.

    `checkpoint_origin` names the program that wrote the checkpoint that the job starts from, if there is one.
    """
    model = config.model
    random = [] if checkpoint_origin else ["initial weights"]
    if model.hidden_dropout or model.attention_dropout:
        random.append("dropout masks")
    if random:
        yield f"{' and '.join(random)} are other random numbers, which no layout changes"
    if (config.data.eod_mask_loss or pad_id is not None) and "--calculate-per-token-loss" not in config.megatron_flags:
        yield "every counted token weighs the same, as with --calculate-per-token-loss, not every microbatch"
    if pad_id not in (None, 0):
        yield f"the model reads the pad token {pad_id} as it is, where Megatron replaces it by id 0"
    padding = -vocab_size % (model.make_vocab_size_divisible_by * config.parallel.tensor_model_parallel_size)
    if model.padded_vocab_size is None and padding:
        yield f"{padding} padding ids stay out of the softmax; --padded-vocab-size {vocab_size + padding} adds them"
    yield from _tokenizer_differences(config)
    yield from _model_differences(config)
    yield from _router_loss_differences(config)
    yield from _data_differences(config)
    if config.optimizer.uses_muon and config.parallel.tensor_model_parallel_size * config.expert_grid[1] > 1:
        yield "Muon orthogonalizes whole matrices, also with --muon-tp-mode blockwise, the default of Megatron 0.16"
    if config.compute.fp8_format:
        yield "FP8 scales are rounded to powers of two, so that they depend less on the layout"
    for name in config.optimizer.dithered_moments:
        beta = config.optimizer.bf16_moments[name]
        yield f"the bf16 {name} is rounded with a dither, because rounding to the nearest undoes a decay of {beta}"
    if config.checkpoint.finetune and resumed:
        yield "--finetune goes on from its own checkpoint in --save; to start again at step 0, save in another folder"
    if config.checkpoint.save and checkpoint_origin == "megatron":
        yield "checkpoints are saved in megalite's format, which Megatron cannot load"


def _tokenizer_differences(config: Config) -> Iterator[str]:
    tokenizer = config.tokenizer
    if tokenizer.tokenizer_type == "NullTokenizer" and tokenizer.null_tokenizer_eod_id is None:
        size = tokenizer.vocab_size or 1
        yield f"id {size} ends a document, as up to Megatron 0.17; later ones are --null-tokenizer-eod-id {size - 1}"
    if tokenizer.tokenizer_type == "SentencePieceTokenizer" and not tokenizer.legacy_tokenizer:
        yield "</s> ends a document, as since Megatron 0.15; for the <EOD> of earlier ones, give --legacy-tokenizer"
    if tokenizer.tokenizer_type == "Llama2Tokenizer" and not tokenizer.legacy_tokenizer:
        yield "no BOS begins a text, as since Megatron 0.15; for the BOS of earlier ones, give --legacy-tokenizer"


def _model_differences(config: Config) -> Iterator[str]:
    model = config.model
    legacy = "--use-legacy-models" in config.megatron_flags
    if model.positions == "rope" and model.use_rope_scaling and model.rope_scaling_factor != 8:
        yield "--rope-scaling-factor is honoured, where pretrain_gpt.py always uses 8; give 8 to keep Megatron's"
    if model.positions == "rope" and model.rotary_seq_len_interpolation_factor not in (None, 1) and not legacy:
        yield "--rotary-seq-len-interpolation-factor is honoured, as since Megatron 0.19; drop it to keep earlier ones'"
    yarn_flags = [name for name in config.given if name.startswith("yarn_")]
    if model.multi_latent_attention and model.uses_yarn and yarn_flags:
        yield "the --yarn-* flags hold for latent attention too; drop them to keep Megatron's"
    if model.swiglu and model.glu_linear_offset:
        yield "--glu-linear-offset is honoured, which Megatron's fused SwiGLU ignores"
    if legacy and "--onnx-safe" in config.megatron_flags and model.activation == "gelu_tanh":
        yield "--onnx-safe does not make GELU exact, as it does in the legacy model; --no-bias-gelu-fusion does"
    if "--use-transformer-engine-op-fuser" in config.megatron_flags and model.activation == "gelu":
        yield "GELU stays exact, where --use-transformer-engine-op-fuser makes it the tanh approximation"
    decays = config.optimizer.weight_decay or config.optimizer.weight_decay_incr_style != "constant"
    embeddings_decay = decays and config.params.settings("embedding.word_embeddings.weight").weight_decay is None
    if model.embedding_init_method_std is not None and embeddings_decay:
        yield (
            "the embeddings have weight decay, which --embedding-init-method-std turns off in Megatron 0.14 and 0.15; "
            "--no-weight-decay-params 'embedding.*' does that"
        )


def _router_loss_differences(config: Config) -> Iterator[str]:
    model = config.model
    ranks = config.parallel.tensor_model_parallel_size * config.parallel.context_parallel_size
    if (
        model.num_experts
        and model.router_losses
        and ranks > 1
        and "--calculate-per-token-loss" in config.megatron_flags
    ):
        equivalent = []
        if any(model.moe_aux_loss_coeff):
            equivalent += ["--moe-aux-loss-coeff", *(f"{weight / ranks:g}" for weight in model.moe_aux_loss_coeff)]
        if model.moe_z_loss_coeff:
            equivalent += ["--moe-z-loss-coeff", f"{model.moe_z_loss_coeff / ranks:g}"]
        yield (
            f"the routers' losses have their full weight, which --calculate-per-token-loss divides by TP x CP = "
            f"{ranks} in Megatron 0.12 to 0.18; to keep that, give {' '.join(equivalent)}"
        )


def _data_differences(config: Config) -> Iterator[str]:
    data = config.data
    if data.reset_attention_mask and "--no-create-attention-mask-in-dataloader" in config.megatron_flags:
        yield "--reset-attention-mask holds beside --no-create-attention-mask-in-dataloader; drop it to keep Megatron's"
    elif data.reset_attention_mask:
        yield "--reset-attention-mask holds on flash and fused attention too"
    elif data.reset_position_ids and config.model.positions == "rope":
        yield "--reset-position-ids also restarts rotary positions; drop it to keep Megatron's"
    if config.fim.fim_data:
        yield "--fim-data draws other random numbers, which no layout or resume changes, and its padding has no loss"
    if config.run.full_validation:
        yield "--full-validation joins the documents in their stored order, and also scores the last, partial sample"
    if config.run.rampup_batch_size:
        yield "--rampup-batch-size is honoured, as up to Megatron 0.17"
    if config.run.step_batch_size_schedule is not None and config.run.global_batch_size is None:
        yield from _batch_size_schedule_differences(config)
    if data.dataloader_type == "cyclic" and "--eval-micro-batch-size" in config.megatron_flags:
        yield "the cyclic loader orders validation samples by --micro-batch-size, not by --eval-micro-batch-size"


def _batch_size_schedule_differences(config: Config) -> Iterator[str]:
    """With --step-batch-size-schedule, Megatron converts iterations to samples at one microbatch per DP rank."""
    run = config.run
    schedule = config.schedule
    ours = config.global_batch_size
    theirs = run.micro_batch_size * config.data_parallel_size
    iterations = {
        "--lr-warmup-samples": schedule.lr_warmup_iters,
        "--lr-decay-samples": None if schedule.lr_decay_samples else schedule.lr_decay_iters or run.train_iters,
        "--lr-wsd-decay-samples": schedule.lr_wsd_decay_iters,
    }
    equivalent = [f"{name} {count * theirs}" for name, count in iterations.items() if count]
    if ours != theirs and equivalent:
        yield (
            f"with --step-batch-size-schedule the learning rate and the data are laid out for {ours} samples an "
            f"iteration, not {theirs}; for Megatron's rates, give {' '.join(equivalent)} and no --lr-*-iters"
        )
    if ours != theirs and run.eval_iters > 0 and not run.eval_global_batch_size:
        nearest = max(1, round(run.eval_iters * theirs / ours))
        yield (
            f"with --step-batch-size-schedule an evaluation takes {ours} samples an iteration, not {theirs}; "
            f"the nearest to Megatron's is --eval-iters {nearest}"
        )
    if run.train_samples and config.batch_sizes.samples_after(config.train_iters) < run.train_samples:
        rounded_up = config.batch_sizes.samples_after(config.train_iters + 1)
        yield (
            "with --step-batch-size-schedule --train-samples is rounded down to whole steps, not up; "
            f"--train-samples {rounded_up} adds Megatron's last step"
        )
