"""Start ranks as torchrun does, but forked from a process that has done the slow imports."""

import atexit
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
from contextlib import chdir, contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import NamedTemporaryFile, TemporaryDirectory
from unittest.mock import patch

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = [
    *("training.trainer", "training.jobs.probe", "training.jobs.evaluate"),
    *("training.jobs.score", "training.jobs.compare", "training.jobs.embed"),
    *("tests.support.models", "tests.support.ranks", "torch.distributed.fsdp"),
    *("av", "matplotlib.figure", "pyarrow.compute", "sklearn.metrics"),
    *("PIL.PngImagePlugin", "soxr", "torch.utils.tensorboard", "tests.support.preloaded"),
]
PATIENCE_SECONDS = 300


class Server:
    """The process that ranks are forked from. `env` has variables that it must start with."""

    def __init__(self, env=()):
        self.env, self._server = dict(env), forkserver.ForkServer()
        self._server.set_forkserver_preload(PRELOADED)

    def start(self, process):
        # Started elsewhere, it would not find the modules to preload, and say nothing.
        with chdir(Path(__file__).parents[2]), patch.dict(os.environ, self.env):
            self._server.ensure_running()
        with patch.object(
            forkserver, "connect_to_new_process", self._server.connect_to_new_process
        ):
            process.start()


PLAIN = Server()


class Job:
    """Each rank leads a process group, which its loader workers are in too."""

    def __init__(self, arguments, processes=1, module="training.main", env=(), server=PLAIN):
        self._streams = [NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        shared = {**os.environ, "OMP_NUM_THREADS": "1", **server.env, **dict(env)}
        if processes > 1:
            shared |= {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
            shared["MASTER_PORT"] = str(free_port())
        self.ranks = []
        for rank in range(processes):
            own = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) if processes > 1 else {}
            files = [stream.name for stream in self._streams]
            given = module, [*map(str, arguments)], shared | own, files
            self.ranks.append(FORKS.Process(target=_run, args=given))
            server.start(self.ranks[-1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        for rank in self.ranks:
            rank.join()

    def signal(self, number, ranks=None):
        """To these ranks, by default all, and to their workers."""
        for rank in self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, number)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert all(rank.is_alive() for rank in self.ranks), self._read()[1]
            assert time.monotonic() < deadline, "the job never got there"
            time.sleep(0.002)

    def wait(self, status=0):
        """Until all ranks end or one fails, whose status is then the job's."""
        running, code = list(self.ranks), 0
        while running and not code:
            ended = wait([rank.sentinel for rank in running], PATIENCE_SECONDS)
            assert ended, f"the job did not end: {self._read()[1]}"
            for rank in [rank for rank in running if rank.sentinel in ended]:
                rank.join()
                running.remove(rank)
                code = code or rank.exitcode
        result = CompletedProcess([], code, *self._read())
        assert status is None or code == status, result.stderr
        return result

    def _read(self):
        for stream in self._streams:
            stream.seek(0)
        return [stream.read() for stream in self._streams]


def spawn(arguments, processes=1, module="training.main", status=0, env=(), server=PLAIN):
    """Run a module to its end. Variables that are read on import need `launch` instead."""
    with Job(arguments, processes, module, env, server) as job:
        return job.wait(status)


@contextmanager
def halted_after_20_windows(module, arguments):
    """Start a job that embeds audio, and have it hang there for the block. Then kill it."""
    with TemporaryDirectory() as folder:
        env = {"COMMAND": module, "ENDLESS": "open_clap.outputs:_filled_in", "AFTER": "20"}
        env["BEGUN"] = str(begun := Path(folder, "begun"))
        with Job([*arguments, "--eval-batch-size=1"], 1, "tests.support.endless_work", env) as job:
            job.until(begun.exists)
            yield


def free_port():
    """A port that a server may ask for, and that for a minute is given to no other by chance.

    The side of a connection that closes first lingers for that long.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(address := server.getsockname()) as client:
            server.accept()[0].close()
            client.recv(1)
        return address[1]


def _run(module, arguments, env, files):
    import torch

    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    for descriptor, name in enumerate(files, start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        # A forked child would skip these.
        atexit._run_exitfuncs()
