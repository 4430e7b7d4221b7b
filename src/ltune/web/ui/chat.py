"""The `ltune serve` process behind the chat page. There is one at a time, and it ends when it is no longer used."""

import json
import os
import secrets
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ltune.errors import UserError
from ltune.web.ui.jobs import LTUNE

_IDLE_SECONDS = 600


class _Server(NamedTuple):
    weights: tuple[Path, float]
    process: subprocess.Popen[str]
    address: str


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder, self._key = folder, secrets.token_urlsafe()
        self._loading = threading.Lock()
        self._server: _Server | None = None
        self._process: subprocess.Popen[str] | None = None
        """Also while it loads."""
        self._idle: threading.Timer | None = None

    def close(self) -> None:
        process, self._process, self._server = self._process, None, None
        if process:
            process.kill()
            process.wait()

    def _start(self, weights: tuple[Path, float], on_cpu: bool) -> _Server:
        variables = os.environ | {"LTUNE_API_KEY": self._key} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("a+", errors="replace") as errors:
            (link := Path(scratch, "tuned")).symlink_to(
                weights[0]
            )  # its name is the model's id, and a run may be "base"
            command = [*LTUNE, "serve", str(link), "--port", "0"]
            self._process = process = subprocess.Popen(
                command, cwd=self._folder, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True
            )
            assert process.stdout
            with process.stdout as output:
                if address := output.readline().strip():
                    return _Server(weights, process, address)
            process.wait()
            errors.seek(0)
            cause = errors.read().rpartition("Error: ")[2].strip()[-2000:]
        raise UserError(cause if process.returncode > 0 else "The model was unloaded before it was ready. Try again.")

    def load(self, run: Path, changed: float, on_cpu: bool) -> str:
        """Returns the server's address. `changed` tells one state of the run's weights from the next."""
        with self._loading:
            server = self._server
            if not server or server.weights != (run, changed) or server.process.poll() is not None:
                self.close()
                self._server = server = self._start((run, changed), on_cpu)
            if self._idle:
                self._idle.cancel()
            self._idle = threading.Timer(_IDLE_SECONDS, self.close)
            self._idle.daemon = True
            self._idle.start()
            return server.address

    def answer(self, address: str, request: dict[str, Any]) -> Iterator[bytes]:
        """The server's events, as it sends them. A refusal is raised before the first."""
        place = urlsplit(address)
        connection = HTTPConnection(place.netloc)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            connection.request(
                "POST", f"{place.path}/chat/completions", json.dumps(request | {"stream": True}), headers
            )
            response = connection.getresponse()
        except (OSError, HTTPException):
            raise UserError("The model has been unloaded. Send the message again.") from None
        if response.status != 200:
            with closing(connection):
                raise UserError(json.load(response)["error"]["message"])

        def events() -> Iterator[bytes]:
            with closing(connection), closing(response):
                try:
                    yield from response
                except (OSError, HTTPException):
                    return  # the page sees that the last event is missing

        return events()
