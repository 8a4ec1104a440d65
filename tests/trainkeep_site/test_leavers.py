"""What becomes of sessions and tokens when their person leaves."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.test import Client

from tests.kb.helpers import ok
from trainkeep_site.accounts.models import Token, User
from trainkeep_site.accounts.tokens import create_token


@pytest.fixture
def ada(make_user):
    make_user("root", role="admin")
    browser = Client()
    browser.force_login(make_user("ada", role="admin"))
    return browser


def made_by(client, name, role):
    body = {"name": name, "role": role}
    secret = ok(client.post("/api/v1/tokens/", body, "application/json"), 201)["secret"]
    return Client(headers={"Authorization": f"Bearer {secret}"})


def statuses(*clients):
    return [client.get("/api/v1/me/").status_code for client in clients]


def test_disabling_ends_sessions_and_personal_tokens_for_good(api, ada):
    laptop, cluster = made_by(ada, "laptop", "admin"), made_by(ada, "cluster", "trainer")
    spare = made_by(laptop, "spare", "viewer")
    assert statuses(ada, laptop, spare, cluster) == [200] * 4

    ok(api.patch("/api/v1/users/ada/", {"is_active": False}))
    ok(api.patch("/api/v1/users/ada/", {"is_active": True}))

    assert statuses(ada, laptop, spare, cluster, api) == [401, 401, 401, 200, 200]
    listed = ok(api.get("/api/v1/tokens/"))["results"]
    assert {t["name"]: (t["created_by"], t["user"], t["needs_rotation"]) for t in listed} == {
        "admin": ("test", None, False),
        "laptop": ("ada", "ada", False),
        "spare": ("laptop", "ada", False),
        "cluster": ("ada", "ada", True),
    }
    ada.force_login(User.objects.get(username="ada"))
    page = ada.get("/settings/tokens/").text
    assert "laptop for ada" in page and page.count("Give its jobs a new token") == 1


def test_a_lower_role_ends_only_the_tokens_above_it(api, ada):
    held = [made_by(ada, role, role) for role in ("admin", "oncall", "trainer")]
    ok(api.patch("/api/v1/users/ada/", {"role": "oncall"}))
    assert statuses(ada, *held) == [200, 401, 200, 200]
    assert not any(token.needs_rotation for token in Token.objects.all())


def test_tokens_of_an_earlier_release_find_their_people(ada):
    for name, role, actor in [
        ("laptop", "admin", "ada"),
        ("cluster", "trainer", "laptop"),
        ("grafana", "viewer", "shell:root"),
    ]:
        create_token(name=name, role=role, actor=actor)
    User.objects.filter(username="ada").update(is_active=False)

    migration = import_module("trainkeep_site.accounts.migrations.0004_find_token_users")
    migration.find_users(apps, SimpleNamespace(connection=connection))

    assert {t.name: (t.state, t.needs_rotation) for t in Token.objects.all()} == {
        "laptop": ("revoked", False),
        "cluster": ("active", True),
        "grafana": ("active", False),
    }


def test_links_use_the_public_url(ada, settings):
    settings.PUBLIC_URL = "http://trainkeep.invalid:81"
    host = {"Host": "other.invalid"}
    following = ok(ada.get("/api/v1/users/?limit=1", headers=host))["next"]
    assert following.startswith("http://trainkeep.invalid:81/api/v1/users/?cursor=")
    assert ok(ada.get(following))["results"][0]["username"] == "root"
    page = ada.get("/connect/", headers=host).text
    assert "http://trainkeep.invalid:81" in page and "other.invalid" not in page
