"""The `megalite` command. Each subcommand is a module here with a `main(argv)` function."""

import difflib
import importlib
import sys
from collections.abc import Sequence

from megalite import __version__
from megalite.errors import UserError, reported_errors

COMMANDS = {
    "pretrain": "train a GPT, alone or under torchrun",
    "verify": "check that a job's layout is the same run as one process",
    "plan": "rank the layouts that fit a cluster by their predicted step time",
    "preprocess": "tokenize JSON Lines, Parquet or text into .bin and .idx files",
    "merge": "join several .bin and .idx datasets into one",
    "index": "build a job's sample indices beforehand, from its own flags",
    "eval": "score a checkpoint on whole datasets: the loss and bits per byte",
    "generate": "sample text from a checkpoint",
    "inspect": "describe a dataset or a checkpoint, or show the text that a step trained on",
    "convert": "import a Hugging Face model, export a checkpoint as one, or average checkpoints",
    "doctor": "report versions, devices and kernels; under a launcher, find a slow node",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `megalite COMMAND FLAGS`, by default from `sys.argv`."""
    if argv is None:
        argv = sys.argv[1:]
    command, *flags = argv or ["--help"]
    with reported_errors():
        if command in COMMANDS:
            module = importlib.import_module(f"{__name__}.{command}")
            module.main(flags)
        elif command in ("-h", "--help"):
            print("usage: megalite COMMAND [FLAGS]\n")
            for name, purpose in COMMANDS.items():
                print(f"  {name:<12}{purpose}")
            print("\n`megalite COMMAND --help` lists a command's flags.")
        elif command == "--version":
            print(f"megalite {__version__}")
        else:
            close = difflib.get_close_matches(command, COMMANDS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(COMMANDS)}"
            raise UserError(f"unknown command {command!r}; {hint}")
