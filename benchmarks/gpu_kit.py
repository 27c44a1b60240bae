"""Gather what a GPU machine with no network lacks, for `make gpu` to find there.

That machine has Python 3.12 on x86-64 Linux with torch 2.11, torchaudio, torchvision, Triton,
transformers, timm, numba, Arrow, pandas, scikit-learn, TensorBoard, peft, matplotlib, pytest and
pytest-xdist; and for the peers h5py, lazy-loader, msgpack, requests and tiktoken. The kit gets the
other wheels that we and the peers need, and the esc30 recordings.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
KIT = ROOT / "gpu-kit"
OPEN_CLIP, LAION_CLAP = "open-clip-torch==4.3.0", "laion-clap==1.1.7"
WHEELS = [
    *("av", "soxr", "braceexpand", "docstring-parser", "annotated-types", "typing-inspection"),
    # Each pydantic needs one very release of its core.
    *("pydantic==2.12.5", "pydantic-core==2.41.5"),
    *("webdataset==0.2.86", "openpyxl", "et-xmlfile", OPEN_CLIP, "ftfy", "wcwidth"),
    *(LAION_CLAP, "torchlibrosa", "librosa", "soundfile", "cffi", "pycparser", "pooch"),
    *("decorator", "platformdirs", "audioread"),
]
# These have no wheels, and hold nothing but Python.
SOURCES = ["wget", "progressbar"]
GLIBC_VERSIONS = ("2_28", "2_27", "2_17")
MAX_BYTES = 60 << 20


def recordings() -> Path:
    """The folder with esc30/: the kit's, or else the one that the tests use."""
    beside = ROOT.parent / "shared" / "data"
    usual = KIT / "data" if (KIT / "data").is_dir() else beside
    return Path(os.environ.get("OPEN_CLAP_TEST_DATA", usual)).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    shutil.rmtree(KIT, ignore_errors=True)
    if not (esc30 := recordings() / "esc30").is_dir():
        parser.error(f"there is no {esc30}: set OPEN_CLAP_TEST_DATA to the folder that has it")
    shutil.copytree(esc30, KIT / "data" / "esc30")
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], str(KIT / "wheels")
    platforms = [f"--platform=manylinux_{version}_x86_64" for version in GLIBC_VERSIONS]
    target = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux2014_x86_64"]
    download = ["download", "--no-deps", "--dest", wheels, *target, *platforms, *WHEELS]
    subprocess.run([*pip, *download], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", wheels, *SOURCES], check=True)
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file())
    print(f"{KIT} holds {size / 2**20:.1f} MiB. Copy it with the checkout, and run `make gpu`.")
    if size > MAX_BYTES:
        sys.exit(f"That is more than the {MAX_BYTES >> 20} MiB that it is meant to fit.")


if __name__ == "__main__":
    main()
