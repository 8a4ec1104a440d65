from dataclasses import replace

import pytest
from django.test import Client

from tests.support.waiting import free_port
from tests.trainkeep_site.oidc_provider import Provider, new_key
from trainkeep_site.accounts.models import AuditEntry, User
from trainkeep_site.accounts.oidc_settings import oidc_settings
from trainkeep_site.accounts.tokens import create_token
from trainkeep_site.core.config import environment


@pytest.fixture(scope="module")
def provider():
    with Provider() as running:
        yield running
        running.shutdown()


@pytest.fixture
def sign_in(db, provider, settings, monkeypatch):
    """Go through the whole exchange; return who the API then sees, and the last redirect."""
    monkeypatch.setenv("TRAINKEEP_OIDC_ISSUER", provider.url)
    monkeypatch.setenv("TRAINKEEP_OIDC_CLIENT_ID", "trainkeep")
    monkeypatch.setenv("TRAINKEEP_OIDC_CLIENT_SECRET", "s")
    monkeypatch.setenv("TRAINKEEP_OIDC_ONCALL_GROUPS", "sre, infra")
    monkeypatch.setenv("TRAINKEEP_OIDC_VIEWER_GROUPS", "staff")
    settings.OIDC = oidc_settings(environment())

    def go(onward="", **claims):
        client = Client()
        outward = client.get("/sign-in/oidc/", {"next": onward})
        claims = {"preferred_username": "ada", "groups": ["staff"], **claims}
        back = client.get(provider.approve(outward.url, **claims))
        return client.get("/api/v1/me/").json(), back.url

    return go


def test_the_role_follows_the_groups_at_every_sign_in(sign_in):
    assert sign_in("/api/docs/", groups=["staff", "infra"]) == (
        {"name": "ada", "role": "oncall", "runs": None},
        "/api/docs/",
    )
    assert sign_in(groups="staff")[0]["role"] == "viewer"
    assert sign_in(groups=[])[0]["error"]["code"] == "not_authenticated"
    assert User.objects.count() == 1
    sign_ins = AuditEntry.objects.filter(actor="ada").order_by("id")
    assert [entry.action for entry in sign_ins] == ["sign_in", "sign_in", "sign_in.failed"]


def test_someone_who_has_left_every_group_loses_sessions_and_tokens(sign_in, client):
    sign_in(groups=["sre"])
    ada = User.objects.get()
    client.force_login(ada)
    for role in ("viewer", "trainer", "oncall"):
        create_token(name=role, role=role, user=ada, actor="test")

    assert sign_in(groups=[])[1] == "/sign-in/"
    assert sign_in(groups=["sre"])[0]["role"] == "oncall"

    assert client.get("/api/v1/me/").status_code == 401
    assert [(t.name, t.needs_rotation) for t in ada.tokens.filter(revoked_at=None)] == [
        ("trainer", True)
    ]


@pytest.mark.parametrize(
    "fault",
    [
        {"aud": "other"},
        {"iss": "http://other.invalid"},
        {"nonce": "n"},
        {"exp": 1},
        {"key": new_key()},
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_token_that_is_not_for_this_sign_in_admits_no_one(sign_in, fault):
    caller, onward = sign_in(**fault)

    assert (caller["error"]["code"], onward) == ("not_authenticated", "/sign-in/")
    assert not User.objects.exists()


def test_an_answer_meant_for_another_browser_admits_no_one(sign_in, provider):
    answer = provider.approve(Client().get("/sign-in/oidc/").url, groups=["sre"])

    assert Client().get(answer).url == "/sign-in/"
    assert not User.objects.exists()


def test_a_local_account_of_the_same_name_is_not_taken_over(sign_in, make_user):
    make_user("ada", role="admin")

    assert sign_in()[0] == {"name": "ada-2", "role": "viewer", "runs": None}


def test_a_disabled_user_stays_out(sign_in):
    sign_in()
    User.objects.update(is_active=False)

    assert sign_in()[1] == "/sign-in/"


@pytest.mark.parametrize("onward", ["//other.invalid/", "http://other.invalid/", "sign-out"])
def test_it_leads_only_to_our_own_pages(sign_in, onward):
    assert sign_in(onward)[1] == "/"


def test_a_provider_that_is_down_is_named_on_the_sign_in_page(sign_in, settings, client):
    settings.OIDC = replace(settings.OIDC, issuer=f"http://127.0.0.1:{free_port()}")

    assert "provider cannot be reached" in client.get("/sign-in/oidc/", follow=True).text


def test_groups_that_the_id_token_lacks_come_from_userinfo(sign_in, provider, monkeypatch):
    monkeypatch.setattr(provider, "userinfo", {"sub": "1", "groups": ["sre"]})
    assert sign_in(groups=None)[0]["role"] == "oncall"
    assert sign_in(groups=["staff"])[0]["role"] == "viewer"

    monkeypatch.setattr(provider, "userinfo", {"sub": "2", "groups": ["sre"]})
    assert sign_in(groups=None)[1] == "/sign-in/"
