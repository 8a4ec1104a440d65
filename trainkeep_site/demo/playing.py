"""The demo that `trainkeep serve --demo` plays."""

from datetime import timedelta
from pathlib import Path

from django.db import connections
from django.utils import timezone

from trainkeep.api.client import Client
from trainkeep_site.accounts.tokens import create_token, revoke_token
from trainkeep_site.demo import history, records
from trainkeep_site.demo.story import Story, say


def play(*, url: str, data_dir: Path) -> None:
    """Replace any earlier demo with a new one, on the service at `url`."""
    records.remove()
    records.prepare()
    expires_at = timezone.now() + timedelta(hours=1)
    token, secret = create_token(name="demo", role="oncall", expires_at=expires_at, actor="demo")
    try:
        Story(Client(url, secret), secret, records.output_directory()).tell()
        history.create()
        say("Added a synthetic quarter of fleet history, so that every page has something to show.")
        say(f"Remove all demo records with: trainkeep demo remove --data-dir {data_dir}")
    finally:
        revoke_token(token, actor="demo")
        connections.close_all()
