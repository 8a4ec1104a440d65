"""Django's connection settings for SQLite and PostgreSQL."""

from pathlib import Path
from typing import Any

import dj_database_url

from trainkeep_site.core.config import ConfigError


def connection_settings(url: str, *, sqlite_file: Path, sqlite_sync: str) -> dict[str, Any]:
    """Without a URL, the database is `sqlite_file`."""
    try:
        config: dict[str, Any] = dict(dj_database_url.parse(url or "sqlite://"))
    except ValueError as error:
        raise ConfigError(
            "DATABASE_URL cannot be read: percent-encode special characters in its password"
        ) from error
    config["CONN_MAX_AGE"] = None
    if "postgresql" in config["ENGINE"]:
        config["CONN_HEALTH_CHECKS"] = True
        # A server that vanishes without closing its connections is noticed within a minute.
        patience = {"connect_timeout": 5, "keepalives_idle": 30, "tcp_user_timeout": 30_000}
        config["OPTIONS"] = patience | config.get("OPTIONS", {})
        return config
    if not url:
        config["NAME"] = str(sqlite_file)
    config["ENGINE"] = "trainkeep_site.sqlite"
    config["OPTIONS"] = {
        # A writer that takes the lock at BEGIN waits its turn; one that upgrades later just fails.
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
        # By default every fortieth registration would stop to fold the log into the database.
        "init_command": (
            f"PRAGMA journal_mode=WAL; PRAGMA synchronous={sqlite_sync}; "
            "PRAGMA wal_autocheckpoint=8000"
        ),
    }
    return config
