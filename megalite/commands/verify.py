"""`megalite verify [SCRIPT] --world-size N FLAGS`"""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import megalite
from megalite import launcher_env
from megalite.cluster.env import adopt_launcher
from megalite.commands.pretrain import pretrain
from megalite.config.flags import FlagParser, split_arguments
from megalite.errors import UserError


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith(("-", "@")):
        pretrain(argv=[*argv, "--verify-layout"])
    else:
        _verify_script(Path(argv[0]), argv[1:])


def _verify_script(script: Path, flags: Sequence[str]) -> None:
    """Run the script with a `megalite.pretrain` that verifies, even if the script makes up its own command line."""
    if not script.is_file():
        raise UserError(f"{script} is neither a flag nor a script")
    world_size = [word for each in split_arguments(flags) if each.name == "--world-size" for word in each.words]
    verified = False

    def verify(*, argv: Sequence[str] | None = None, **functions: Any) -> None:
        nonlocal verified
        argv = sys.argv[1:] if argv is None else argv
        script_flags = FlagParser(str(script), "", [], functions.get("extra_flags")).script_names
        if "--verify-layout" in script_flags:
            raise UserError(f"{script} has its own --verify-layout, which overrides megalite's; rename the script's")
        adopt_launcher(argv)
        if "--world-size" in script_flags and not launcher_env.world_size(default=0):
            raise UserError(
                f"{script} has its own --world-size, which overrides megalite's; rename the script's, or use torchrun"
            )
        pretrain(argv=[*argv, "--verify-layout", *world_size], **functions)
        verified = True

    sys.argv = [str(script), *flags]
    sys.path.insert(0, str(script.resolve().parent))
    vars(megalite)["pretrain"] = verify
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        del vars(megalite)["pretrain"]
    if not verified:
        raise UserError(f"{script} did not call megalite.pretrain, so nothing was verified")
