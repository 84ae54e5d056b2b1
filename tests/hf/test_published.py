"""Published models, from the Hub."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.data import ROOT
from tests.support.hf import assert_close, convert, hf_logits, imported_logits, load_hf_model
from tests.support.jobs import PP2, TP2, TP3

pytestmark = pytest.mark.slow

TEXT = (
    "The lighthouse keeper climbed the 117 steps each evening, trimmed the wick, and wrote in his log: "
    "'Wind north-east, two ships sighted, nothing else to report.'\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n"
)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("openai-community/gpt2", [f"{TP2} {PP2}", TP3]),  # 12 heads
        ("HuggingFaceTB/SmolLM2-135M", [f"{TP3} {PP2}"]),  # 9 heads in 3 groups
    ],
)
def test_a_published_model_gives_the_logits_of_transformers_both_ways(tmp_path, name, layouts):
    import transformers

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub did not supply {name}: {str(error)[:200]}")
    tokens = np.array([ids])
    expected = hf_logits(model, tokens)

    command = [sys.executable, ROOT / "tools/convert_checkpoint.py", "--from-hf", name, "--save", tmp_path / "ckpt"]
    subprocess.run(command, check=True)
    for layout in layouts:
        assert_close(logits := imported_logits(tmp_path / "ckpt", layout, tokens), expected, 1e-3)

    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", "--max-shard-size", "200MB")
    assert_close(hf_logits(load_hf_model(tmp_path / "hf", dtype=torch.float32), tokens), logits, 1e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXT).input_ids == ids
