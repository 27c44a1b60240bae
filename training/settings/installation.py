"""What is installed: the files that ship with the package, and the versions that a run records."""

import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import open_clap

# ---- The folders of configs and job scripts that come with the package.


def shipped_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, a checkout beside it.
    return package / name if (package / name).is_dir() else package.parent / name


# ---- Which code made a run or a result.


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
