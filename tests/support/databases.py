"""Empty databases with today's tables. Migrating takes ten seconds, so it is done once and copied.

The originals stay in .pytest_cache until a migration changes.
"""

import fcntl
import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import django

from tests.support.paths import ROOT
from tests.support.services import find_program
from trainkeep_site.data_dir import DATABASE

_CACHE = ROOT / ".pytest_cache" / "databases"
_SOURCES = ("[a-z]*/migrations/*.py", "trainkeep_site/*/migrations/*.py", "*_site/settings.py")
# This row says where the database lies. With it, each copy would be inactive.
_LOCATION = "kb_installation"


def new_sqlite(path):
    """Make a migrated database at `path`, unless one is there."""
    if not Path(path).exists():
        Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copyfile(_made_once("sqlite3", sqlite3.sqlite_version, _write_sqlite), path)


def new_postgres(postgres, name=None):
    """The URL of a new, migrated database on that server."""

    def write_dump(path):
        url = postgres.create_database()
        _migrate(path.parent, url)
        _run("pg_dump", f"--exclude-table-data={_LOCATION}", f"--file={path}", url)

    dump = _made_once("sql", postgres.executable, write_dump)
    url = postgres.create_database(name)
    _run("psql", "--no-psqlrc", "--single-transaction", "-vON_ERROR_STOP=1", f"--file={dump}", url)
    return url


def _write_sqlite(path):
    _migrate(path.parent)
    with closing(sqlite3.connect(path.parent / DATABASE)) as database:
        database.executescript(f"DELETE FROM {_LOCATION}")
    (path.parent / DATABASE).rename(path)


def _made_once(suffix, engine, write):
    digest = hashlib.sha256(f"{django.__version__} {engine}".encode())
    for source in sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern)):
        digest.update(source.name.encode() + source.read_bytes())
    original = _CACHE / f"{digest.hexdigest()[:16]}.{suffix}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / f"{suffix}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not original.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                write(Path(scratch, "draft"))
                Path(scratch, "draft").rename(original)
    return original


def _migrate(directory, url=""):
    others = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINKEEP_", "DATABASE_"))}
    command = ["-m", "trainkeep", "migrate", f"--data-dir={directory}"]
    _run(sys.executable, *command, env={**others, "DATABASE_URL": url})


def _run(program, *arguments, env=None):
    command = [find_program(program), *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
