"""A stand-in for the Hub on loopback: enough of its API for the real clients to download, stream and upload."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_standInToken"
_ADDRESS = re.compile(r"/(api/)?(?:(datasets|models)/)?([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+))?(?:/(.*))?)?")


class Repo:
    def __init__(self, files, private=False, gated=False, writable=True):
        self.files, self.private, self.gated, self.writable = dict(files), private, gated, writable

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub:
    def __init__(self):
        self.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub, self.url = self, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.refuses_commits = {}, False
        self.is_mirror = False
        """Then a refusal is a bare status, without the Hub's headers."""
        self.failing = ()
        """Paths that end in one of these get a server error."""

    def add(self, name, files, revision="main", **options):
        self.repos[name, revision] = Repo(files, **options)
        return self.repos[name, revision]

    def add_folder(self, name, folder, **options):
        return self.add(name, {path.name: path.read_bytes() for path in folder.iterdir()}, **options)

    def find(self, name, revision):
        matches = (r for (n, branch), r in self.repos.items() if n == name and revision in (branch, r.commit))
        return next(matches, None)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code, **headers):
        if self.server.hub.is_mirror:
            return self.reply(b"", status)
        return self.reply({"error": code}, status, X_Error_Code=code, **headers)

    def answer(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path.endswith(hub.failing):
            return self.reply({}, 503)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'me'}/{request['name']}"
            exists = hub.find(name, "main")
            if signed_in and not exists:
                hub.add(name, {}, private=request.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"}, 401 if not signed_in else 409 if exists else 200)
        if not (match := _ADDRESS.fullmatch(path)):
            return self.refuse(404, "RepoNotFound")
        _, _, name, action, revision, file = match.groups()
        if not hub.find(name, "main"):
            return self.refuse(404, "RepoNotFound")
        if action == "auth-check":
            return self.reply({}, 200 if signed_in and hub.find(name, "main").writable else 403)
        if not (repo := hub.find(name, revision or "main")):
            return self.refuse(404, "RevisionNotFound")
        if repo.gated and action == "resolve":
            return self.refuse(403, "GatedRepo")
        return self.serve(repo, name, action, file, body)

    def serve(self, repo, name, action, file, body):
        def entry(path):
            return {
                "type": "file",
                "path": path,
                "size": len(repo.files[path]),
                "oid": hashlib.sha1(repo.files[path]).hexdigest(),
            }

        if action == "tree":
            return self.reply([entry(path) for path in repo.files]) if not file else self.refuse(404, "EntryNotFound")
        if action == "paths-info":
            return self.reply([entry(path) for path in parse_qs(body.decode())["paths"] if path in repo.files])
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                }
            )
        if action == "commit":
            if self.server.hub.refuses_commits:
                return self.reply({"error": "Storage quota exceeded"}, 400)
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repo.files[line["value"]["path"]]
            return self.reply(
                {"commitOid": repo.commit, "commitUrl": f"{self.server.hub.url}/{name}/commit/{repo.commit}"}
            )
        if action != "resolve":
            siblings = [{"rfilename": path} for path in repo.files]
            return self.reply({"id": name, "sha": repo.commit, "private": repo.private, "siblings": siblings})
        if file not in repo.files:
            return self.refuse(404, "EntryNotFound", X_Repo_Commit=repo.commit)
        content, headers = repo.files[file], {"X_Repo_Commit": repo.commit, "ETag": f'"{entry(file)["oid"]}"'}
        if window := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(content[int(window[1]) : int(window[2] or len(content)) + 1], 206, **headers)
        return self.reply(content, **headers)

    do_GET = do_HEAD = do_POST = answer
