"""The server behind the chat page, as `ltune serve` has it. There is one at a time, and it ends when it is idle."""

import json
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from ltune.errors import Crashed, UserError
from ltune.run.run import Run
from ltune.supervisor import Child
from ltune.web.guards import listen

_HOST, _IDLE_SECONDS = "127.0.0.1", 600
_MAX_LENGTH, _AT_ONCE, _MAX_WAITING = 8192, 32, 128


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

    def answer(self, port: int, request: dict[str, Any]) -> Iterator[bytes]:
        """The server's events, as it sends them. A refusal is raised before the first."""
        connection = HTTPConnection(_HOST, port)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            connection.request("POST", "/v1/chat/completions", json.dumps(request | {"stream": True}), headers)
            response = connection.getresponse()
        except (OSError, HTTPException):
            raise UserError("The model has been unloaded. Send the message again.") from None
        if response.status != 200:
            with closing(connection):
                raise UserError(json.load(response)["error"]["message"])

        def events() -> Iterator[bytes]:
            """If the server ends, the page sees that the last one is missing."""
            with closing(connection), closing(response), suppress(OSError, HTTPException):
                yield from response

        return events()
