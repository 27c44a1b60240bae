"""Which code made a run or a result."""

import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import open_clap


def versions() -> dict[str, str | None]:
    checkout = Path(open_clap.__file__).parent.parent
    commit = None
    if (checkout / ".git").exists() and shutil.which("git"):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(
            describe, cwd=checkout, capture_output=True, text=True
        ).stdout.strip()
    return {
        "git_commit": commit or None,
        "open_clap": open_clap.__version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "transformers", "numpy")},
    }
