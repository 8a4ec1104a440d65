"""Whether this installation may act on the world outside its database.

A restored or copied database names the same checkpoints, nodes and channels as the original, which
may still be in service and knows more. So it stays inactive until an admin activates it.
"""

from pathlib import Path

from django.db import connection

from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.models.installation import Installation

ROW = 1
INACTIVE = "This installation was restored or copied, and had not been activated."
WHAT_IS_OFF = (
    "Until an admin activates it, it deletes no checkpoint, sends no notification, and runs no "
    "node command, game-day command or recipe."
)


def why_inactive() -> str | None:
    """A sentence for people, or None if the installation is active."""
    installation = Installation.objects.filter(pk=ROW).first()
    if installation is None:
        return None
    if installation.restored_at:
        return f"This installation was restored from a backup on {installation.restored_at:%F}."
    if installation.database_location != database_location():
        return f"This database was copied or moved from {installation.database_location}."
    return None


def is_active() -> bool:
    return why_inactive() is None


def require_active() -> None:
    if reason := why_inactive():
        raise Conflict(f"{reason} {WHAT_IS_OFF}")


def remember_location() -> None:
    """Note where a new database lies, so that a copy of it can tell that it is one."""
    if not Installation.objects.filter(pk=ROW).exists():
        Installation.objects.get_or_create(
            pk=ROW, defaults={"database_location": database_location()}
        )


def database_location() -> str:
    """Identify the database in a way that differs in a copy.

    The value survives a restart, a new container and a failover.
    """
    if connection.vendor == "sqlite":
        path = Path(connection.settings_dict["NAME"]).resolve()
        return f"{path} (inode {path.stat().st_ino})"
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT datname, oid, %s::regclass::oid FROM pg_database "
            "WHERE datname = current_database()",
            [Installation._meta.db_table],
        )
        name, database, table = cursor.fetchone()
    return f"the PostgreSQL database {name} (object ids {database} and {table})"
