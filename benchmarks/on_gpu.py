"""Run the GPU tests, a real training run and the benchmarks, in that order, within ten minutes.

Each part writes its own log as it goes, and its last line is added to `results.jsonl` as soon as it
ends. A failure does not stop the later parts. With a kit from `make gpu-kit`, nothing is fetched.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.gpu_kit import KIT, ROOT, recordings


class Part(NamedTuple):
    arguments: str
    """To Python."""
    share: int
    """Of the time. What a part does not use is passed on."""
    meanwhile: str = ""
    """Fills the compilers' caches on spare cores, and has until the next part that is timed."""
    is_timed: bool = False


# Named, since other files import packages that a GPU machine may lack.
TESTS = (
    "tests/training/test_gpu.py tests/training/speed tests/open_clap/kernels "
    "tests/training/checkpoint/test_host_copy.py tests/open_clap/test_detection.py"
)
PARTS = {
    "tests": Part(
        "-m pytest -m gpu --numprocesses {processes} -v --tb=short --show-capture=no " + TESTS,
        share=16,
        meanwhile="-m benchmarks.contender open_clip {open_clip} --flags=--compile",
    ),
    "learn": Part(
        "-m benchmarks.learn {data}", 10, meanwhile="-m benchmarks.contender open_clap {python}"
    ),
    "train_step": Part(
        "-m benchmarks.train_step --rounds 3 --warm --open-clip-python {open_clip} "
        "--laion-python {laion}",
        share=22,
        is_timed=True,
    ),
    "whole_trainer": Part(
        "-m benchmarks.whole_trainer --rounds 3 --forms cached", share=11, is_timed=True
    ),
}
# Of a timed part's seconds, the most that it waits for a compiler.
PATIENCE = 0.25


def start(arguments: str, log: Path, stack: ExitStack) -> "subprocess.Popen[bytes]":
    """Start Python. It is ended, with its children, when `stack` closes."""
    with log.open("w") as file:
        command = [sys.executable, *shlex.split(arguments)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)

    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    stack.callback(end)
    return process


def wait(process: "subprocess.Popen[bytes]", until: float) -> str:
    """Return how it ended."""
    try:
        return "failed" if process.wait(max(0, until - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"


def unpack_kit(folder: str) -> None:
    """Install the kit's wheels for the parts alone, which are to reach for no network."""
    options = "--quiet --no-index --no-deps --no-compile --no-cache-dir --root-user-action=ignore"
    install = [sys.executable, "-m", "pip", "install", *options.split(), "--target", folder]
    subprocess.run([*install, *map(str, (KIT / "wheels").glob("*.whl"))], check=True)
    paths = filter(None, [str(ROOT), folder, os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), HF_HUB_OFFLINE="1")


def run_parts(names: list[str], values: dict[str, object], output: Path, end: float) -> bool:
    """Return whether all passed."""
    quoted = {name: shlex.quote(str(value)) for name, value in values.items()}
    compilers: list[subprocess.Popen[bytes]] = []
    endings = set()
    with ExitStack() as background:
        for place, name in enumerate(names):
            part, log, started = PARTS[name], output / f"{name}.log", time.monotonic()
            seconds = (end - started) * part.share / sum(PARTS[one].share for one in names[place:])
            if part.is_timed:
                for compiler in compilers:
                    wait(compiler, started + PATIENCE * seconds)
                background.close()
            elif "train_step" in names:
                arguments = part.meanwhile.format(**quoted)
                compilers.append(start(arguments, output / f"{name}-meanwhile.log", background))
            with ExitStack() as stack:
                ending = wait(start(part.arguments.format(**quoted), log, stack), started + seconds)
            last = "".join(log.read_text(errors="replace").splitlines()[-1:])
            result = {"part": name, "ending": ending, "seconds": round(time.monotonic() - started)}
            line = json.dumps({**result, "last_line": last})
            with (output / "results.jsonl").open("a") as file:
                print(line, file=file)
            print(line, flush=True)
            endings.add(ending)
    return endings == {"passed"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("logs/gpu"), help="gets the logs")
    parser.add_argument("--seconds", type=float, default=580, help="for all the parts")
    flags, started = parser.parse_args(), time.monotonic()
    if subprocess.run([sys.executable, "-c", "import torch; torch.ones(1).cuda()"]).returncode:
        parser.error("PyTorch cannot use a GPU")

    values: dict[str, object] = dict.fromkeys(["python", "open_clip", "laion"], sys.executable)
    values |= {"data": recordings(), "processes": max(1, min(8, (os.cpu_count() or 1) // 2))}
    os.environ["PYTHONUNBUFFERED"] = "1"
    flags.output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as packages:
        if KIT.is_dir():
            unpack_kit(packages)
        elif "train_step" in flags.parts:
            from benchmarks.peers import laion_python, open_clip_python

            values |= {"open_clip": open_clip_python(), "laion": laion_python()}
            started = time.monotonic()
        passed = run_parts(flags.parts, values, flags.output, started + flags.seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
