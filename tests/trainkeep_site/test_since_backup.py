"""A restore over existing records lets nobody back in, and names the taint that it drops."""

import pytest
from django.db import connection

from kb import incidents
from trainkeep_site.accounts.models import Token, User
from trainkeep_site.accounts.tokens import create_token, revoke_token
from trainkeep_site.accounts.users import create_user, set_password, update_user
from trainkeep_site.backups import transfer


@pytest.mark.slow
@pytest.mark.skipif(connection.vendor != "sqlite", reason="It copies the test's own database.")
def test_what_was_withdrawn_stays_withdrawn(
    transactional_db, tmp_path, monkeypatch, settings, django_db_blocker
):
    settings.DATA_DIR = tmp_path
    # The backup has this release's tables already.
    monkeypatch.setattr(transfer, "_migrate", lambda _: None)
    leaver, demoted, stayer = (
        create_user(username=name, role="admin", password=None, actor="test")
        for name in ("leaver", "demoted", "stayer")
    )
    leaked, _ = create_token(name="leaked", role="admin", actor="test")
    create_token(name="personal", role="oncall", user=leaver, actor="test")
    create_token(name="cluster", role="trainer", user=leaver, actor="test")
    incidents.create_incident(actor="test", title="Known", cause="sdc", nodes=["g1"])
    transfer.back_up(tmp_path / "backup.tar.gz", actor="test")

    revoke_token(leaked, actor="test")
    update_user(leaver, is_active=False, actor="test")
    update_user(demoted, role="viewer", actor="test")
    set_password(stayer, "a newer password", actor="test")
    incidents.create_incident(actor="test", title="Newer", cause="sdc", nodes=["g2"])
    with django_db_blocker.unblock():  # It opens the backup as a second database.
        done = transfer.restore(tmp_path / "backup.tar.gz", replace=True, actor="test")

    assert [one.title for one in done["dropped_taints"]] == ["Newer"]
    assert {one.name: (one.state, one.needs_rotation) for one in Token.objects.all()} == {
        "leaked": ("revoked", False),
        "personal": ("revoked", False),
        "cluster": ("active", True),
    }
    assert list(User.objects.values_list("username", "role", "is_active")) == [
        ("demoted", "viewer", True),
        ("leaver", "admin", False),
        ("stayer", "admin", True),
    ]
    assert User.objects.get(username="stayer").check_password("a newer password")
