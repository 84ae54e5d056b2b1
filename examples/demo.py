"""From text to a sample in about three minutes on two cores: python examples/demo.py [--steps N] [--folder DIR]

The text is Python's own language reference and the docstrings of its standard library.
"""

import argparse
import ast
import contextlib
import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece

REPOSITORY = Path(__file__).resolve().parent.parent
TOKENIZER = "--tokenizer-type SentencePieceTokenizer --tokenizer-model tokenizer.model"


def documents() -> Iterator[str]:
    for topic in topics.values():
        yield from topic.split("\n\n")
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
            nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
            yield from filter(None, map(ast.get_docstring, nodes))


def run(command: str, folder: Path) -> None:
    words = shlex.split(command)
    print(f"\n$ python {shlex.join(words)}", flush=True)
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if status := subprocess.run([sys.executable, *words], cwd=folder, env=environment).returncode:
        sys.exit(status)


def free_port() -> int:
    """Return a port below the ephemeral range, so that another job's gloo cannot take it before torchrun does."""
    for port in random.sample(range(10000, 20000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    sys.exit("found no free port on 127.0.0.1")


def prepare_data(folder: Path) -> None:
    texts = sorted({" ".join(text.split()) for text in documents() if len(text.split()) >= 12})
    random.Random(0).shuffle(texts)  # splits are contiguous
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    print(f"Training a tokenizer on {len(texts):,} documents, in {folder}", flush=True)
    with open(folder / "tokenizer.model", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, model_type="bpe", vocab_size=2048, minloglevel=2
        )
    run(f"-m megalite preprocess --input text.jsonl --output-prefix python --append-eod {TOKENIZER}", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="0 only prepares the data, for the other examples")
    parser.add_argument("--folder", type=Path, default=REPOSITORY / "demo")
    args = parser.parse_args()
    folder, steps = args.folder, args.steps
    prepare_data(folder)
    if not steps:
        return
    shutil.rmtree(folder / "demo-checkpoints", ignore_errors=True)
    # Compiling would take a third of the time that the demo has.
    run(
        f"""-m torch.distributed.run --nproc-per-node 4 --master-addr 127.0.0.1 --master-port {free_port()}
        -m megalite pretrain --pipeline-model-parallel-size 2 --use-distributed-optimizer --no-compile
        --num-layers 3 --hidden-size 128 --num-attention-heads 4 --seq-length 64
        --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
        --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 6 --global-batch-size 24 --train-iters {steps}
        --lr 4e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.1 --adam-beta2 0.95
        --data-path python_text_document --split 96,2,2 {TOKENIZER}
        --log-interval 50 --eval-interval 300 --eval-iters 4 --save demo-checkpoints""",
        folder,
    )
    for prompt in ("Return the", "If the file", "This class"):
        run(f"-m megalite generate --load demo-checkpoints --prompt '{prompt}' --temperature 0.7 --top-k 20", folder)


if __name__ == "__main__":
    main()
