"""The server behind Chat and Search, as `ltune serve` has it. There is one at a time, and it ends when it is idle."""

import json
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from ltune.errors import Crashed, UserError
from ltune.run.run import Run
from ltune.supervisor import Child
from ltune.web.guards import listen

_HOST, _IDLE_SECONDS = "127.0.0.1", 600
_MAX_LENGTH, _AT_ONCE, _MAX_WAITING = 8192, 32, 128
_UNLOADED = "The model has been unloaded. Try again."


@cache
def _serving(path: Path, trust_code: bool, key: str) -> int:
    """In the child. Returns the port."""
    from ltune.web.serving.app import create_server
    from ltune.web.serving.models import load_models
    from ltune.web.serving.worker import Worker

    models, listener = load_models({"tuned": Run(path, trust_code)}, _MAX_LENGTH), listen(_HOST, 0)
    worker = Worker(models, _AT_ONCE, _MAX_WAITING)

    def work() -> None:
        with worker.working():
            create_server(models, worker, _HOST, key).run([listener])

    threading.Thread(target=work, daemon=True).start()
    return listener.getsockname()[1]


class Chat:
    def __init__(self, folder: Path, trust_code: bool) -> None:
        self._folder, self._trust_code, self._key = folder, trust_code, secrets.token_urlsafe()
        self._loading = threading.Lock()
        self._child, self._weights = Child(), object()

    def close(self) -> None:
        self._child.kill()

    def load(self, path: Path, changed: float, on_cpu: bool) -> int:
        """Returns the server's port. `changed` tells one state of the run's weights from the next."""
        with self._loading:
            if self._weights != (path, changed) or not self._child.is_running:
                self.close()
                variables = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
                self._child, self._weights = Child(None, self._folder, variables, _IDLE_SECONDS), (path, changed)
            try:
                return self._child.call(_serving, path, self._trust_code, self._key)
            except Crashed as error:
                unloaded = "The model was unloaded before it was ready. Try again."
                raise UserError(str(error) if error.code is None else unloaded) from None

    def _post(self, port: int, route: str, request: dict[str, Any]) -> tuple[HTTPConnection, HTTPResponse]:
        """A refusal is raised."""
        connection = HTTPConnection(_HOST, port)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            connection.request("POST", route, json.dumps(request), headers)
            response = connection.getresponse()
        except (OSError, HTTPException):
            raise UserError(_UNLOADED) from None
        if response.status != 200:
            with closing(connection):
                raise UserError(json.load(response)["error"]["message"])
        return connection, response

    def embed(self, port: int, model: str, texts: list[str], kind: str) -> list[list[float]]:
        """Each of unit length."""
        connection, response = self._post(port, "/v1/embeddings", {"model": model, "input": texts, "input_type": kind})
        try:
            with closing(connection):
                return [entry["embedding"] for entry in json.load(response)["data"]]
        except (OSError, HTTPException):
            raise UserError(_UNLOADED) from None

    def answer(self, port: int, request: dict[str, Any]) -> Iterator[bytes]:
        """The server's events, as it sends them. A refusal is raised before the first."""
        connection, response = self._post(port, "/v1/chat/completions", request | {"stream": True})

        def events() -> Iterator[bytes]:
            """If the server ends, the page sees that the last one is missing."""
            with closing(connection), closing(response), suppress(OSError, HTTPException):
                yield from response

        return events()
