import uuid
from datetime import timedelta

import pytest
from django.utils import timezone
from rest_framework.test import APIClient

from trainkeep_site.accounts.models import AuditEntry, Token
from trainkeep_site.accounts.tokens import create_token, find_token


def me(secret, scheme="Bearer"):
    return APIClient().get("/api/v1/me/", HTTP_AUTHORIZATION=f"{scheme} {secret}")


def test_only_a_hash_of_the_secret_is_stored(db):
    token, secret = create_token(name="ci", role="trainer", runs=["a"], actor="test")

    assert secret not in str([*Token.objects.values(), *AuditEntry.objects.values()])
    found = find_token(secret)
    assert (found, found.runs, found.created_at) == (token, ["a"], token.created_at)


def test_a_token_works_until_it_is_revoked(api):
    made = api.post("/api/v1/tokens/", {"name": "ci", "role": "trainer", "runs": ["b", "a"]}).json()
    assert me(made["secret"], "bearer").json() == {
        "name": "ci",
        "role": "trainer",
        "runs": ["a", "b"],
    }
    assert Token.objects.get(name="ci").last_used_at
    assert made["secret"] not in api.get("/api/v1/tokens/").text

    assert api.delete(f"/api/v1/tokens/{made['id']}/").status_code == 204

    refusal = me(made["secret"])
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (
        401,
        "This token is revoked.",
    )


def test_a_token_works_until_it_expires(db):
    soon = timezone.now() + timedelta(hours=1)
    _, secret = create_token(name="ci", role="viewer", expires_at=soon, actor="test")
    assert me(secret).status_code == 200

    Token.objects.update(expires_at=timezone.now())

    assert me(secret).json()["error"]["message"] == "This token is expired."


@pytest.mark.parametrize("secret", ["", "tk_0", "é", "a b c", "\0"])
def test_an_unknown_token_gets_401(api, secret):
    answer = me(secret)
    assert (answer.status_code, answer.json()["error"]["code"]) == (401, "not_authenticated")
    assert answer["WWW-Authenticate"].startswith("Bearer")


@pytest.mark.parametrize(
    "change, field",
    [
        ({"runs": []}, "runs"),
        ({"runs": ["a"], "role": "admin"}, "runs"),
        ({"expires_at": "2020-01-01T00:00:00Z"}, "expires_at"),
        ({"role": "root"}, "role"),
        ({"name": "a\nb"}, "name"),
    ],
)
def test_a_bad_token_is_not_made(api, change, field):
    answer = api.post("/api/v1/tokens/", {"name": "ci", "role": "viewer", **change})

    assert (answer.status_code, list(answer.json()["error"]["fields"])) == (400, [field])
    assert Token.objects.count() == 1


def test_a_repeated_request_makes_one_token_and_shows_its_secret_once(api):
    body = {"id": str(uuid.uuid4()), "name": "ci", "role": "viewer"}

    first, again = (api.post("/api/v1/tokens/", body) for _ in range(2))

    assert (first.status_code, again.status_code) == (201, 200)
    assert "secret" not in again.json()
    assert api.post("/api/v1/tokens/", {**body, "role": "admin"}).status_code == 409


def test_a_caller_past_the_rate_is_told_to_wait_and_others_go_on(api_as, settings):
    settings.REQUESTS_PER_MINUTE = 2
    greedy = api_as("viewer")

    answers = [greedy.get("/api/v1/me/") for _ in range(3)]

    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert answers[-1]["Retry-After"] == "30"
    assert api_as("viewer").get("/api/v1/me/").status_code == 200


def test_the_command_makes_lists_and_revokes_before_any_serve(command, tmp_path):
    where = ["--data-dir", tmp_path / "new"]
    made = command("token", "create", "ci", "--role", "trainer", "--expires", "90d", *where)

    secret = made.stdout.removesuffix("\n")
    assert secret.startswith("tk_") and secret[3:].isalnum() and not made.stderr
    assert (tmp_path / "new" / "secret-key").stat().st_mode & 0o077 == 0
    command("token", *where, "revoke", "ci")
    assert command("token", "list", *where).stdout.split("\n")[1].split()[:4] == [
        secret[:11],
        "ci",
        "trainer",
        "revoked",
    ]
