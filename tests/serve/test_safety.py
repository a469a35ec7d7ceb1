"""Authentication, Host validation, request limits and TLS of the servers."""

import shutil
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from support.mock_endpoint import serve_application
from support.scripted_episodes import play_episode
from support.servers import COUNTER_SOURCE, start_env_server

from rollforge import InputError
from rollforge.cli.main import main
from rollforge.config.serve import ServerSettings
from rollforge.openai_api.http_errors import HttpError
from rollforge.serve.listener import open_listener
from rollforge.serve.middleware import AccessMiddleware
from rollforge.serve.model.routes import ModelRoutes
from rollforge.serve.model.server import run_http_server

TOKEN = "a-long-enough-secret"


@pytest.fixture(autouse=True)
def counter_env_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLFORGE_TOKEN", raising=False)
    Path("counter.py").write_text(COUNTER_SOURCE)


def test_non_loopback_host_requires_token_or_allowed_network(capsys):
    assert main(["serve", "env", "sums", "--host", "0.0.0.0"]) == 2
    assert "ROLLFORGE_TOKEN" in capsys.readouterr().err


def test_token_that_is_invalid_header_value_is_rejected(monkeypatch):
    monkeypatch.setenv("ROLLFORGE_TOKEN", f"{TOKEN}\n{TOKEN}")
    with pytest.raises(InputError, match="one line of ASCII"):
        play_episode("http://127.0.0.1:1", {}, "")


def test_token_is_required_on_all_routes_except_health(monkeypatch):
    monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
    with start_env_server("counter.py:Counter") as server:
        assert [
            server.send_request(path)[0] for path in ("/health", "/metrics", "/openapi.json", "/rollforge/tasks/train")
        ] == [
            200,
            401,
            401,
            401,
        ]
        assert [
            server.send_request("/rollforge", Authorization=f"Bearer {token}")[0] for token in (TOKEN, TOKEN[:-1], "é")
        ] == [
            200,
            401,
            401,
        ]
        assert play_episode(server.env, {"target": 0}, "").reward == 2
        monkeypatch.delenv("ROLLFORGE_TOKEN")
        with pytest.raises(InputError, match="asks for a token"):
            play_episode(server.env, {"target": 0}, "")
    monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
    for network, status in (("127.0.0.0/8", 200), ("10.0.0.0/8", 401)):
        with start_env_server("sums", "--allow-network", network) as server:
            assert server.send_request("/rollforge")[0] == status


@contextmanager
def serve_foreign_server(make_response):
    """Yield the URL of a server that returns `make_response(request)`, and the list of headers that it receives."""
    received_headers = []

    async def handle_request(request):
        received_headers.append(dict(request.headers))
        return make_response(request)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", handle_request)
    with serve_application(application) as url:
        yield url, received_headers


def test_token_is_not_sent_to_nemo_gym_server(monkeypatch):
    def make_response(request):
        bodies = {"/openapi.json": {"paths": {"/verify": {}}}, "/seed_session": {}, "/verify": {"reward": 1}}
        return web.json_response(bodies.get(request.path), status=200 if request.path in bodies else 404)

    monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
    with serve_foreign_server(make_response) as (url, received_headers):
        assert play_episode(url, {}, "").reward == 1
    assert TOKEN not in str(received_headers)


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [(401, {"WWW-Authenticate": "Bearer"}, "sent to no other server"), (307, {"Location": "/other"}, "is neither")],
)
def test_token_is_not_sent_after_foreign_challenge_or_redirect(monkeypatch, status, headers, message):
    monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
    with (
        serve_foreign_server(lambda _: web.Response(status=status, headers=headers)) as (url, received_headers),
        pytest.raises(InputError, match=message),
    ):
        play_episode(url, {}, "")
    assert TOKEN not in str(received_headers)


def test_token_is_sent_only_to_challenging_server_and_never_logged(monkeypatch):
    monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
    with (
        start_env_server("sums") as server,
        serve_foreign_server(lambda _: web.json_response({})) as (url, received_headers),
    ):
        for header in (f"Authorization Bearer {TOKEN}", f"Authorization: {TOKEN}\0", f"Authorization: {TOKEN * 500}"):
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
                connection.sendall(f"GET /rollforge HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
                assert b" 400 " in connection.recv(100)
        assert TOKEN not in server.stderr_text
        with pytest.raises(InputError, match="does not serve the same environment"):
            play_episode(f"{server.url},{url}", {}, "")
    assert TOKEN not in str(received_headers)


def test_browser_requests_invalid_bodies_and_overload_are_rejected():
    with start_env_server("counter.py:Counter", "--max-requests", 1) as server:
        for headers in (
            {"Origin": "http://page.example"},
            {"Sec_Fetch_Site": "cross-site"},
            {"Host": "page.example"},
            {"Host": "127.0.0.1.page.example"},
            {"Host": "a:b["},
        ):
            assert server.send_request("/seed_session", {"target": 1}, **headers)[0] == 403
            assert server.send_request("/rollforge/tasks/train", **headers)[0] == 403
        assert [server.send_request("/rollforge", Host=host)[0] for host in ("localhost", "0.0.0.0:1", "[::1]:1")] == [
            200
        ] * 3
        assert server.send_request("/verify", b"{}", Content_Length=str(17 << 20))[0] == 413
        for body in (b"[" * 100_000, b'{"a":' * 70 + b"1" + b"}" * 70, b"[]", b"\xff", b'{"response": 1}'):
            assert server.send_request("/verify", body)[0] == 422
        assert server.send_request("/verify", b"{}" * 20, Content_Encoding="gzip")[0] in (400, 422)
        invalid_message = {"role": "assistant", "content": "", "reasoning_content": 1}
        assert (
            server.send_request("/verify", {"target": 1, "response": {"output": [invalid_message, invalid_message]}})[0]
            == 422
        )
        assert server.send_request("/no_such_tool", {})[:2] == (404, {"detail": "Not Found"})

        cookie = server.send_request("/seed_session", {"target": 1, "seconds": 2})[2]["Set-Cookie"].split(";")[0]
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(server.send_request, "/add", {"amount": 1}, Cookie=cookie)
            while not Path("calls").exists():
                time.sleep(0.01)
            assert (server.send_request("/rollforge")[0], server.send_request("/health")[0], slow.result()[0]) == (
                429,
                200,
                200,
            )


def test_allowed_network_requires_known_host_header():
    middleware = AccessMiddleware(
        ServerSettings(host="0.0.0.0", allow_network="10.0.0.0/24", allow_host="Envs.internal")
    )

    def get_error_status(host):
        request = make_mocked_request("GET", "/rollforge/tasks/train", {"Host": host}).clone(remote="10.0.0.7")
        try:
            middleware._check_request(request)
        except HttpError as error:
            return error.status

    hosts = ["10.0.0.1:8000", "envs.internal:8000", socket.gethostname(), "page.example:8000", "envs.internal.example"]
    assert list(map(get_error_status, hosts)) == [None, None, None, 403, 403]


def test_incomplete_request_times_out(monkeypatch):
    monkeypatch.setattr("rollforge.serve.middleware.READ_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("rollforge.serve.listener.IDLE_TIMEOUT_SECONDS", 0.5)
    request_head = b"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    settings = ServerSettings(port=0)
    with open_listener(settings) as listener, run_http_server(ModelRoutes(None, settings), settings, listener):
        for request_bytes, expected_response in ((request_head + b"\r\n{", b"HTTP/1.1 408"), (request_head, b"")):
            with socket.create_connection(listener.getsockname(), timeout=20) as client:
                client.sendall(request_bytes)
                assert client.recv(12) == expected_response


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_server_is_reachable_only_with_trusted_certificate():
    certificate_flags = [
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-keyout",
        "key.pem",
        "-out",
        "cert.pem",
    ]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *certificate_flags],
        check=True,
        capture_output=True,
    )
    with start_env_server("sums", "--tls-cert", "cert.pem", "--tls-key", "key.pem") as server:
        assert server.send_request("/health", context=ssl.create_default_context(cafile="cert.pem"))[0] == 200
        with pytest.raises(InputError, match="CERTIFICATE_VERIFY_FAILED"):
            play_episode(server.env, {"answer": "1"}, "1")


def test_env_server_conforms_to_openapi_document():
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    Path("lenient.py").write_text(
        COUNTER_SOURCE.replace("row['target']", "row.get('target')").replace('["target"]', '.get("target")')
    )
    with start_env_server("lenient.py:Counter") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            checks,
        ]
        process = subprocess.run(
            [*command, "--max-examples", "25", "--seed", "1", "--phases", "coverage,fuzzing"],
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout[-3000:] + server.stderr_text[-2000:]
