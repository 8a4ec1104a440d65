"""How a command gets from its arguments to a ready Django."""

import argparse
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeep.errors import TrainkeepError
from trainkeep_site import data_dir, terminal

_POSTGRES_MIGRATION_LOCK = 0x747261696E6B


def add_data_dir_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument(
            "--data-dir",
            metavar="D",
            # Absent unless given, so that a subcommand's default never hides its parent's value.
            default=argparse.SUPPRESS,
            help=f"the data directory (default: $TRAINKEEP_DATA_DIR, else ./{data_dir.DEFAULT})",
        )


def chosen_data_dir(args: argparse.Namespace) -> Path:
    return data_dir.locate(getattr(args, "data_dir", None))


def start_django(args: argparse.Namespace, *, create: bool = True, migrate: bool = True) -> None:
    """Make the data directory and secret key, set Django up and bring the database up to date.

    `create=False` is for commands that would report on an empty installation of their own making.
    """
    directory = chosen_data_dir(args)
    if not create:
        data_dir.require_installation(directory)
    os.environ["TRAINKEEP_DATA_DIR"] = str(directory)
    # Not setdefault: the shell may belong to another Django project.
    os.environ["DJANGO_SETTINGS_MODULE"] = "trainkeep_site.settings"

    import django
    from django.db import DatabaseError

    from trainkeep_site.core.config import config

    django.setup()
    if migrate:
        config()  # A mistake in trainkeep.toml stops the command here, before it changes anything.
        try:
            _migrate()
        except DatabaseError as error:
            raise TrainkeepError(f"cannot use the database: {error}") from error


def run_action(args: argparse.Namespace, *, creating: Callable[[argparse.Namespace], None]) -> int:
    """Run the `action` that a subcommand chose. Only `creating` may make a new installation."""
    start_django(args, create=args.action is creating)
    with terminal.plain_errors():
        args.action(args)
    return 0


def pending_migrations() -> list[str]:
    """What this release has yet to apply. Refuses a database that a later release wrote."""
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    executor = MigrationExecutor(connection)
    loader = executor.loader
    replaced = {key for each in loader.replacements.values() for key in each.replaces}
    unknown = sorted(set(loader.applied_migrations) - set(loader.disk_migrations) - replaced)
    if unknown:
        raise TrainkeepError(
            f"the database was written by a later trainkeep ({'.'.join(unknown[0])}): upgrade"
        )
    return [str(step) for step, _ in executor.migration_plan(loader.graph.leaf_nodes())]


def _migrate() -> None:
    from django.core.management import call_command

    from registry.history.updates import finish_upgrade
    from trainkeep_site.core.installation import remember_location

    with _migration_lock():
        if pending_migrations():
            call_command("migrate", interactive=False, verbosity=0, skip_checks=True)
        remember_location()
        finish_upgrade()


@contextmanager
def _migration_lock() -> Iterator[None]:
    """Processes that start together migrate one after another."""
    from django.conf import settings
    from django.db import connection

    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_lock(%s)", [_POSTGRES_MIGRATION_LOCK])
        try:
            yield
        finally:
            connection.close()  # The lock ends with its session.
    else:
        with (settings.DATA_DIR / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
