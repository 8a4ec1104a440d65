"""Compares the database with what the clients were told."""

import psycopg

from tests.support.waiting import wait_until

# The periodic jobs have no key, and there is always another one coming.
_UNFINISHED = (
    "SELECT kind, key, note FROM kb_job WHERE state IN ('queued', 'running') AND key != ''"
)


def audit(database_url, trainers):
    """Returns every broken promise, and a few counts."""
    with psycopg.connect(database_url, autocommit=True) as connection:

        def rows(query, *values):
            return connection.execute(query, values).fetchall()

        try:
            wait_until(lambda: not rows(_UNFINISHED), timeout=900)
        except TimeoutError:
            return [f"jobs never finished: {rows(_UNFINISHED)[:10]}"], {}
        given_up = rows("SELECT kind, note FROM kb_job WHERE state = 'failed'")
        violations = [f"a job was given up: {job}" for job in given_up]
        for trainer in trainers:
            [(run,)] = rows("SELECT id FROM kb_run WHERE name = %s", trainer.name)
            violations += [*_writes(rows, run, trainer), *_verdicts(rows, run, trainer)]
            violations += _deletions(rows, run, trainer)
        counts = dict(rows("SELECT status, count(*) FROM registry_checkpoint GROUP BY status"))
        [(counts["jobs run again"],)] = rows("SELECT count(*) FROM kb_job WHERE tries > 1")
        return violations, counts


def _writes(rows, run, trainer):
    for table, acknowledged in (
        ("registry_attempt WHERE", trainer.attempts),
        ("registry_checkpoint WHERE", set(trainer.saved)),
        ("kb_incident WHERE source IN ('api', 'guard') AND", trainer.incidents),
    ):
        stored = {key for (key,) in rows(f"SELECT id::text FROM {table} run_id = %s", run)}
        yield from (f"lost: {table.split()[0]} {key}" for key in acknowledged - stored)
        yield from (f"doubled: {table.split()[0]} {key}" for key in stored - acknowledged)


def _verdicts(rows, run, trainer):
    query = "SELECT id::text, status, tainted, findings FROM registry_checkpoint WHERE run_id = %s"
    for key, status, tainted, findings in rows(query, run):
        if saved := trainer.saved.get(key):
            damaged = saved.born_damaged or saved.rotted
            if status not in (("corrupt",) if damaged else ("verified", "deleted")):
                yield f"{saved} ended as {status}: {findings}"
            is_spoiled = saved.unsafe_since is not None and not saved.rotted
            if tainted != is_spoiled and not (tainted and saved.may_be_tainted):
                yield f"{saved} ended with tainted = {tainted}"
            if status == "verified" and not (saved.on_s3 or saved.path.exists()):
                yield f"{saved} is verified, but its files are gone"


def _deletions(rows, run, trainer):
    """At each deletion, three others must have stood that were safe as far as anyone knew."""
    query = (
        "SELECT key, min(created_at) FROM kb_job JOIN registry_checkpoint saved "
        "ON saved.id::text = key WHERE kind = 'delete_files' AND run_id = %s GROUP BY key"
    )
    deleted = dict(rows(query, run))
    query = "SELECT id::text, registered_at FROM registry_checkpoint WHERE run_id = %s"
    registered = dict(rows(query, run))
    for key, moment in deleted.items():
        standing = [
            saved
            for saved in trainer.saved.values()
            if registered[saved.id] < moment
            and not saved.born_damaged
            and (saved.unsafe_since is None or saved.unsafe_since > moment)
            and (saved.id not in deleted or deleted[saved.id] > moment)
        ]
        if len(standing) < 3:
            yield f"retention deleted {key} and left only {len(standing)} safe checkpoints"
