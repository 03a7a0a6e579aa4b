"""maturin's build backend, with the commands added: maturin builds a module or programs, not both.

A wheel's data is installed under the environment's prefix, which gives the launcher the layout that
`cargo xtask install` does. It is the program itself, so no Python starts before each rank.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

# As in pyproject.toml.
DATA = Path("target/wheel-data")


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    _stage_commands()
    return str(maturin.build_wheel(*arguments, **keywords))


def build_sdist(*arguments: Any, **keywords: Any) -> str:
    DATA.mkdir(parents=True, exist_ok=True)  # maturin looks for it, and packs none of it.
    return str(maturin.build_sdist(*arguments, **keywords))


def _stage_commands() -> None:
    if not shutil.which("cargo"):
        raise SystemExit("error: building mrcache needs Rust (https://rustup.rs); a wheel does not")
    shutil.rmtree(DATA, ignore_errors=True)
    install = ["cargo", "xtask", "install", "--commands-only", "--prefix", str(DATA / "data")]
    subprocess.run(install, check=True, env=os.environ | {"DESTDIR": ""})
    (DATA / "data/bin").rename(DATA / "scripts")
