"""docs/tutorial.md runs as it is written, and shows what it says."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from examples.demo import free_port
from tests.support.commands import REPOSITORY, run

pytestmark = pytest.mark.slow


def test_the_tutorial(tmp_path):
    programs = Path(sys.executable).parent
    path = os.pathsep.join([str(programs), str(programs.parent / "harness/bin"), os.environ["PATH"]])
    if not shutil.which("lm_eval", path=path):
        pytest.skip("lm-evaluation-harness is not installed; `make test-all` installs it")
    blocks = re.findall(r"^```bash\n(.*?)^```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
    environment = {"PATH": path, "OMP_NUM_THREADS": "1", "PET_MASTER_PORT": str(free_port())}
    for block in blocks:
        result = run("bash", "-euc", block, cwd=tmp_path, HF_HOME=str(tmp_path / "cache"), **environment)
        assert result.returncode == 0, f"{block}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"

    bits = {
        file.stem: {each["name"]: each["bits_per_byte"] for each in json.loads(file.read_text())["sets"]}
        for file in (tmp_path / "scores").iterdir()
    }
    assert all(bits["general"][name] < bits["stable"][name] for name in ("prose", "docs", "code"))
    assert bits["coder"]["code"] < bits["general"]["code"]
    assert bits["coder"]["prose"] > bits["general"]["prose"]
    (results,) = (tmp_path / "results").rglob("results_*.json")
    assert json.loads(results.read_text())["results"]["word_order"]["acc,none"] > 0.8
