"""A real ComfyUI on loopback with the pack installed, and a client for its queue."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from environment import ROOT

_PATIENCE_SECONDS = 300
_DEAD_WORKER = re.compile(rb"Exception in thread .*prompt_worker")
_PACK = ("__init__.py", "__main__.py", "pyproject.toml", "loaders", "nodes", "web", "example_workflows")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class JobError(Exception):
    """A job was rejected, failed or was interrupted."""


class ServerError(Exception):
    """ComfyUI did not start, or has died."""


def install_pack(base: Path, name: str = "weightlift") -> None:
    target = base / "custom_nodes" / name
    target.mkdir(parents=True)
    for part in _PACK:
        if (ROOT / part).is_dir():
            shutil.copytree(ROOT / part, target / part)
        else:
            shutil.copy(ROOT / part, target)


class Server:
    def __init__(
        self, comfyui: Path, base: Path, flags: Sequence[str] = ("--cpu",), port: int = 0, launcher: Sequence[str] = ()
    ) -> None:
        """`launcher` is what Python is given before main.py."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            port = probe.getsockname()[1]
        self.base, self.url, self.log = base, f"http://127.0.0.1:{port}", base / "server.log"
        command = [sys.executable, *launcher, str(comfyui / "main.py"), "--listen", "127.0.0.1", "--port", str(port)]
        command += flags
        command += ["--disable-api-nodes", "--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=comfyui)
        try:
            self._wait_until_up()
        except BaseException:
            self.stop()
            raise

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        try:
            with _DIRECT.open(request, timeout=_PATIENCE_SECONDS) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError:
            raise
        except OSError as error:
            raise self._failure(f"ComfyUI does not answer ({error})") from None

    def submit(self, graph: Mapping[str, Any]) -> str:
        try:
            reply = self.call("/prompt", {"prompt": graph})
        except urllib.error.HTTPError as error:
            reply = json.loads(error.read())
        details = [item["details"] for node in reply["node_errors"].values() for item in node["errors"]]
        if details or "prompt_id" not in reply:
            raise JobError("; ".join(details) or str(reply["error"]))
        return str(reply["prompt_id"])

    def result(self, job: str) -> dict[str, Any]:
        """The job's entry in the history, once it has succeeded."""
        while job not in (history := self.call(f"/history/{job}")):
            if _DEAD_WORKER.search(self.log.read_bytes()):  # the server goes on answering, and runs nothing
                raise self._failure("ComfyUI's thread that runs the jobs has died")
            time.sleep(0.02)
        for kind, detail in history[job]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                cause = detail.get("exception_message", "interrupted").strip()
                failure = JobError(f"{detail['node_type']}: {cause}")
                failure.add_note("".join(detail.get("traceback", ())))
                raise failure
        return dict(history[job])

    def run(self, graph: Mapping[str, Any]) -> dict[str, Any]:
        return self.result(self.submit(graph))

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.call("/system_stats")
            except ServerError:
                time.sleep(0.2)
            else:
                return
        raise self._failure("ComfyUI did not start")

    def _failure(self, cause: str) -> ServerError:
        time.sleep(1)  # the traceback may still be on its way into the log
        return ServerError(f"{cause}. Its log ends:\n{self.log.read_text(errors='replace')[-3000:]}")
