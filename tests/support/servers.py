"""Servers of our own on the loopback interface: a web server that can misbehave, and S3."""

import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    """Serves the files in `server.folder`, by their path or as `/get?shard=PATH`.

    `server.faults` lists, for a path, what goes wrong with its next requests. If `server.token`
    is set, a request needs it in its query or its Authorization header.
    """

    def do_HEAD(self):
        path = Path(self.server.folder, unquote(urlsplit(self.path).path)[1:])
        if not path.is_file() or self.server.token:
            return self.send_error(404)
        status = path.stat()
        self.reply(200, {"ETag": f'"{status.st_mtime_ns}"', "Content-Length": status.st_size}, b"")

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query)
        name = "/" + query["shard"][0] if url.path == "/get" else unquote(url.path)
        server.requests.append((time.monotonic(), name, self.headers.get("Range")))
        time.sleep(server.latency)
        fault = (server.faults.get(name) or [None]).pop(0)
        given = [
            *query.get("token", ()),
            self.headers.get("Authorization", "").removeprefix("Bearer "),
        ]
        if server.token and server.token not in given:
            return self.send_error(401)
        if not (path := Path(server.folder, name[1:])).is_file():
            return self.send_error(404)
        if isinstance(fault, dict):
            return self.reply(429, fault, b"")
        if fault == "busy" or time.monotonic() < server.down_until:
            return self.send_error(503)
        content, status = path.read_bytes(), 200
        headers, size = {"ETag": f'"{path.stat().st_mtime_ns}"'}, len(content)
        if server.ranges and (wanted := re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            status, content = 206, content[int(wanted[1]) :]
            headers["Content-Range"] = f"bytes {wanted[1]}-{size - 1}/{size}"
        if fault == "untagged":
            del headers["ETag"]
        elif fault != "half":
            headers["Content-Length"] = len(content)
        sent = {"cut": 12000, "stall": 12000, "half": size // 2, "most": int(0.6 * size)}
        self.reply(status, headers, content[: sent.get(fault)])
        if fault == "stall":
            server.closing.wait()

    def reply(self, status, headers, content):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def web_server(folder):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.requests = folder, {}, []
        server.token, server.ranges, server.closing = None, True, threading.Event()
        server.latency = server.down_until = 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        # A client that has what it wants hangs up.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@contextmanager
def s3_server(url):
    """Run moto at `url`. Yields a function that uploads a folder to `s3://BUCKET/PREFIX`."""
    import logging

    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", urlsplit(url).port, verbose=False)
    server.start()
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1")

    def upload(folder, place):
        bucket, _, prefix = place.removeprefix("s3://").partition("/")
        client.create_bucket(Bucket=bucket)
        for path in filter(Path.is_file, folder.rglob("*")):
            key = str(Path(prefix, path.relative_to(folder)))
            client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return place

    try:
        yield upload
    finally:
        server.stop()
