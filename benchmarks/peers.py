"""Install a peer from PyPI into an environment of its own, where its packages clash with none."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu_kit import LAION_CLAP, OPEN_CLIP
from open_clap.io.cache import cache_folder

# Our trainer tunes glibc like this from inside, so the peer gets the same help.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Or on a GPU, transformers would fetch code from the Hub for the peers to run.
NO_HUB_KERNELS = {"USE_HUB_KERNELS": "0"}


def open_clip_python() -> Path:
    """With what its trainer and its audio loader need, and our version of transformers."""
    trainer = ("pandas", "soundfile", "webdataset<=0.2.86")
    transformers = f"transformers=={version('transformers')}"
    return peer_python("open_clip", OPEN_CLIP, transformers, *trainer)


def laion_python() -> Path:
    """It imports torchvision without asking for it."""
    transformers = f"transformers=={version('transformers')}"
    return peer_python("laion", LAION_CLAP, "torchvision", transformers)


def peer_python(name: str, *requirements: str) -> Path:
    """Return the interpreter of an environment that has the peer, and our version of torch."""
    folder = cache_folder("peers") / name
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    same = [f"torch=={version('torch').partition('+')[0]}", "torchaudio"]
    print(f"Installing {name} in {folder}", file=sys.stderr)
    install = [str(python), "-m", "pip", "install", "--quiet", *same, *requirements]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return python
