"""Just enough of the Hub's HTTP interface, on loopback, for the real clients to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml


class MockHub:
    def __init__(self):
        self.repos = {}  # (kind, id) -> {path: bytes}
        self.private = {}
        self.blobs = {}
        self.refusals = {}  # id -> (status, message, error code), the response to every request for that repository
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Bound", (Handler,), {"hub": self}))
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def get_files(self, repo, kind="model"):
        return self.repos[kind, repo]


def compute_sha(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    hub: MockHub

    def log_message(self, *_):
        pass

    def send_reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route_request(self):
        hub, path = self.hub, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/repos/create":
            request = json.loads(body)
            kind, repo = request.get("type") or "model", f"{request.get('organization') or 'user'}/{request['name']}"
            hub.repos.setdefault((kind, repo), {})
            hub.private.setdefault(repo, bool(request.get("private") or request.get("visibility") == "private"))
            return self.send_reply({"url": f"{hub.url}/{'datasets/' if kind == 'dataset' else ''}{repo}"})
        if path == "/api/validate-yaml":
            yaml.safe_load(json.loads(body)["content"].split("---")[1])
            return self.send_reply({})
        if path.endswith("/info/lfs/objects/batch"):
            requested = json.loads(body)["objects"]
            uploads = [blob | {"actions": {"upload": {"href": f"{hub.url}/lfs/{blob['oid']}"}}} for blob in requested]
            return self.send_reply({"transfer": "basic", "objects": uploads})
        if path.startswith("/lfs/"):
            hub.blobs[path.removeprefix("/lfs/")] = body
            return self.send_reply({})

        match = re.fullmatch(r"(?:/api)?(?:/(model|dataset)s)?/([^/]+/[^/]+)(?:/([^/]+)(?:/[^/]+)?/?(.*))?", path)
        if match and match[2] in hub.refusals:
            status, message, code = hub.refusals[match[2]]
            return self.send_reply({"error": message}, status, X_Error_Message=message, X_Error_Code=code)
        if not match or (match[1] or "model", match[2]) not in hub.repos:
            return self.send_reply({"error": "no such repository"}, 404, X_Error_Code="RepoNotFound")
        return self.serve_repository(hub.get_files(match[2], match[1] or "model"), match[2], match[3], match[4], body)

    def serve_repository(self, files, repo, verb, name, body):
        commit = compute_sha(repo, sorted(files.items()))
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": compute_sha(data)} for path, data in files.items()
        ]
        directories = {path.rpartition("/")[0] for path in files} - {""}
        entries += [{"type": "directory", "path": path, "oid": compute_sha(path)} for path in directories]
        if verb in (None, "revision"):
            siblings, is_private = [{"rfilename": path} for path in files], self.hub.private.get(repo, False)
            return self.send_reply({"id": repo, "sha": commit, "siblings": siblings, "private": is_private})
        if verb == "branch":
            return self.send_reply({})
        if verb == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith((".parquet", ".safetensors")) else "regular" for path in paths]
            rows = zip(paths, modes, strict=True)
            return self.send_reply({"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in rows]})
        if verb == "commit":
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif line["key"] == "lfsFile":
                    files[value["path"]] = self.hub.blobs[value["oid"]]
                elif line["key"] == "deletedFile":
                    del files[value["path"]]
            commit = compute_sha(repo, sorted(files.items()))
            return self.send_reply({"commitUrl": f"{self.hub.url}/{repo}/commit/{commit}", "commitOid": commit})
        if verb == "paths-info":
            return self.send_reply([entry for entry in entries if entry["path"] in unquote(body.decode())])
        if verb == "tree" and (not name or name in directories):
            recursive = "recursive=true" in self.path.lower()
            descendants = [entry for entry in entries if entry["path"].startswith(f"{name}/" if name else "")]
            return self.send_reply(
                [entry for entry in descendants if recursive or entry["path"].rpartition("/")[0] == name]
            )
        if verb == "resolve" and name in files:
            start, stop = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            data = files[name][int(start) : int(stop) + 1 if stop else None]
            return self.send_reply(data, ETag=f'"{compute_sha(files[name])}"', X_Repo_Commit=commit)
        return self.send_reply({"error": "no such entry"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_GET = do_HEAD = do_POST = do_PUT = route_request
