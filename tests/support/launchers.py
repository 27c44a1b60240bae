"""Record what a real launcher tells its ranks, and replay that to ranks that start quickly."""

import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.conftest import absent
from tests.support.ranks import Job

# To files, since a launcher may mix its ranks' long lines.
SAVE_ENV = """
import json, os, sys
theirs = {k: v for k, v in os.environ.items() if k.startswith(("SLURM", "CUDA", "OMPI", "PMIX"))}
with open(f"{sys.argv[1]}/{os.getpid()}", "w") as file:
    json.dump(theirs, file)
"""


def mpirun(*options):
    if not shutil.which("mpirun"):
        absent("needs Open MPI's mpirun")
    on_loopback = ["--mca", "oob_tcp_if_include", "lo"]
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *on_loopback, *options]


def json_lines(text):
    """Unbuffered, `print` writes a line's end apart, so another rank's line can come before it."""
    values, rest = [], text.strip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        values.append(value)
        rest = rest[end:].lstrip()
    return values


def record(run, *launcher):
    """Return the variables that the launcher gives each rank. `run` runs a command."""
    with TemporaryDirectory() as folder:
        run(*launcher, sys.executable, "-Sc", SAVE_ENV, folder)
        return [json.loads(path.read_text()) for path in Path(folder).iterdir()]


def replay(envs, *arguments, status=0):
    """Run placed_rank once in each environment, all at once. Return the output and the messages."""
    with ExitStack() as stack:
        module = "tests.support.placed_rank"
        jobs = [stack.enter_context(Job(arguments, module=module, env=env)) for env in envs]
        results = [job.wait(status) for job in jobs]
    return json_lines("".join(one.stdout for one in results)), "".join(x.stderr for x in results)
