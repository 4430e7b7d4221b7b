"""What `serve` and `ui` share, on an app that only counts the bytes that it is sent."""

import socket

import pytest
from fastapi import FastAPI, Request, UploadFile
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

import ltune.web
from ltune.errors import UserError
from ltune.web.guards import Guard, address_of, listen

LIMIT = 2**20


def client(host="127.0.0.1"):
    app = FastAPI()

    @app.post("/raw")
    async def raw(request: Request):
        return len(await request.body())

    @app.post("/file")
    def file(file: UploadFile):
        return file.size

    guard = Guard(app, host, LIMIT, lambda status, message: JSONResponse({"error": message}, status))
    return TestClient(guard, "http://localhost:8000")


@pytest.mark.parametrize("host", ["localhost", "LocalHost:9", "127.0.0.1:8000", "[::1]:8000", "[::1]"])
def test_this_machines_names_are_answered(host):
    assert client().post("/raw", content=b"abc", headers={"host": host, "origin": f"http://{host}"}).json() == 3


@pytest.mark.parametrize("host", ["site.example", "localhost.example:8000", "127.0.0.1.example", ""])
def test_other_names_are_refused_unless_the_server_listens_beyond_loopback(host):
    response = client().post("/raw", headers={"host": host})
    assert (response.status_code, "Host header" in response.json()["error"]) == (403, True)
    assert client("0.0.0.0").post("/raw", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("origin", ["http://site.example", "http://localhost:8001", "null"])
def test_other_sites_pages_are_refused(origin):
    assert client().post("/raw", headers={"origin": origin}).status_code == 403


def test_the_limit_holds_whether_or_not_a_body_declares_its_length():
    assert client().post("/raw", content=iter([b"x" * LIMIT])).json() == LIMIT
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + b"x" * LIMIT + b"\r\n--b--\r\n"
    for path in ("/raw", "/file"):
        for content in (part, iter([part])):
            response = client().post(path, content=content, headers={"content-type": "multipart/form-data; boundary=b"})
            assert response.status_code == 413
            assert response.json() == {"error": "The request is larger than the limit of 1 MiB."}


def test_port_zero_is_a_free_one_and_a_busy_one_is_named():
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        assert address_of(listener) == f"http://127.0.0.1:{port}"
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(UserError, match=f"Port {port} is in use"):
            listen("127.0.0.1", port)
    with pytest.raises(UserError, match="from 0 to 65535"):
        listen("127.0.0.1", 70000)


def test_a_missing_extra_gives_the_pip_line(monkeypatch):
    ltune.web.require_extra("ui")
    monkeypatch.setattr(ltune.web, "find_spec", lambda name: name != "uvicorn")
    with pytest.raises(UserError, match=r"pip install 'ltune\[web\]'"):
        ltune.web.require_extra("ui")
