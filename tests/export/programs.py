"""The real llama.cpp and Ollama, each on a loopback port. Their command-line programs may exit before they print."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.runs import free_port


def needs(program):
    if not shutil.which(program):
        assert not os.environ.get("CI"), f"CI must install {program}"
        pytest.skip(f"{program} is not on the PATH")


@contextmanager
def _serving(command, port, health, log, **options):
    """A function that asks the server."""

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=200) as response:
                return json.load(response)
        except HTTPError as error:
            error.add_note(error.read().decode())
            raise

    ask.url = f"http://127.0.0.1:{port}"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(health)
                    break
                time.sleep(0.02)
            assert server.poll() is None, log.read_text()[-1000:]
            yield ask
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(3)
            server.kill()  # llama-server now and then does not end at the first signal


def llama_cpp(model, *flags):
    needs("llama-server")
    port = free_port()
    usual = f"--host 127.0.0.1 --port {port} --offline -c 256 -t 1 -np 1 --no-warmup -fit off".split()
    return _serving(["llama-server", "-m", model, *usual, *flags], port, "health", Path("server.log"))


class Ollama:
    """It holds one model at a time."""

    def __init__(self, ask, env):
        self._ask, self._env = ask, env

    def create(self, modelfile):
        command = ["ollama", "create", "tuned", "-f", modelfile]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, check=False)
        assert not done.returncode, done.stderr[-400:]

    def chat(self, messages, tools=None, tokens=8, **body):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        return self._ask(
            "api/chat", model="tuned", messages=messages, tools=tools, stream=False, options=options, **body
        )


@contextmanager
def ollama(home):
    needs("ollama")
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1"}
    with _serving(["ollama", "serve"], port, "api/version", home / "server.log", env=env) as ask:
        yield Ollama(ask, env)
