import socket

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from tunewright.errors import RecipeError
from tunewright.ui import serve
from tunewright.ui.gate import Gate


def client(password=None):
    """Calls the gate directly, with no socket."""
    return TestClient(Gate(PlainTextResponse("in"), password), base_url="http://127.0.0.1:7860")


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/en/", {}, 200),
        ("/en/", {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ("/en/", {"Host": "elsewhere.test"}, 403),
        ("/en/gradio_api/queue/join", {"Origin": "http://127.0.0.1:8000"}, 403),
        ("/en/gradio_api/file=data/a.json", {}, 403),
        ("/zh/gradio_api/file/data/a.json", {}, 403),
        ("/zh/gradio_api/proxy=x", {}, 403),
    ],
)
def test_without_a_password_only_the_local_page_is_answered(path, headers, status):
    response = client().get(path, headers=headers)
    assert response.status_code == status
    assert response.headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_a_password_guards_every_route():
    guarded = client("芝麻:open")
    logins = None, ("me", ""), ("me", "芝麻"), ("me", "芝麻:open")
    assert [guarded.get("/en/assets/a.js", auth=login).status_code for login in logins] == [401, 401, 401, 200]
    assert guarded.get("/", headers={"Authorization": "Basic ?a"}).status_code == 401


def test_another_address_needs_a_password(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
    monkeypatch.setenv("WEBUI_PASSWORD", "")
    with pytest.raises(RecipeError, match="WEBUI_PASSWORD"):
        serve()


def test_a_bad_port_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in taken.getsockname()[1], "http", 70000:
            monkeypatch.setenv("GRADIO_SERVER_PORT", str(port))
            with pytest.raises(RecipeError, match=f"port {port}: "):
                serve(host="127.0.0.1")
