import io
import json
import sqlite3
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from tests.support.databases import new_postgres, new_sqlite
from tests.support.waiting import wait_until
from tests.trainkeep_site.checkpoints import await_verified, register
from trainkeep.errors import TrainkeepError
from trainkeep_site.backups import archive

EVIDENCE = bytes(range(256)) * 100


def fill(server):
    """Store a little of everything, and return the paths at which it can be read."""
    server.post("runs/kept/attempts/", {"nodes": ["gpu[1-2]"]})
    checkpoint = register(server, "kept")
    await_verified(server, checkpoint)
    report = {"title": "Züge quasar", "run": "kept", "details": {"a": [1.5, None]}}
    report["log"] = "NVRM: Xid (PCI:0): 79"
    incident = server.post("incidents/", report).json()["id"]
    upload = server.post(f"incidents/{incident}/files/", files={"file": ("a.bin", EVIDENCE)})
    assert upload.status_code == 201, upload.text
    return [
        f"checkpoints/{checkpoint}/",
        "runs/kept/resume/",
        f"incidents/{incident}/timeline/",
        f"evidence/{upload.json()['id']}/content/",
    ]


def read(server, paths, token):
    answers = [server.get(path, token=token) for path in paths]
    assert {answer.status_code for answer in answers} == {200}
    found = server.get("incidents/?q=quasar", token=token).json()["results"]
    return [answer.content for answer in answers], [(i["title"], i["occurred_at"]) for i in found]


def test_a_live_installation_moves_to_postgresql_and_back(start_server, postgres, tmp_path):
    with (
        start_server(config="worker_threads = 1") as embedded,
        start_server(
            env={"DATABASE_URL": new_postgres(postgres)}, storage_roots=[embedded.storage_root]
        ) as production,
    ):
        paths, token = fill(embedded), embedded.token
        expected = read(embedded, paths, token)
        assert expected[0][-1] == EVIDENCE and len(expected[1]) == 1

        embedded.command("backup", tmp_path / "first.tar.gz")
        refused = production.command("restore", tmp_path / "first.tar.gz", check=False)
        assert refused.returncode == 1 and "--replace" in refused.stderr
        production.command("restore", tmp_path / "first.tar.gz", "--replace")

        assert read(production, paths, token) == expected
        assert production.get("me/").status_code == 401
        assert (production.data_dir / "trainkeep.toml.restored").read_text() == "worker_threads = 1"
        production.token = token
        later = register(production, "later")
        await_verified(production, later)

        lost = embedded.post("incidents/", {"title": "another quasar"}).json()["id"]
        production.command("backup", tmp_path / "second.tar.gz")
        embedded.command("restore", tmp_path / "second.tar.gz", "--replace")

        assert read(embedded, paths, token) == expected
        assert embedded.get(f"checkpoints/{later}/").status_code == 200
        assert embedded.get(f"incidents/{lost}/").status_code == 404


@pytest.fixture(scope="module")
def backup(server, tmp_path_factory):
    path = tmp_path_factory.mktemp("backup") / "backup.tar.gz"
    server.command("backup", path)
    return path


def test_a_restored_installation_has_no_workers_and_is_told_its_storage(
    command, backup, server, tmp_path
):
    new_sqlite(path := tmp_path / "own" / "trainkeep.sqlite3")

    assert str(server.storage_root) in command("restore", backup).stdout

    with closing(sqlite3.connect(path)) as restored:
        assert restored.execute("SELECT name FROM kb_worker").fetchall() == []


@pytest.fixture(scope="module")
def database(postgres):
    return {"DATABASE_URL": new_postgres(postgres)}


def test_a_restore_lets_a_transaction_finish_that_takes_tables_in_another_order(
    command, backup, database
):
    command("migrate", env=database)
    with ThreadPoolExecutor() as pool, psycopg.connect(database["DATABASE_URL"]) as request:
        request.execute("SELECT 1 FROM registry_checkpoint")
        restore = pool.submit(command, "restore", backup, "--replace", env=database)
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        wait_until(lambda: restore.done() or request.execute(waiting).fetchone())
        request.execute("SELECT 1 FROM django_session, accounts_token")

    assert "Restored" in restore.result().stdout


def test_after_a_failed_restore_records_can_still_be_added(command, backup, database, tmp_path):
    manifest = archive.unpack(backup, tmp_path)
    with closing(sqlite3.connect(tmp_path / "trainkeep.sqlite3")) as copy:
        copy.executescript(
            "DELETE FROM accounts_auditentry;"
            "INSERT INTO kb_fleetsize (fleet_id, since, nodes) VALUES (999999, '2025-01-01', 1)"
        )
    archive.write(tmp_path / "bad", manifest, {"trainkeep.sqlite3": tmp_path / "trainkeep.sqlite3"})
    command("token", "create", "before", "--role=viewer", env=database)

    failed = command("restore", tmp_path / "bad", "--replace", env=database, check=False)

    assert "no record changed" in failed.stderr
    command("token", "create", "after", "--role=viewer", env=database)


def test_a_backup_taken_during_writes_is_whole(server, tmp_path):
    done, acknowledged = threading.Event(), []

    def write():
        while not done.wait(0.02):
            acknowledged.append(
                server.post("incidents/", {"title": "while backing up"}).json()["id"]
            )

    writer = threading.Thread(target=write)
    writer.start()
    try:
        before = server.wait_until(lambda: list(acknowledged))
        server.command("backup", tmp_path / "live.tar.gz")
    finally:
        done.set()
        writer.join()

    assert (tmp_path / "live.tar.gz").stat().st_mode & 0o077 == 0
    archive.unpack(tmp_path / "live.tar.gz", tmp_path)
    with closing(sqlite3.connect(tmp_path / "trainkeep.sqlite3")) as copy:
        assert copy.execute("PRAGMA foreign_key_check").fetchall() == []
        stored = {id for (id,) in copy.execute("SELECT id FROM kb_incident")}
    assert stored >= {id.replace("-", "") for id in before}


def tar_of(**members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=0) as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


MANIFEST = {archive.MANIFEST: json.dumps({"format": 1}).encode()}
SOUND = tar_of(**MANIFEST, **{"trainkeep.sqlite3": b"records"})


@pytest.mark.parametrize(
    "content, words",
    [
        (SOUND[:-9], "damaged"),
        (SOUND.replace(b"records", b"recordz"), "damaged"),
        (b"", "damaged"),
        (b"text", "not a trainkeep backup"),
        (tar_of(**MANIFEST), "holds no database"),
        (tar_of(**MANIFEST, **{"../outside": b"x"}), "it holds '../outside'"),
        (tar_of(**{archive.MANIFEST: b'{"format": 2, "version": "9"}'}), "trainkeep 9 or later"),
    ],
    ids=["cut", "flipped", "empty", "text", "no database", "path outside", "later format"],
)
def test_a_file_that_is_not_a_sound_backup_is_refused(tmp_path, content, words):
    (tmp_path / "backup").write_bytes(content)
    (tmp_path / "into").mkdir()

    with pytest.raises(TrainkeepError, match=words):
        archive.unpack(tmp_path / "backup", tmp_path / "into")
    assert not (tmp_path / "outside").exists()
