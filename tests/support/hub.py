"""As much of the Hub's HTTP interface as huggingface_hub needs to list and download, served from a folder."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        route = self.path.partition("?")[0]
        owner, name, _, revision, *file = (
            *route.removeprefix("/api/models").strip("/").split("/"),
            *["main"] * 2 * (route.count("/") == 4),
        )
        folder = self.server.root / owner / name
        if name == "gated":
            return self.reply(403, X_Error_Code="GatedRepo")
        if not folder.is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if route.startswith("/api/"):
            siblings = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*") if p.is_file()]
            return self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode())
        body = folder.joinpath(*file).read_bytes()
        self.server.sent += ["/".join(file)] * (self.command == "GET")
        first = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        self.server.starts += [first] * (self.command == "GET")
        tag = hashlib.sha256(body + file[-1].encode() * file[-1].endswith(".json")).hexdigest()
        part = {"Content_Range": f"bytes {first}-{len(body) - 1}/{len(body)}"} if first else {}
        return self.reply(206 if first else 200, body[first:], X_Repo_Commit=COMMIT, ETag=tag, **part)

    do_HEAD = do_GET  # noqa: N815


@contextmanager
def serving(folder, monkeypatch):
    """Serve `folder/site`, and point huggingface_hub at it with an empty cache."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.starts = folder / "site", [], []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
