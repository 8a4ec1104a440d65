"""The lock that orders whatever can move a resume point."""

from django.db import connection

_HISTORY = 0x7472_6B70


def lock_history(*, shared: bool = False) -> None:
    """Hold the lock until the transaction ends. Take it before any row lock.

    Incidents, attempts and retention take it exclusively. Registrations and verifications share it,
    so a checkpoint cannot slip past an incident that is being committed. SQLite has one writer at a
    time, which gives the same order.
    """
    if connection.vendor == "postgresql":
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {function}(%s)", [_HISTORY])
