"""A stand-in for the Hub on loopback, with one repository: a model or a data set."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

REPOSITORY = "owner/model"
DATASET = "owner/rows"
COMMIT = "c0ffee" + "0" * 34


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, tls=None, is_dataset=False):
        super().__init__(("127.0.0.1", 0), Handler)
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.api = f"/api/datasets/{DATASET}" if is_dataset else f"/api/models/{REPOSITORY}"
        self.root = f"/datasets/{DATASET}" if is_dataset else f"/{REPOSITORY}"
        # The token that opens the repository, if it is gated.
        self.token = None
        # Weights break off after this many bytes of each response.
        self.break_after = None
        self.corrupt = False
        self.is_down = False
        self.lists_commits = True
        self.downloads = []
        # The most files in `siblings`, and in a page of the tree.
        self.page_size = 1000
        # So many requests get HTTP 429, with these headers.
        self.limited = 0
        self.limit_headers = {"ratelimit": '"api";r=0;t=0'}
        # Weights wait while this is clear.
        self.flowing = threading.Event()
        self.flowing.set()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if hub.is_down:
            return self.reply(503)
        if hub.limited:
            hub.limited -= 1
            return self.reply(429, **hub.limit_headers)
        if path == f"{hub.api}/tree/{COMMIT}" and hub.lists_commits:
            return self.send_tree()
        if path.startswith(f"{hub.api}/revision/"):
            revision = path.rsplit("/", 1)[-1]
            if revision != "main" and not hub.lists_commits:
                return self.reply(404)
            if revision not in ("main", COMMIT):
                return self.reply(404, x_error_code="RevisionNotFound")
            siblings = [{"rfilename": file} for file in hub.files][: hub.page_size]
            return self.reply(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        if path.startswith("/store/"):
            return self.send_weights(path.removeprefix("/store/"))
        name = path.removeprefix(f"{hub.root}/resolve/{COMMIT}/")
        if name == path:
            return self.reply(401, x_error_code="RepoNotFound")
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, x_error_code="GatedRepo")
        content = hub.files[name]
        if not name.endswith((".safetensors", ".parquet")):
            return self.reply(200, content, etag=f'W/"{git_hash(content)}"')
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        return self.reply(
            302, location=f"/store/{name}", x_linked_etag=tag, x_linked_size=len(content)
        )

    def send_tree(self):
        hub, url = self.server, urlparse(self.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + hub.page_size
        files = [
            {"type": "file", "path": name, "size": len(data)} for name, data in hub.files.items()
        ]
        link = (
            {"link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'} if end < len(files) else {}
        )
        return self.reply(200, json.dumps(files[start:end]).encode(), **link)

    def send_weights(self, name):
        hub = self.server
        if self.command == "HEAD":
            return self.reply(403)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.downloads.append((name, start))
        hub.flowing.wait()
        whole = hub.files[name][::-1] if hub.corrupt else hub.files[name]
        span = f"bytes {start}-{len(whole) - 1}/{len(whole)}"
        rest = whole[start:]
        return self.reply(
            206 if start else 200, rest[: hub.break_after], len(rest), content_range=span
        )

    do_HEAD = do_GET
