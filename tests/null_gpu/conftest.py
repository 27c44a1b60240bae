import json
import os
import subprocess
import sys
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.conftest import absent
from tests.support.ranks import Server, spawn

# Read before the tests move the user's cache, since the library and Triton's kernels take a while.
CACHE = os.environ.get("NULL_GPU_CACHE") or (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "null_gpu"
)
CARDS = {"H100": "9.0", "A100": "8.0", "T4": "7.5", "V100": "7.0"}


class Counted(NamedTuple):
    stdout: str
    stderr: str
    steps: list
    """For each rank, what each step added to the counters until the next one began."""
    totals: list
    """For each rank."""

    def launches(self):
        """The most in any step but the first."""
        return max(s["kernels"] + s["graph_launches"] for some in self.steps for s in some[1:])

    def after_warm_up(self, counter):
        return sum(step[counter] for some in self.steps for step in some[1:])


def server_under(*options):
    """Make a process to fork ranks from, in the environment that `run` sets up."""
    printing = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    env = os.environ | {"NULL_GPU_CACHE": str(CACHE)}
    # A pool of compilers takes longer to start, and to end, than these models take to compile.
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    command = [Path(__file__).with_name("run"), *options, *printing]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        absent(f"needs the null GPU: {result.stderr.strip()}")
    found = json.loads(result.stdout)
    return Server({name: found[name] for name in found if found[name] != os.environ.get(name)})


@pytest.fixture(scope="session")
def null_server():
    return server_under()


@pytest.fixture(scope="session")
def computing_server():
    return server_under("--compute")


@pytest.fixture
def on_null_gpu(null_server, tmp_path):
    """Run a command, and check that each rank kept to its own device."""
    numbers = count()

    def run(arguments, processes=1, command="training.main", card="H100", status=0, **env):
        (folder := tmp_path / f"counts-{next(numbers)}").mkdir()
        env |= {"COMMAND": command, "COUNTS": folder, "NULL_GPU_CAPABILITY": CARDS[card]}
        env = {name: str(value) for name, value in {"NULL_GPU_COUNT": 2, **env}.items()}
        result = spawn(arguments, processes, "tests.null_gpu.counted", status, env, null_server)
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(processes)]
        totals = [marks[-1] for marks in ranks]
        assert [total["devices"] for total in totals] == [[rank] for rank in range(processes)]
        assert "FAULT" in env or not any(total["illegal"] for total in totals), result.stderr
        steps = [
            [{key: b[key] - a[key] for key in a if key != "devices"} for a, b in pairwise(marks)]
            for marks in (marks[:-1] for marks in ranks)
        ]
        return Counted(result.stdout, result.stderr, steps, totals)

    return run
