"""Serve a library: a JSON interface, and one page on which to search, listen and mark.

A request names a sound only by a hit's key, so no path that it gives is ever opened.
"""

import asyncio
import hashlib
import re
import secrets
import socket
import sys
from base64 import b64encode
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from torch import Tensor

from open_clap.audio.decode import read_audio
from open_clap.audio.encode import encode_losslessly, to_16_bits
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.stored import read_log_mel
from open_clap.config import fill_prompts
from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.io.formats import parse_json, strict_json
from open_clap.messages import public_name
from open_clap.search.library import COLUMN, Library
from open_clap.search.manifest import MARKS, Manifest
from open_clap.search.marks import read_marks
from training.data.source import LOG_MEL_SUFFIX
from training.jobs.search import selection
from training.reporting.examples import as_png, seen_and_heard

MOST_UPLOADED_BYTES, MOST_UPLOADED_SECONDS, MOST_HITS = 1 << 25, 60, 1000
PLAYED_RATE, CLIPS_FOR_HINTS, HINTS = 48000, 10_000, 40
VIEWS = ("best", "doubtful", "marked")


class Service:
    """Answers the requests about a library, from its newest edition."""

    def __init__(self, folder: str, model: str | None, **options: Any) -> None:
        self._open = partial(Library, folder, model, **options)
        self._take(self._open())

    def _take(self, library: Library) -> None:
        # This loads the model now, and not during the first query.
        library.embed_text([""])
        self.library = library
        self._selection = lru_cache(8)(partial(selection, library))
        # Each mark repeats the query.
        self._embed_upload = lru_cache(1)(partial(_embed_upload, library))

    def _current(self) -> Library:
        if Manifest.read(self.library.folder) != self.library.manifest:
            self._take(self._open())
        return self.library

    def about(self, *_: object) -> dict[str, Any]:
        """Describe the library, with its marks by label and some values of each column."""
        library, columns = self._current(), {}
        some = library.clips.take([*range(0, len(library), -(-len(library) // CLIPS_FOR_HINTS))])
        for name in library.columns:
            values = some[COLUMN + name].combine_chunks().flatten().drop_null().unique()
            columns[name] = values.to_pylist() if len(values) <= HINTS else []
        labels: dict[str, Counter[str]] = {}
        for _, label, is_right in read_marks(library.folder / MARKS):
            labels.setdefault(label, Counter(right=0, wrong=0))[
                "right" if is_right else "wrong"
            ] += 1
        return {
            "name": library.folder.name,
            "model": public_name(library.manifest.model).partition("@")[0],
            "num_files": len(library),
            "prompts": fill_prompts(library.model.notes.prompts, "{}"),
            "columns": columns,
            "labels": [{"label": label, **counts} for label, counts in labels.items()],
            "marks": str(library.folder / MARKS),
        }

    def search(self, request: web.Request, upload: bytes) -> dict[str, Any]:
        library, given = self._current(), request.query
        label, view, top = given.get("label"), given.get("view", "best"), given.get("top", "10")
        if not (re.fullmatch(r"[1-9][0-9]{0,5}", top) and int(top) <= MOST_HITS):
            raise InputError(f"top must be a whole number from 1 to {MOST_HITS}")
        if view not in VIEWS:
            raise InputError(f"view must be one of {', '.join(VIEWS)}")
        marks, where = library.marks(label) if label else {}, tuple(given.getall("where", ()))
        if view == "marked":
            hits = [library.hit(window) for window in reversed(marks)][: int(top)]
        else:
            query, moments = self._query(request, upload), given.get("moments") in ("1", "true")
            doubtful = view == "doubtful"
            hits = library.rank(query, int(top), self._selection(where), moments, label, doubtful)
        results = [hit._asdict() for hit in hits]
        for hit in results if label else ():
            hit["right"] = marks.get(library.window_of(hit["key"]))
        return {"results": results, "num_files": len(library)}

    def _query(self, request: web.Request, upload: bytes) -> Tensor:
        library = self.library
        if upload:
            return self._embed_upload(upload)
        if key := request.query.get("like"):
            return library.embed([library.hit(library.window_of(key))])[0]
        if not (text := request.query.get("q", "").strip()):
            raise InputError("give q=TEXT or like=KEY, or post an audio file")
        return library.embed_text([text], request.query.getall("prompt", []))[0]

    def mark(self, _: web.Request, body: bytes) -> dict[str, Any]:
        library = self._current()
        try:
            given = parse_json(body)
            key, label, right = given["key"], given["label"], given["right"]
        except (KeyError, TypeError, ValueError):
            key = label = right = None
        if not (isinstance(key, str) and isinstance(label, str) and isinstance(right, bool | None)):
            raise InputError('a mark is like {"key": "...", "label": "dog", "right": true}')
        library.mark(library.hit(library.window_of(key)), label, right)
        return self.about()

    def audio(self, request: web.Request, _: bytes) -> web.Response:
        library, window = self._window(request)
        samples = read_audio(library.excerpt(window), PLAYED_RATE)
        flac = encode_losslessly(to_16_bits(samples)[:, None], PLAYED_RATE)[1]
        return web.Response(body=flac, content_type="audio/flac")

    def picture(self, request: web.Request, _: bytes) -> web.Response:
        library, window = self._window(request)
        audio, framing = library.excerpt(window), library.model.config.front_end
        if library.hit(window).path.endswith(LOG_MEL_SUFFIX):
            shown = read_log_mel(audio, framing)
        else:
            shown = torch.from_numpy(read_audio(audio, framing.sample_rate))
        return web.Response(
            body=as_png(seen_and_heard(shown, framing)[0]), content_type="image/png"
        )

    def _window(self, request: web.Request) -> tuple[Library, int]:
        library = self.library
        return library, library.window_of(request.match_info["key"])


def _embed_upload(library: Library, content: bytes) -> Tensor:
    # A small file can hold hours.
    start = Excerpt(file=content, name="the uploaded file", end=MOST_UPLOADED_SECONDS)
    rate = library.model.config.front_end.sample_rate
    return library.embed([read_audio(start, rate)], sample_rate=rate)[0]


def application(service: Service, token: str | None) -> web.Application:
    """Route the requests. With no `token`, only a page at a loopback address may make them."""
    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    style, script = (
        b64encode(hashlib.sha256(code.encode()).digest()).decode()
        for _, code in re.findall(r"<(style|script)>(.*?)</\1>", page, re.DOTALL)
    )
    headers = {
        "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{style}'; script-src "
        f"'sha256-{script}'; connect-src 'self'; img-src 'self' data:; media-src blob:; "
        "frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }
    # The model and the marks take one request at a time. Decoding does not wait for them.
    queries, sounds = ThreadPoolExecutor(1), ThreadPoolExecutor(2)

    @web.middleware
    async def guarded(request: web.Request, handler: Any) -> web.StreamResponse:
        try:
            refusal = _refusal(request, token)
            response = _json({"error": refusal}, 403) if refusal else await handler(request)
        except InputError as error:
            response = _json({"error": str(error)}, 400)
        except web.HTTPRequestEntityTooLarge:
            response = _json({"error": f"a file may have {MOST_UPLOADED_BYTES >> 20} MB"}, 413)
        response.headers.update(headers)
        return response

    def in_thread(pool: ThreadPoolExecutor, answer: Callable[[web.Request, bytes], Any]) -> Any:
        async def handle(request: web.Request) -> web.Response:
            found = await asyncio.wrap_future(pool.submit(answer, request, await request.read()))
            return _json(found) if isinstance(found, dict) else found

        return handle

    async def home(request: web.Request) -> web.Response:
        response = web.Response(text=page, content_type="text/html")
        if token:
            response.set_cookie(_cookie(token), token, httponly=True, samesite="Strict")
        return response

    app = web.Application(middlewares=[guarded], client_max_size=MOST_UPLOADED_BYTES)
    app.router.add_get("/", home)
    app.router.add_get("/api/library", in_thread(queries, service.about))
    app.router.add_get("/api/search", in_thread(queries, service.search))
    app.router.add_post("/api/search", in_thread(queries, service.search))
    app.router.add_post("/api/marks", in_thread(queries, service.mark))
    app.router.add_get("/api/audio/{key}", in_thread(sounds, service.audio))
    app.router.add_get("/api/picture/{key}", in_thread(sounds, service.picture))
    return app


def _refusal(request: web.Request, token: str | None) -> str | None:
    headers, host = request.headers, request.headers.get("Host", "")
    if token:
        given = request.query.get("token") or request.cookies.get(_cookie(token), "")
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            return "open the address that `open-clap serve` printed, with its token"
    # Another site can make its own name stand for this machine.
    elif not re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", host):
        return "this server answers only to localhost"
    is_link = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
    is_foreign = (
        headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_link
    )
    if is_foreign or headers.get("Origin", f"//{host}").partition("//")[2] != host:
        return "this server does not answer other sites"
    return None


def _cookie(token: str) -> str:
    """Name the token's cookie. Servers on one host share their cookies, whatever their ports."""
    return f"open_clap_{hashlib.sha256(token.encode()).hexdigest()[:8]}"


def _json(value: object, status: int = 200) -> web.Response:
    return web.json_response(text=strict_json(value), status=status)


def serve_library(
    folder: str, pretrained: str | None, trust_code: bool, device: str, host: str, port: int
) -> dict[str, Any]:
    """Serve until Ctrl-C or SIGTERM."""
    Manifest.read(Path(folder).expanduser())
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on port {port} of {host} ({error}): choose another --port or --host"
        ) from error
    with listener:
        service = Service(folder, pretrained, device=working_device(device), trust_code=trust_code)
        address, port = listener.getsockname()[:2]
        token = None if ip_address(address).is_loopback else secrets.token_urlsafe(24)
        name = socket.gethostname() if ip_address(address).is_unspecified else address
        url = f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"
        app, link = application(service, token), url + (f"?token={token}" if token else "")
        text = f"Serving {len(service.library)} clips at {link} until Ctrl-C"
        web.run_app(app, sock=listener, print=lambda _: print(text, file=sys.stderr, flush=True))
    marks = service.library.folder / MARKS
    return {"url": url, "marks": str(marks), "num_marks": len(read_marks(marks))}
