"""Tie stored tokens to the people who made them, and withdraw those of disabled users."""

from typing import Any

from django.db import migrations
from django.utils import timezone


def find_users(apps: Any, editor: Any) -> None:
    database = editor.connection.alias
    users = apps.get_model("accounts", "User").objects.using(database)
    users.filter(is_active=False).update(times_disabled=1)
    by_name = {user.username: user for user in users.all()}
    # A token that another token made names that one as its maker.
    behind_token: dict[str, Any] = {}
    for token in apps.get_model("accounts", "Token").objects.using(database).order_by("created_at"):
        maker = by_name.get(token.created_by)
        if maker is None or maker.created_at > token.created_at:
            maker = behind_token.get(token.created_by)
        token.user = behind_token[token.name] = maker
        if maker and not maker.is_active and not token.revoked_at:
            setattr(
                token, "rotate_since" if token.role == "trainer" else "revoked_at", timezone.now()
            )
        token.save()


class Migration(migrations.Migration):
    dependencies = [("accounts", "0003_token_users_and_sent_forms")]
    operations = [migrations.RunPython(find_users, migrations.RunPython.noop)]
