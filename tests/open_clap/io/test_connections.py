"""Redirects, and a Hub that goes silent, on servers of our own."""

import json
from urllib.parse import urlsplit

import pytest

from open_clap import InputError
from open_clap.io.connections import list_files
from open_clap.io.remote import fetch
from open_clap.weights import locate
from tests.support.servers import Handler

SIGNED = "/a%2Bb%7Ec%3D.tar?X-Credential=key%2F2026%2Fs3&Signature=x%2By%3D%3a|~"


def read(url, timeout=60):
    return fetch(url, timeout, lambda file: file.readall())


class Redirecting(Handler):
    """Follows `server.redirects`, and answers any other request with its path as it was sent."""

    def do_GET(self):
        if self.path in self.server.redirects:
            return self.reply(302, {"Location": self.server.redirects[self.path]}, b"")
        self.reply(200, {}, self.path.encode())


@pytest.mark.parametrize(
    ("target", "asked_for"),
    [("{url}" + SIGNED, SIGNED), (SIGNED, SIGNED), ("a b.tar", "/folder/a%20b.tar")],
)
def test_a_redirect_is_followed_as_it_is_spelt(server, target, asked_for):
    server.RequestHandlerClass = Redirecting
    server.redirects = {"/0.tar": "/folder/next", "/folder/next": target.format(url=server.url)}
    assert read(f"{server.url}/0.tar") == asked_for.encode()


def test_a_ring_of_redirects_is_refused(server):
    server.RequestHandlerClass, server.redirects = Redirecting, {"/a": "/b", "/b": "/a"}
    with pytest.raises(InputError, match="too many redirects"):
        read(f"{server.url}/a")


class Hub(Handler):
    """Has one file. It never answers a request whose path matches `server.silent_at`."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path := urlsplit(self.path).path)
        file = {"type": "file", "path": "a.tar", "size": 4, "oid": "1"}
        if self.server.silent_at in path:
            self.server.closing.wait()
        elif "/resolve/" in path:
            self.reply(200, {}, b"clip")
        else:
            about = [file] if "/tree/" in path or "/paths-info/" in path else {"id": "some/set"}
            self.reply(200, {}, json.dumps(about).encode())

    do_POST = do_GET


@pytest.fixture
def hub(server, monkeypatch):
    from huggingface_hub import constants

    from open_clap.io.connections import _filesystem

    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.RequestHandlerClass, server.silent_at = Hub, "nowhere"
    _filesystem.cache_clear()
    yield server
    _filesystem.cache_clear()


@pytest.mark.parametrize("silent_at", ["/api/", "/tree/", "/resolve/"])
def test_reading_from_a_silent_hub_times_out(hub, silent_at):
    assert read("hf://datasets/some/set/a.tar") == b"clip"
    hub.silent_at, hub.requests = silent_at, []
    with pytest.raises(InputError, match="timed out"):
        read("hf://datasets/some/set/a.tar", timeout=0.2)
    assert sum(silent_at in path for path in hub.requests) <= 3, "the Hub's client retried too"


def test_listing_a_silent_hub_times_out(hub):
    assert list_files("hf://datasets/some/set/*.tar", 60) == ["hf://datasets/some/set/a.tar"]
    hub.silent_at = "/tree/"
    with pytest.raises(InputError, match="timed out"):
        list_files("hf://datasets/some/set/**/*.tar", 0.2)


def test_fetching_a_model_from_a_silent_hub_times_out(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(locate, "TIMEOUT_SECONDS", 0.2)
    hub.silent_at = "/api/"
    with pytest.raises(InputError, match="cannot load a model from some/model"):
        locate._small_files_from_hub("some/model")
    assert hub.requests
