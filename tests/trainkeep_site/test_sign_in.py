import pytest
from django.core.exceptions import ValidationError
from django.test import Client
from django.utils import timezone

from tests.trainkeep_site.conftest import PASSWORD
from trainkeep_site.accounts import sign_in, users
from trainkeep_site.accounts.models import AuditEntry, SignInAttempt


def attempt(password, username="ada", address="192.0.2.1", client=None, **extra):
    form = {"username": username, "password": password}
    return (client or Client()).post("/sign-in/", form, REMOTE_ADDR=address, **extra).status_code


def test_guessing_is_stopped_even_for_the_right_password_until_the_window_passes(make_user):
    make_user()

    assert [attempt("wrong") for _ in range(6)] == [200] * 5 + [429]
    assert attempt(PASSWORD) == 429
    assert attempt(PASSWORD, address="192.0.2.2") == 302
    SignInAttempt.objects.update(at=timezone.now() - sign_in.WINDOW)
    assert attempt(PASSWORD) == 302


def test_one_address_cannot_try_many_names_nor_many_addresses_one_name(make_user, monkeypatch):
    monkeypatch.setattr(sign_in, "TRIES_PER_ADDRESS", 3)
    monkeypatch.setattr(sign_in, "TRIES_PER_NAME", 3)

    assert [attempt("wrong", username=f"u{n}") for n in range(4)] == [200, 200, 200, 429]
    assert [attempt("wrong", address=f"198.51.100.{n}") for n in range(4)] == [200, 200, 200, 429]


@pytest.mark.parametrize("behind_proxy, address", [(True, "192.0.2.9"), (False, "192.0.2.1")])
def test_only_the_proxy_is_believed_about_the_address(db, settings, behind_proxy, address):
    settings.BEHIND_PROXY = behind_proxy

    attempt("wrong", HTTP_X_FORWARDED_FOR="192.0.2.7, 192.0.2.9")

    assert SignInAttempt.objects.get().address == address


def test_a_login_needs_the_csrf_token_to_write(make_user):
    client = Client(enforce_csrf_checks=True)
    client.force_login(make_user())

    assert client.get("/api/v1/me/").json()["name"] == "ada"
    assert client.post("/api/v1/incidents/", {"title": "x"}, "application/json").status_code == 403


@pytest.mark.parametrize(
    "change",
    [
        lambda user: users.update_user(user, is_active=False, actor="test"),
        lambda user: users.set_password(user, "another long phrase", actor="test"),
    ],
)
def test_a_new_password_or_a_disabled_account_ends_the_session(client, make_user, change):
    user = make_user()
    client.force_login(user)

    change(user)

    assert client.get("/api/v1/me/").status_code == 401


def test_the_last_admin_stays_one(api, make_user):
    make_user(role="admin")
    assert api.patch("/api/v1/users/ada/", {"role": "viewer"}).status_code == 400
    assert api.patch("/api/v1/users/ada/", {"is_active": False}).status_code == 400

    make_user("bo", role="admin")

    assert api.patch("/api/v1/users/ada/", {"role": "viewer"}).json()["role"] == "viewer"


@pytest.mark.parametrize(
    "username, password", [("ADA", PASSWORD), ("bo", "password"), ("a b", PASSWORD)]
)
def test_a_taken_name_or_a_weak_password_is_refused(make_user, username, password):
    make_user()
    with pytest.raises(ValidationError):
        users.create_user(username=username, role="viewer", password=password, actor="test")


def test_the_audit_log_has_sign_ins_changes_and_refusals_but_no_password(api, api_as, make_user):
    make_user()
    viewer, oncall = api_as("viewer"), api_as("oncall")
    incident = api.post("/api/v1/incidents/", {"title": "x"}).json()["id"]
    AuditEntry.objects.all().delete()

    attempt("a wrong guess")
    attempt(PASSWORD)
    viewer.get("/api/v1/incidents/")
    viewer.patch(f"/api/v1/incidents/{incident}/", {"title": "y"})
    oncall.patch(f"/api/v1/incidents/{incident}/", {"title": "y"})

    log = api.get("/api/v1/audit-log/")
    assert [(e["actor"], e["action"], e["target"]) for e in reversed(log.json()["results"])] == [
        ("ada", "sign_in.failed", ""),
        ("ada", "request", "POST /sign-in/"),
        ("viewer", "request.refused", f"PATCH /api/v1/incidents/{incident}/"),
        ("oncall", "request", f"PATCH /api/v1/incidents/{incident}/"),
    ]
    assert PASSWORD not in log.text and "wrong guess" not in log.text
    assert len(api.get("/api/v1/audit-log/?actor=viewer").json()["results"]) == 1
