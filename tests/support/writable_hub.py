"""A stand-in for the Hub that takes uploads, by the calls of huggingface_hub without Xet."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from support.hub import git_hash

TOKEN = "hf_writer"
USER = "tester"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class WritableHub(ThreadingHTTPServer):
    def __init__(self, part_bytes=30_000):
        super().__init__(("127.0.0.1", 0), Handler)
        self.part_bytes = part_bytes
        # Each has `private`, and `branches` with their files.
        self.repositories = {}
        self.objects, self.parts = {}, {}
        self.commits = 0
        # Each part that has arrived, as its object's hash and its number.
        self.received = []
        # Storage drops the connection once it has taken so many.
        self.fails_after = None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, folder):
        return dict(
            HF_ENDPOINT=self.url,
            HF_TOKEN=TOKEN,
            HF_HUB_DISABLE_XET="1",
            HF_HOME=str(folder / "home"),
            XDG_CACHE_HOME=str(folder / "cache"),
        )

    def files(self, name, branch="main"):
        return self.repositories[name]["branches"][branch]


def is_large(path):
    return path.endswith((".safetensors", ".gguf"))


def commit_of(files):
    return sha256(
        json.dumps({path: sha256(content) for path, content in sorted(files.items())}).encode()
    )[:40]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        self.send_response(status)
        for name, value in (headers | {"content_length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def route(self):
        path = urlparse(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if stored := re.fullmatch(r"/storage/(\w+)/(\w+)", path):
            # S3 refuses a signed URL that comes with a token.
            return (
                self.reply(400) if self.headers["Authorization"] else self.store(*stored.groups())
            )
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid credentials"})
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.reply(200, {"name": USER})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git/info/lfs/objects)?(?:/(\w+)(?:/([^/]+)(?:/(.+))?)?)?",
            path,
        )
        if not found or found[1] not in self.server.repositories:
            return self.reply(404, {"error": "Repository not found"}, x_error_code="RepoNotFound")
        self.name, self.branch, self.file = (
            found[1],
            unquote(found[3] or "main"),
            unquote(found[4] or ""),
        )
        self.branches = self.server.repositories[self.name]["branches"]
        by_commit = {commit_of(files): files for files in self.branches.values()}
        self.files = (by_commit | self.branches).get(self.branch)
        if self.files is None and found[2] != "branch":
            return self.reply(404, x_error_code="RevisionNotFound")
        return getattr(self, "on_" + (found[2] or "revision"))()

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, asked):
        name = f"{asked['organization'] or USER}/{asked['name']}"
        answer = {"url": f"{self.server.url}/{name}"}
        if not name.startswith(USER + "/"):
            return self.reply(
                403, {"error": "You don't have the rights to create a model under this namespace"}
            )
        if name in self.server.repositories:
            return self.reply(409, answer)
        self.server.repositories[name] = {
            "private": asked.get("visibility") == "private",
            "branches": {"main": {}},
        }
        return self.reply(200, answer)

    def on_revision(self):
        siblings = [{"rfilename": path} for path in self.files]
        private = self.server.repositories[self.name]["private"]
        self.reply(
            200,
            {
                "id": self.name,
                "sha": commit_of(self.files),
                "private": private,
                "siblings": siblings,
            },
        )

    def on_tree(self):
        if self.file:
            return self.reply(404, x_error_code="EntryNotFound")
        return self.reply(
            200,
            [
                {"type": "file", "path": path, "size": len(content), "oid": git_hash(content)}
                for path, content in self.files.items()
            ],
        )

    def on_resolve(self):
        commit = commit_of(self.files)
        if self.file not in self.files:
            return self.reply(404, x_error_code="EntryNotFound", x_repo_commit=commit)
        return self.reply(
            200,
            self.files[self.file],
            etag=f'"{git_hash(self.files[self.file])}"',
            x_repo_commit=commit,
        )

    def on_branch(self):
        self.reply(409 if self.branch in self.branches else 200)
        self.branches.setdefault(self.branch, dict(self.branches["main"]))

    def on_preupload(self):
        modes = []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            modes.append(
                {
                    "path": path,
                    "uploadMode": "lfs" if is_large(path) else "regular",
                    "shouldIgnore": False,
                }
            )
            if path in self.files:
                modes[-1]["oid"] = (sha256 if is_large(path) else git_hash)(self.files[path])
        self.reply(200, {"files": modes})

    def on_batch(self):
        hub, objects = self.server, json.loads(self.body)["objects"]
        for one in (one for one in objects if one["oid"] not in hub.objects):
            place, count = f"{hub.url}/storage/{one['oid']}", -(-one["size"] // hub.part_bytes)
            upload = {"href": f"{place}/whole?signature=secret"}
            if count > 1:
                urls = {
                    f"{number:05}": f"{place}/{number}?signature=secret"
                    for number in range(1, count + 1)
                }
                upload = {
                    "href": f"{place}/complete",
                    "header": {"chunk_size": str(hub.part_bytes)} | urls,
                }
            one["actions"] = {
                "upload": upload,
                "verify": {"href": f"{hub.url}/{self.name}.git/info/lfs/objects/verify"},
            }
        self.reply(200, {"objects": objects})

    def store(self, oid, part):
        hub, content = self.server, self.body
        if part == "complete":
            content = b"".join(hub.parts[one["etag"]] for one in json.loads(self.body)["parts"])
        elif hub.fails_after is not None and len(hub.received) >= hub.fails_after:
            return None
        else:
            hub.received.append((oid, part))
            hub.parts[f'"{sha256(content)}"'] = content
        if sha256(content) == oid:
            hub.objects[oid] = content
        return self.reply(200, etag=f'"{sha256(content)}"')

    def on_verify(self):
        self.reply(200 if json.loads(self.body)["oid"] in self.server.objects else 404)

    def on_commit(self):
        header, *lines = map(json.loads, self.body.splitlines())
        assert self.headers["Content-Type"] == "application/x-ndjson" and header["value"]["summary"]
        for line in lines:
            value = line["value"]
            if line["key"] == "deletedFile":
                del self.files[value["path"]]
            elif line["key"] == "lfsFile":
                self.files[value["path"]] = self.server.objects[value["oid"]]
            else:
                self.files[value["path"]] = base64.b64decode(value["content"])
        self.server.commits += 1
        commit = commit_of(self.files)
        self.reply(
            200,
            {"commitOid": commit, "commitUrl": f"{self.server.url}/{self.name}/commit/{commit}"},
        )
