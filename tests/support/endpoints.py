"""Stand-ins for models: a loopback server of OpenAI's protocol, and a script in the place of local weights."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.outcomes import Outcome
from ltune.loading.data import load_encoder


class Asked(NamedTuple):
    body: dict[str, Any]
    key: str | None
    time: float


@contextmanager
def endpoint(script):
    """Yields its url and its requests. `script` maps a request to an answer, or to (status, headers, text)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, headers, text):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(text.encode())}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(200, {}, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(Asked(body, self.headers["Authorization"], time.monotonic()))
            if isinstance(answer := script(body), str):
                answer = 200, {}, json.dumps({"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]})
            self.reply(*answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def scripted(monkeypatch, script):
    """`script` maps a local model's title and its whole prompt to an answer. Returns those prompts, as they come."""
    prompts = []

    def outcomes(model, problems, *_, **__):
        tokenizer, found = load_encoder(model.run).tokenizer, []
        for problem in problems:
            found.append(Outcome(1.0, 1, 1) if problem.example else Outcome())
            if problem.prompt:
                prompts.append((model.title, text := tokenizer.decode(problem.prompt)))
                found[-1] = found[-1]._replace(ids=tokenizer.encode(script(model.title, text)), stopped=True)
        return found

    monkeypatch.setattr(EvaluatedModel, "outcomes", outcomes)
    return prompts
