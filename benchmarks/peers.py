"""Install a peer from PyPI into an environment of its own, where its packages clash with none."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ENVIRONMENTS = Path.home() / ".cache" / "open_clap" / "peers"


def peer_python(name: str, *requirements: str) -> Path:
    """Return the interpreter of an environment that has the peer, and our version of torch."""
    folder = ENVIRONMENTS / name
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    same = [
        f"{package}=={version(package).partition('+')[0]}" for package in ("torch", "torchaudio")
    ]
    print(f"Installing {name} in {folder}", file=sys.stderr)
    install = [str(python), "-m", "pip", "install", "--quiet", *same, *requirements]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return python
