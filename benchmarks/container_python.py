"""Run Python with these arguments, on the machine's own CUDA build of torch if it has one.

A container brings torch, apex and flash-attn, which the .venv of `make demo` would hide. So .venv only supplies the
packages that the container lacks. This file needs nothing but the standard library.
"""

import os
import subprocess
import sys
from pathlib import Path

_PROBE = "import sys, torch; assert torch.backends.cuda.is_built(); print(*filter(None, sys.path), sep=':')"


def main() -> None:
    venv = Path(".venv").resolve()
    # A virtual environment's python is a link to the one that made it.
    python = os.path.realpath(sys.executable) if Path(sys.prefix).resolve() == venv else sys.executable
    probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode == 0:
        spare = venv / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        os.environ["PYTHONPATH"] = f"{probe.stdout.splitlines()[-1]}:{spare}"
    elif (venv / "bin/python").exists():
        python = str(venv / "bin/python")
    os.execv(python, [python, *sys.argv[1:]])


if __name__ == "__main__":
    main()
