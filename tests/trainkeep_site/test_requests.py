"""Limits, malformed bodies and the error shape."""

import base64
import contextlib
import http.client
import json
import socket
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from django.db import OperationalError

from kb.models.incident import Incident
from tests.support.waiting import free_port
from trainkeep_site.core.names import SYSTEM_ACTOR


def post(api, body, content_type="application/json"):
    return api.generic("POST", "/api/v1/incidents/", body, content_type)


@pytest.mark.parametrize(
    "body, words",
    [
        (b'{"title": ', "not valid JSON"),
        (b'{"title": "\xff"}', "not valid JSON"),
        (b'{"title": "x", "details": {"loss": NaN}}', "not a finite number"),
        (b'{"title": "x", "details": {"loss": 1e999}}', "not a finite number"),
        (b'{"title": "x", "step": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[" * 33 + b"]" * 33, "nested more than 32"),
        (b"[" * 100_000, "nested more than 32"),
        (b"[" * 32 + b"]" * 32, "Expected a dictionary"),
        (b'{"title": "\\ud800"}', "title"),
    ],
    ids=range(9),
)
def test_a_malformed_body_gets_400_and_stores_nothing(api, body, words):
    answer = post(api, body)

    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "invalid")
    assert words in answer.json()["error"]["message"]
    assert not Incident.objects.exists()


def test_a_nested_field_is_named_by_its_path(api):
    answer = api.post("/api/v1/tokens/", {"name": "a", "role": "viewer", "runs": ["a", {}]})

    assert list(answer.json()["error"]["fields"]) == ["runs.1"]


def test_every_refusal_has_the_one_shape(api):
    answers = {
        "not_found": api.get("/api/v1/nothing/"),
        "method_not_allowed": api.delete("/api/v1/me/"),
        "not_acceptable": api.get("/api/v1/me/", HTTP_ACCEPT="text/csv"),
        "unsupported_media_type": post(api, "title=x", "application/x-www-form-urlencoded"),
    }
    for code, answer in answers.items():
        error = answer.json()["error"]
        assert (error["code"], error["fields"]) == (code, {}) and error["message"]


def test_a_write_without_the_final_slash_is_refused_not_redirected_into_a_get(api):
    answer = api.post("/api/v1/incidents", {"title": "x"})

    assert answer.status_code == 404
    assert "end with a slash" in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    "fault, status", [(OperationalError("secret"), 503), (KeyError("secret"), 500)]
)
def test_a_fault_of_the_server_keeps_the_shape_and_tells_nothing(api, monkeypatch, fault, status):
    def fail(secret):
        raise fault

    monkeypatch.setattr("trainkeep_site.accounts.authentication.find_token", fail)
    api.raise_request_exception = False

    answer = api.get("/api/v1/me/")

    assert answer.status_code == status
    assert answer.json()["error"]["message"] and "secret" not in answer.text


def test_a_page_says_that_the_database_is_down(client, make_user, monkeypatch):
    def fail(request):
        raise OperationalError("secret")

    client.force_login(make_user())
    client.raise_request_exception = False
    monkeypatch.setattr("django.contrib.auth.get_user", fail)

    answer = client.get("/")

    assert answer.status_code == 503
    assert "database is unavailable" in answer.text and "secret" not in answer.text


def test_only_probes_and_metrics_answer_under_any_host_name(api, settings):
    settings.ALLOWED_HOSTS = ["trainkeep.example"]

    def status(path):
        return api.get(path, HTTP_HOST="127.0.0.1:8000").status_code

    assert [status(path) for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert [status(path) for path in ("/api/v1/me/", "/sign-in/")] == [400] * 2


def test_a_chunked_body_is_read(server):
    chunks = iter([b'{"title": ', b'"in chunks"}'])

    answer = server.post("incidents/", data=chunks, headers={"Content-Type": "application/json"})

    assert (answer.status_code, answer.json()["title"]) == (201, "in chunks")


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = {"Content-Type": "application/json", "Content-Length": str(2**25 + 1)}
    connection.request("POST", "/api/v1/incidents/", headers=headers)

    answer = connection.getresponse()

    assert answer.status == 413
    assert json.load(answer)["error"]["message"] == "The body is larger than the limit of 32 MiB."
    connection.close()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_it_all_still_reads_the_refusal(server, chunked):
    body = b" " * (40 * 2**20)
    headers = {"Content-Type": "application/json"}

    request = Request(f"{server.url}/api/v1/incidents/", iter([body]) if chunked else body, headers)

    with pytest.raises(HTTPError) as refusal:
        urlopen(request, timeout=60)

    assert json.load(refusal.value)["error"]["code"] == "too_large"


def test_clients_that_die_in_mid_request_do_not_keep_the_threads(server):
    port = free_port()
    few = {"TRAINKEEP_WEB_THREADS": "2", "TRAINKEEP_WEB_SILENCE_SECONDS": "1"}
    web = server.spawn("web", f"--port={port}", env=few)
    url = f"http://127.0.0.1:{port}/healthz"

    def answers():
        with contextlib.suppress(OSError):
            return urlopen(url, timeout=60).status == 200

    server.wait_until(answers)
    head = f"POST /api/v1/incidents/ HTTP/1.1\r\nAuthorization: Bearer {server.token}\r\n"
    begun_body = f"{head}Host: a\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{{"
    silent = [socket.create_connection(("127.0.0.1", port), timeout=60) for _ in range(4)]
    for client, sent in zip(silent, [head, begun_body] * 2, strict=True):
        client.sendall(sent.encode())

    assert answers()
    assert silent[1].recv(12) == b"HTTP/1.1 400"
    for client in silent:
        client.close()
    web.terminate()


def test_what_real_users_bring_is_within_the_limits(api, settings):
    files = [
        {"path": f"model/__{n}_0.distcp", "size": 2**32, "digest": f"blake3:{n:064x}"}
        for n in range(20_000)
    ]
    nodes = [f"gpu-{n:05}.cluster" for n in range(12_500)]
    checkpoint = {"run": "big", "step": 1, "uri": f"{settings.STORAGE_ROOTS[0]}/1", "files": files}

    assert api.post("/api/v1/runs/big/attempts/", {"nodes": nodes}).status_code == 201
    assert api.post("/api/v1/checkpoints/", checkpoint).status_code == 201


def test_pages_allow_nothing_inline_or_from_elsewhere(client, db):
    policy = client.get("/sign-in/")["Content-Security-Policy"]

    assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy


def test_a_token_gets_the_same_headers_refusals_and_audit_as_a_browser(server):
    viewer = server.create_token("viewer")

    refused = server.post("incidents/", {"title": "Not mine to log"}, token=viewer)

    assert refused.status_code == 403
    assert refused.headers["X-Content-Type-Options"] == "nosniff"
    assert "default-src 'none'" in refused.headers["Content-Security-Policy"]
    entries = server.get("audit-log/").json()["results"]
    assert ("viewer", "request.refused") in [(each["actor"], each["action"]) for each in entries]
    assert server.get("nothing/").json()["error"]["code"] == "not_found"
    assert server.get("/settings/users/", allow_redirects=False).status_code == 302


@pytest.mark.parametrize("route", ["runs", "checkpoints", "incidents", "nodes", "audit-log"])
@pytest.mark.parametrize("inside", [b"o=x", b"p=x", b"p=" + b"9" * 30, b"o=" + b"9" * 30])
def test_a_made_up_cursor_gets_a_page_or_a_400_that_names_it(api, route, inside):
    answer = api.get(f"/api/v1/{route}/", {"cursor": base64.b64encode(inside).decode()})

    assert answer.status_code == 200 or list(answer.json()["error"]["fields"]) == ["cursor"]


def test_no_token_can_sign_as_the_service(api):
    answer = api.post("/api/v1/tokens/", {"name": SYSTEM_ACTOR, "role": "oncall"})

    assert list(answer.json()["error"]["fields"]) == ["name"]
