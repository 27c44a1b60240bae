import gc
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import open_clap
from open_clap.collector import collect_less
from open_clap.towers.spectrogram_transformer import SpectrogramTransformer
from tests.support.events import write_events
from tests.support.models import FUSED, tiny_model, tiny_roberta
from tests.support.ranks import Server
from tests.support.runs import train
from tests.support.servers import s3_server, web_server
from tests.support.sounds import write_sounds
from training.distributed.launcher import keep_freed_memory

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
NOT_QUICK, SLOW_FIXTURES = "left to `make test`", {"published", "recordings", "page", "compiler"}
STARTS_A_PROGRAM = {"spawn", "launch", "Job", "Popen"}
PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt"),
    "preprocessor_config.json",
)


def pytest_addoption(parser):
    help = "skip the tests that start a process or load published weights, as `make check` does"
    parser.addoption("--quick", action="store_true", help=help)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker. So do all the big ones, as two at once run out of memory."""
    for item in items:
        # Or each worker would train that model.
        group = "finder" if "tone_finder" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("big" if item.get_closest_marker("big") else group))
    # They take longest, and would leave the other worker idle at the end.
    items.sort(key=lambda item: not item.get_closest_marker("big"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    is_slow = item.get_closest_marker("big") or SLOW_FIXTURES.intersection(item.fixturenames)
    is_slow = is_slow or STARTS_A_PROGRAM.intersection(item.function.__code__.co_names)
    if item.config.getoption("quick") and is_slow:
        pytest.skip(NOT_QUICK)


@pytest.fixture(scope="session", autouse=True)
def no_programs_if_quick(request):
    """A test that does not name one is skipped when it comes to start it, so none is marked."""
    real_start = subprocess.Popen.__init__

    def start(self, command, *given, **options):
        if not (isinstance(command, list | tuple) and command[0] == "git"):
            pytest.skip(NOT_QUICK)
        real_start(self, command, *given, **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", start)
            for starter in (Server, BaseProcess):
                patch.setattr(starter, "start", lambda *_: pytest.skip(NOT_QUICK))
        yield


def absent(reason):
    """CI has everything but a GPU, so there a skip would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folders(tmp_path_factory):
    """The Hub's cache, which would move too, stays where it is."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OPEN_CLAP_AUDIO_CACHE", str(tmp_path_factory.mktemp("audio")))
        patch.setenv("OPEN_CLAP_DOWNLOAD_CACHE", str(tmp_path_factory.mktemp("shards")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """Cloud clients look for no credentials, and reach only a server that a test starts."""
    # It refuses connections, and keeps the port from all but the server that asks for it.
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{holder.getsockname()[1]}"
    variables = {
        **dict.fromkeys(["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"], nowhere),
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing"),
        **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }
    with holder, patch.dict(os.environ, variables):
        yield


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path`. Failed requests are tried twice more, at once."""
    monkeypatch.setattr("open_clap.io.remote.RETRY_AFTER_SECONDS", (0, 0))
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture
def empty_caches(tmp_path_factory, monkeypatch):
    """Gives the test empty caches, and a function that does so again."""

    def empty():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))

    empty()
    return empty


@pytest.fixture
def clips_run(empty_caches):
    """Counts the clips that the tiny audio tower runs on, from an empty store."""
    counts, real = Counter(), SpectrogramTransformer.forward

    def forward(self, audio):
        counts["clips"] += len(audio.lengths)
        return real(self, audio)

    with patch.object(SpectrogramTransformer, "forward", forward):
        yield counts


@pytest.fixture(scope="session")
def s3(no_cloud):
    with s3_server(os.environ["AWS_ENDPOINT_URL"]) as upload:
        yield upload


@pytest.fixture(scope="session", autouse=True)
def few_page_faults():
    keep_freed_memory()
    collect_less()
    # Loader workers fork from this process, and their collections would copy all its objects.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def few_context_switches():
    """Ranks outnumber cores, and a woken thread of Gloo's would spin in place of the one it needs.

    Under this policy, which child processes inherit, a thread that wakes waits for its turn.
    """
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def recordings():
    """Real audio: FSDD, ESC-10 and one file in each format. docs/architecture.md has the layout."""
    folder = Path(os.environ.get("OPEN_CLAP_TEST_DATA", SHARED_DATA)).absolute()
    if not folder.is_dir():
        absent(f"needs the real recordings in {folder} (or set OPEN_CLAP_TEST_DATA)")
    return folder


@pytest.fixture(scope="session")
def published():
    """Fetch a model from the Hugging Face Hub, and return its folder."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    @cache
    def fetch(name):
        try:
            for file in PROCESSOR_FILES:
                with suppress(EntryNotFoundError):
                    hf_hub_download(name, file)
            hf_hub_download(name, "config.json")
            return str(Path(hf_hub_download(name, "model.safetensors")).parent)
        except Exception as error:
            absent(f"needs a download of {name}: {type(error).__name__}")

    return fetch


@pytest.fixture(scope="session")
def fused(published):
    """The published model. Tests must leave it as it is."""
    published(FUSED)
    return open_clap.load(FUSED)


@pytest.fixture(scope="session")
def ffmpeg():
    """Run FFmpeg's command line, and return what it prints."""
    if not shutil.which("ffmpeg"):
        absent("needs the ffmpeg command")
    return lambda *given: subprocess.check_output(["ffmpeg", "-v", "error", "-y", *map(str, given)])


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("c++"):
        absent("needs a C++ compiler, which Inductor runs")


@pytest.fixture(scope="session")
def horovod():
    if not find_spec("horovod"):
        absent("needs Horovod, which slurm/build_horovod.sh installs")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["ddp", "fsdp", "horovod"])
def parallel(request):
    if request.param == "horovod":
        request.getfixturevalue("horovod")
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model with random weights."""
    torch.manual_seed(0)
    open_clap.save(tiny_model(), folder := tmp_path_factory.mktemp("tiny") / "model")
    return folder


@pytest.fixture(scope="session")
def tone_finder(tmp_path_factory):
    """The run folder of a tiny model that has learned to say when the tests' tones sound."""
    folder = tmp_path_factory.mktemp("finder")
    extra = "--loss frames --prompt {} --hop-samples 160 --time-masks 0 --mel-masks 0 --lr 3e-3"
    extra += " --global-batch-size 6 --max-steps 150 --log-every 50 --save-frequency 0"
    train(write_events(folder / "events", files=48), folder / "run", extra)
    return folder / "run"


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    torch.manual_seed(0)
    return tiny_roberta(tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="session")
def steady_roberta(tmp_path_factory):
    """Without dropout, whose draws depend on the device and on the padding."""
    torch.manual_seed(0)
    return tiny_roberta(tmp_path_factory.mktemp("roberta"), dropout=0)


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A table of 48 short WAV files with captions and labels."""
    return write_sounds(tmp_path_factory.mktemp("sounds"), clips=48)
