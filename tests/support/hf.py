"""Tiny models of both libraries with every tensor random, and each library's own logits."""

import copy
import functools
import json
import random
import zlib

import numpy as np
import sentencepiece
import torch

from megalite.checkpoint.resume import flags_from_checkpoint
from megalite.config.parsing import parse_job
from megalite.training.recipe import Recipe
from tests.support.data import failure, run
from tests.support.jobs import Job, set_weights
from tests.support.text import TEXTS

VOCAB, LENGTH = 101, 24
TOKENS = np.random.default_rng(0).integers(0, 90, (2, LENGTH))
RUN = "--micro-batch-size 1 --train-iters 2 --lr 0.01 --eval-iters 0 --no-compile"

GPT2_FLAGS = "--num-layers 3 --hidden-size 24 --num-attention-heads 6 --ffn-hidden-size 42 --norm-epsilon 0.02"
GPT2_FLAGS += " --max-position-embeddings 30"
LLAMA_FLAGS = f"""{GPT2_FLAGS} --group-query-attention --num-query-groups 2 --kv-channels 8 --swiglu
    --normalization RMSNorm --position-embedding-type rope --rotary-base 300"""
NO_BIAS, UNTIED = "--disable-bias-linear", "--untie-embeddings-and-output-weights"
NULL = f"--tokenizer-type NullTokenizer --vocab-size {VOCAB - 1}"

_random = random.Random(0)
WORDS = ["".join(_random.choices("etaoinshrdlu12", k=_random.randint(1, 7))) for _ in range(300)]
LINES = [" ".join(_random.choices(WORDS, k=12)) + "." for _ in range(200)]
SAMPLES = [*TEXTS, *LINES[:30], " ", "ﬁne Ａ", "a<sep>tea <sep> 1221", "theTea/\n/"]  # noqa: RUF001
LLAMA2 = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "normalization_rule_name": "identity"}
LLAMA2 |= {"remove_extra_whitespaces": False, "split_digits": True}


def random_values(name, shape, gain=1):
    """Large enough that a query looks at a few keys, and small enough that logits stay near 1."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith("weight") and len(shape) == 1:
        return gain + 0.3 * values
    sharp = any(part in name for part in ("qkv", "c_attn", "q_proj", "k_proj", "router", ".gate."))
    return values * (0.35 if sharp else 0.15)


def hf_model(kind, **settings):
    import transformers

    sizes = {"vocab_size": VOCAB, "bos_token_id": 3, "eos_token_id": 5}
    if kind == "gpt2":
        sizes |= {"n_layer": 3, "n_embd": 24, "n_head": 6, "n_inner": 42, "n_positions": 30, "layer_norm_epsilon": 0.02}
    else:
        sizes |= {"num_hidden_layers": 3, "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
        sizes |= {"intermediate_size": 42, "rms_norm_eps": 0.02, "rope_theta": 300.0, "max_position_embeddings": 30}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | settings))  # it fills in the rotary dicts
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    expert_biases = [(name, x) for name, x in model.named_buffers() if "e_score_correction_bias" in name]
    for name, parameter in [*model.named_parameters(), *expert_biases]:
        parameter.data.copy_(random_values(name, parameter.shape, gain=0 if kind == "gemma3_text" else 1))
    return model


def load_hf_model(folder, **options):
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def hf_logits(model, tokens=TOKENS):
    return model(torch.from_numpy(tokens)).logits


class _Rows:
    def __init__(self, tokens):
        self.rows = list(np.pad(tokens, ((0, 0), (0, 1))))  # the last id is only a label

    def __call__(self, setup, sizes):
        return self.rows * 2, None, None


class CommandLine(Job):
    """A job that may take its flags from its checkpoint."""

    @property
    def config(self):
        stored = flags_from_checkpoint if "--use-checkpoint-args" in self.flags else None
        return parse_job(self.argv, self.world_size, stored_flags=stored, own_data=self.recipe.dataset is not None)


def megalite_logits(flags, tokens=TOKENS, *, randomize_and_save=False):
    """From the trainer's own forward pass, in the layout of the flags."""
    sizes = f"--seq-length {tokens.shape[1]} --global-batch-size {len(tokens)}"
    job = CommandLine(f"{RUN} {sizes} {flags}", recipe=Recipe(dataset=_Rows(tokens)), strict=False)
    columns = [logits for logits in job.run(_logits_of_rank, randomize_and_save) if logits is not None]
    return torch.from_numpy(np.concatenate(columns, axis=-1))


def _logits_of_rank(mpu, job, randomize_and_save):
    session, logits = job.start(mpu, quiet=True), []
    if randomize_and_save:
        gain = 0 if job.config.model.apply_layernorm_1p else 1
        set_weights(session.trainer.store, functools.partial(random_values, gain=gain))
        session.save()
    head = session.trainer.objective.output_layer
    head.register_forward_pre_hook(lambda head, inputs: logits.append(head.logits(inputs[0])))
    session.trainer.evaluate([session.data.train.load(0)])
    session.close()
    return torch.stack(logits).float().cpu().numpy() if logits else None


def saved_run(folder, flags, tokenizer=NULL):
    """Save a checkpoint with random weights, and return its logits."""
    return megalite_logits(f"{flags} {tokenizer} --save {folder}", randomize_and_save=True)


def imported_logits(folder, layout="", tokens=TOKENS):
    return megalite_logits(f"--load {folder} --finetune --use-checkpoint-args {layout}", tokens)


def convert(*words):
    run("convert", *words)


def read(path):
    return json.loads(path.read_text())


def edit(path, drop=(), **changes):
    path.write_text(json.dumps({key: value for key, value in read(path).items() if key not in drop} | changes))


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype == torch.float32
    error = (actual - expected).abs().max().item()
    print(f"largest error {error:.1e}, of logits up to {expected.abs().max():.1f}")
    assert error <= tolerance


def assert_imports(tmp_path, model, *flags, layout=""):
    convert("--from-hf", tmp_path / "hf", "--save", tmp_path / "ckpt", *flags)
    assert_close(imported_logits(tmp_path / "ckpt", layout), hf_logits(model))


def refusal(tmp_path, capsys):
    message = failure(capsys, "convert", "--from-hf", tmp_path / "hf", "--save", tmp_path / "new" / "ckpt")
    assert not (tmp_path / "new").exists()
    return message


def auto_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def trained_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_prefix=folder / "sp", minloglevel=2, num_threads=1, **options
    )
    return str(folder / "sp.model")


def assert_same_ids(folder, tokenizer):
    auto = auto_tokenizer(folder)
    assert [auto(text).input_ids for text in SAMPLES] == [tokenizer.encode(text) for text in SAMPLES]
    assert auto.decode(tokenizer.encode(LINES[0]), skip_special_tokens=True) == LINES[0]
    assert (len(auto), auto.eos_token_id) == (tokenizer.vocab_size, tokenizer.eod)
    return auto
