"""`open-clap serve`: its JSON, what it refuses, and its page in a real browser."""

import io
import json
import os
import re
import shutil
import signal
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from aiohttp.test_utils import make_mocked_request

from open_clap.audio.decode import read_audio
from tests.conftest import absent
from tests.support.evaluations import read_csv
from tests.support.ranks import Job
from tests.support.sounds import tone, write_wav
from training.cli.main import call
from training.jobs.serve import MOST_UPLOADED_BYTES, _refusal

MARKUP = "<img src=x onerror=document.title=1><b>"
RATE = 16000


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_folder):
    folder, lines = tmp_path_factory.mktemp("served"), ["audio,caption,site"]
    for number in range(8):
        write_wav(folder / f"<b>{number}.wav", tone(300 + 400 * number, 0.8, RATE), RATE)
        lines.append(f"<b>{number}.wav,{MARKUP},{'north' if number % 2 else 'south'}")
    write_wav(folder / "long.wav", np.append(tone(100, 2, RATE), tone(6000, 1, RATE)), RATE)
    write_wav(folder / "example.wav", tone(6000, 1, RATE), RATE)
    (folder / "t.csv").write_text("\n".join([*lines, f"long.wav,{MARKUP},west"]))
    index(folder, model_folder)
    return folder


def index(folder, model, more=""):
    given = [f"{folder}/t.csv{more}", f"--pretrained={model}", f"--output={folder}/library"]
    call("index", [*given, "--device=cpu"], "open-clap index")


@contextmanager
def serving(folder):
    with Job(["serve", folder / "library", "--port=0", "--device=cpu"], module="open_clap") as job:
        job.until(lambda: "Ctrl-C" in job._read()[1])
        yield (url := re.search(r"http://127.0.0.1:\d+/", job._read()[1])[0])
        job.signal(signal.SIGINT)
        ended = job.wait()
        assert json.loads(ended.stdout)["url"] == url and "Traceback" not in ended.stderr


@pytest.fixture(scope="module")
def url(folder):
    with serving(folder) as url:
        yield url


def ask(url, path, body=None, headers=()):
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET" if body is None else "POST", path, body, dict(headers))
    with connection.getresponse() as response:
        content, is_json = response.read(), "json" in response.headers["Content-Type"]
    return response.status, json.loads(content) if is_json else content


@pytest.fixture
def page():
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        absent("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        options = {"executable_path": browser, "chromium_sandbox": os.geteuid() != 0}
        yield playwright.chromium.launch(**options).new_page()


def test_a_query_gives_the_commands_json_and_a_hit_its_own_moment(url, folder):
    given = [f"{folder}/library", "a hum", "--top=3", "--where=site=north", "--device=cpu"]
    expected = call("search", given, "open-clap search")
    for hit in expected["results"]:
        hit["score"] = pytest.approx(hit["score"], abs=1e-6)
    assert ask(url, "/api/search?q=a+hum&top=3&where=site%3Dnorth") == (200, expected)

    (hit,) = ask(url, "/api/search?top=1", (folder / "example.wav").read_bytes())[1]["results"]
    assert (Path(hit["path"]).name, hit["onset"]) == ("long.wav", 2)
    heard = read_audio(ask(url, f"/api/audio/{hit['key']}")[1], RATE)
    assert np.allclose(heard[99:-99], tone(6000, 1, RATE)[99:-99], atol=0.01)
    # A file's name is only a text here.
    assert ask(url, f"/api/search?q={folder}/example.wav")[1]["results"][0]["score"] < 0.9


def test_other_sites_other_files_and_bad_requests_are_refused(url, folder):
    key = ask(url, "/api/search?q=a")[1]["results"][0]["key"]
    mark = json.dumps({"key": key, "label": "a", "right": True})
    for status, path, body, headers in [
        (403, "/api/search?q=a", None, {"Host": "site.example"}),
        (403, f"/api/audio/{key}", None, {"Sec-Fetch-Site": "cross-site"}),
        (403, "/api/marks", mark, {"Origin": "http://site.example"}),
        (403, "/api/marks", mark, {"Origin": "null"}),
        (400, "/api/audio/..%2Fexample.wav", None, {}),
        (400, f"/api/picture/{key}99", None, {}),
        (404, "/marks.csv", None, {}),
        (413, "/api/search", io.BytesIO(bytes(MOST_UPLOADED_BYTES + 1)), {}),
        (400, "/api/search", b"no audio", {}),
        *((400, f"/api/search?{x}", None, {}) for x in ("", "q=a&top=0", "q=a&where=x", "like=1")),
        *((400, "/api/marks", x, {}) for x in ("[", "[]", mark.replace('"a"', '"\\ud800"'))),
    ]:
        assert ask(url, path, body, headers)[0] == status, (path, headers)
    assert not (folder / "library/marks.csv").exists()


def test_beyond_loopback_a_request_needs_the_token():
    def is_refused(path):
        return bool(_refusal(make_mocked_request("GET", path, {"Host": "lab:8000"}), "secret"))

    assert [*map(is_refused, ["/", "/?token=é", "/?token=secret"])] == [True, True, False]


def test_a_playlist_in_memory_reads_no_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="bytes of audio"):
        read_audio(b"ffconcat version 1.0\nfile example.wav\n", RATE)


def test_a_person_searches_listens_and_marks(page, folder, model_folder, tmp_path):
    shutil.copytree(folder, own := tmp_path / "own")
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)

    def shown():
        page.evaluate("pending")
        return page.locator(".name").all_inner_texts()

    with serving(own) as url:
        page.goto(url)
        page.fill("#query", MARKUP)
        page.keyboard.press("Enter")
        first = shown()
        assert len(first) == 9 and "<b>0.wav" in first
        assert all(MARKUP in text for text in page.locator(".columns").all_inner_texts())
        page.locator(".play").first.click()
        page.wait_for_function("() => player.currentTime > 0.1")
        page.wait_for_function("() => document.images[0].naturalWidth > 0")

        page.keyboard.press("n")
        assert first[0] not in shown()
        page.keyboard.press("u")
        assert shown() == first
        page.keyboard.press("n")
        last = shown()[-1]
        page.locator(".right").last.click()
        assert shown().index(last) < 3
        page.keyboard.press("d")
        assert len(shown()) == 7 and last not in shown()
        assert page.title() == "library" and not page.locator("b, img[src=x]").count()

        page.set_input_files("#file", folder / "example.wav")
        page.fill("#label", "")
        page.keyboard.press("Enter")
        assert (
            shown()[0] == "long.wav"
            and "0:02.0 to 0:03.0" in page.locator(".when").first.inner_text()
        )
        other = shown()[3]
        page.locator(".like").nth(3).click()
        assert shown()[0] == other
        index(own, model_folder, "::where=site!=west")
        page.fill("#query", "a hum")
        page.keyboard.press("Enter")
        assert len(shown()) == 8
        page.fill("#where", "site=north")
        page.keyboard.press("Enter")
        assert sorted(shown()) == [f"<b>{number}.wav" for number in (1, 3, 5, 7)]
        assert all(one.removeprefix("blob:").startswith(url) for one in requests) and not errors
    with serving(own) as url:
        page.goto(url)
        assert page.inner_text("#labels button") == f"{MARKUP} ✓ 1 ✗ 1"
    assert [row["wrong_for"] for row in read_csv(own / "library/marks.csv")] == [MARKUP, ""]
