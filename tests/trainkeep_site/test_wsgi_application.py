"""Registrations through the whole WSGI stack, with its middleware."""

import io
import json
import uuid
from types import SimpleNamespace
from wsgiref.util import setup_testing_defaults

import pytest
from django.core.wsgi import get_wsgi_application
from django.db import connection

from registry.attempts.recording import start_attempt
from registry.models.checkpoint import Checkpoint
from trainkeep_site.accounts.models import AuditEntry
from trainkeep_site.accounts.tokens import create_token, revoke_token


def token(role="trainer", **more):
    return create_token(name="trainer", role=role, actor="test", **more)


@pytest.fixture
def post(transactional_db, settings):
    """Has registered step 1."""
    settings.STORAGE_ROOTS, settings.ALLOWED_HOSTS = ["/store"], ["127.0.0.1"]
    application = get_wsgi_application()
    attempt, usual_secret = start_attempt("llm", nodes=["n1"])[0], token()[1]

    def send(step, secret=usual_secret, raw=None, environ=None, **fields):
        usual = {"run": "llm", "attempt": str(attempt.id), "step": step, "uri": f"/store/{step}"}
        body = raw or json.dumps(usual | fields).encode()
        request = {
            "REQUEST_METHOD": "POST",
            "PATH_INFO": "/api/v1/checkpoints/",
            "CONTENT_TYPE": "application/json",
            "CONTENT_LENGTH": str(len(body)),
            "HTTP_AUTHORIZATION": f"Bearer {secret}",
            "wsgi.input": io.BytesIO(body),
        } | (environ or {})
        setup_testing_defaults(request)
        answer = SimpleNamespace()

        def start_response(status, headers):
            answer.status, answer.headers = status, dict(headers)

        answer.body = b"".join(application(request, start_response))
        return answer

    send.first = send(1)
    return send


def test_a_repeated_registration_gets_the_same_answer(post):
    again, second = post(1), post(2)

    assert (again.status, again.body) == ("200 OK", post.first.body)
    assert (second.status, second.headers.keys()) == ("201 Created", post.first.headers.keys())
    assert json.loads(second.body)["id"] == str(Checkpoint.objects.get(step=2).id)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"secret": "tk_unknown"}, 401, "not known"),
        ({"raw": b"{"}, 400, "not valid JSON"),
        ({"uri": "/etc"}, 400, "outside the storage roots"),
        ({"stepp": 1}, 400, "Unknown field"),
        ({"run": "other"}, 400, "has no attempt"),
        ({"environ": {"HTTP_HOST": "elsewhere.example"}}, 400, "invalid"),
        ({"environ": {"CONTENT_TYPE": "text/plain"}}, 415, "text/plain"),
    ],
)
def test_a_refusal_is_the_usual_one_however_often_it_is_earned(post, change, status, words):
    for answer in (post(2, **change), post(2, **change)):
        assert answer.status.startswith(str(status)) and words in answer.body.decode()
    assert Checkpoint.objects.count() == 1


@pytest.mark.parametrize("limits", [{"role": "viewer"}, {"runs": ["other"]}])
def test_a_token_without_the_right_is_refused_and_audited(post, limits):
    assert post(2, token(**limits)[1]).status == "403 Forbidden"
    assert AuditEntry.objects.filter(action="request.refused").count() == 1
    assert Checkpoint.objects.count() == 1


def test_a_revocation_holds_at_once(post):
    made, secret = token()
    assert post(2, secret).status == "201 Created"

    revoke_token(made, actor="test")

    assert post(3, secret).status == "401 Unauthorized"


def test_an_id_cannot_be_used_for_another_body(post):
    key = str(uuid.uuid4())

    assert [post(step, id=key).status for step in (2, 3)] == ["201 Created", "409 Conflict"]


def test_the_rate_is_limited(post, settings):
    settings.REQUESTS_PER_MINUTE, secret = 2, token()[1]

    assert [post(step, secret).status[:3] for step in (2, 3, 4)] == ["201", "201", "429"]


def test_a_refused_request_counts_once_against_the_rate_limit(post, settings):
    settings.REQUESTS_PER_MINUTE, secret = 3, token()[1]

    answers = [post(2, secret, uri="/etc").status[:3] for _ in range(4)]

    assert answers == ["400", "400", "400", "429"]


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has no connection to lose")
def test_a_connection_that_died_while_idle_is_replaced_unseen(post):
    with connection.Database.connect(**connection.get_connection_params()) as other:
        other.execute(
            f"SELECT pg_terminate_backend({connection.connection.info.backend_pid}, 9999)"
        )

    answer = post(2)

    assert answer.status == "201 Created"
