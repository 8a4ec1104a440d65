"""Making a backup and restoring one, while the service runs or not."""

import os
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import DatabaseError, connections, transaction
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep._version import __version__
from trainkeep.errors import TrainkeepError
from trainkeep_site.accounts import audit
from trainkeep_site.accounts.models import Token, User
from trainkeep_site.backups import archive, since
from trainkeep_site.backups.tables import replace_records, sqlite_file
from trainkeep_site.bootstrap import pending_migrations
from trainkeep_site.core.config import config_path
from trainkeep_site.core.models.installation import Installation
from trainkeep_site.data_dir import DATABASE
from trainkeep_site.server.supervisor import TRAINKEEP


def back_up(target: Path, *, actor: str) -> None:
    """Write the records as they are at one instant, evidence included."""
    with _scratch() as scratch:
        archive.require_replaceable(target)
        manifest = {
            "version": __version__,
            "created_at": timezone.now().isoformat(),
            "storage_roots": settings.STORAGE_ROOTS,
        }
        _snapshot(scratch / DATABASE)
        members = {DATABASE: scratch / DATABASE}
        if config_path().exists():
            members[archive.CONFIG] = config_path()
        archive.write(target, manifest, members)
    audit.record(actor, "backup", str(target))


def restore(source: Path, *, replace: bool, actor: str) -> dict[str, Any]:
    """Return the backup's manifest, with `records`, `config` and `dropped_taints`.

    `config` is where its configuration went, and `dropped_taints` the incidents that it lacks.
    """
    if not replace and any(m.objects.exists() for m in (Fleet, Run, Incident, Token, User)):
        raise TrainkeepError("this installation holds records; --replace discards them")
    with _scratch() as scratch:
        manifest = archive.unpack(source, scratch)
        _migrate(scratch)
        with sqlite_file(scratch / DATABASE) as stored:
            # Marked before loading, so that a live worker never sees these records as active.
            Installation.objects.using(stored.alias).update(restored_at=timezone.now())
            since.keep_access_withdrawn(stored.alias)
            dropped = since.taints_lacking(stored.alias)
            records = replace_records(stored, connections["default"])
        config = _restore_config(scratch / archive.CONFIG)
    audit.record(actor, "restore", str(source), created_at=manifest["created_at"])
    return {**manifest, "records": records, "config": config, "dropped_taints": dropped}


def _snapshot(path: Path) -> None:
    live = connections["default"]
    if live.vendor == "sqlite":
        live.ensure_connection()
        with closing(sqlite3.connect(path)) as copy:
            live.connection.backup(copy)
            copy.executescript("PRAGMA secure_delete=ON; DELETE FROM django_session")
        return
    if pending_migrations():
        raise TrainkeepError("the database is of an earlier release: back it up with that one")
    _migrate(path.parent)
    with sqlite_file(path) as copy, transaction.atomic(), live.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        replace_records(live, copy)


def _migrate(directory: Path) -> None:
    """Give a scratch data directory this release's tables, as any old installation gets them."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("DATABASE_URL")}
    child = subprocess.run(
        [*TRAINKEEP, "migrate", f"--data-dir={directory}"],
        env=environment,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise TrainkeepError(child.stderr.strip().removeprefix("trainkeep migrate: "))


def _restore_config(stored: Path) -> Path | None:
    """Save the backup's configuration without applying it.

    It names commands to run, and was written for another machine.
    """
    current = config_path()
    if not stored.exists() or (current.exists() and current.read_bytes() == stored.read_bytes()):
        return None
    return stored.replace(settings.DATA_DIR / f"{archive.CONFIG}.restored")


@contextmanager
def _scratch() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=settings.DATA_DIR, prefix="backup-") as directory:
            yield Path(directory)
    except OSError as error:
        raise TrainkeepError(f"{error.strerror}: {error.filename or 'while writing'}") from error
    except (DatabaseError, sqlite3.Error) as error:
        raise TrainkeepError(f"the database failed, and no record changed: {error}") from error
