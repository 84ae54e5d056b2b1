"""Run Python with these arguments, on the machine's CUDA build of torch if it has one that megalite supports.

A container brings torch, apex and flash-attn, which the .venv of `make demo` would hide. So .venv only supplies the
packages that the container lacks. This file needs nothing but the standard library.
"""

import os
import subprocess
import sys
from pathlib import Path

_PROBE = """
import sys, torch
assert sys.version_info >= (3, 11), "its Python is older than 3.11"
assert torch.__version__ >= "2.11.0.dev0", f"its torch {torch.__version__} is older than 2.11"
assert torch.backends.cuda.is_built(), "its torch has no CUDA"
print(*filter(None, sys.path), sep=":")
"""


def main() -> None:
    venv = Path(".venv").resolve()
    # A virtual environment's python is a link to the one that made it.
    python = os.path.realpath(sys.executable) if Path(sys.prefix).resolve() == venv else sys.executable
    probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode == 0:
        venv_packages = venv / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        os.environ["PYTHONPATH"] = f"{probe.stdout.splitlines()[-1]}:{venv_packages}"
    elif (venv / "bin/python").exists():
        reason = probe.stderr.strip().rpartition("\n")[2]
        print(f"Using .venv, and not {python}: {reason}", flush=True)
        python = str(venv / "bin/python")
    os.execv(python, [python, *sys.argv[1:]])


if __name__ == "__main__":
    main()
