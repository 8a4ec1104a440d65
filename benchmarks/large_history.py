"""Fills a database with a large fleet's year, by bulk SQL. Needs Django to be set up."""

import random
from datetime import timedelta

from django.db import connection, transaction
from django.utils import timezone

from kb.fleet.budgets import DEFAULT_SECONDS
from kb.fleet.inventory import ensure_nodes
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode, IncidentTerms
from kb.models.run import Run
from kb.search.words import index_terms
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Copy
from registry.reliability.snapshots import refresh
from registry.resume.state import refresh_state
from trainkeep_site.demo.history.definitions import FAULTS

FLEET, LONGEST_RUN = "large", "run-0"
NODES, RUNS, SAVES_AN_ATTEMPT = 12_500, 200, 100
YEAR = timedelta(days=365)


def fill(incidents, checkpoints):
    """One run has a twentieth of the checkpoints. Each keeps its last 20 and every hundredth."""
    start = timezone.now() - YEAR
    connection.cursor().execute("PRAGMA cache_size = -1000000")
    with transaction.atomic():
        fleet = Fleet.objects.create(name=FLEET, created_at=start, price_per_gpu_hour=2)
        fleet.sizes.create(since=start, nodes=NODES)
        nodes = ensure_nodes([f"gpu{number:05}" for number in range(NODES)], fleet)
        runs = Run.objects.bulk_create(Run(name=f"run-{n}", fleet=fleet) for n in range(RUNS))
        each, extra = divmod(checkpoints - checkpoints // 20, RUNS - 1)
        for number, run in enumerate(runs):
            _fill_run(run, each + (number <= extra) if number else checkpoints // 20, start)
        _fill_incidents(fleet, runs, nodes, incidents, start)
        for run in runs:
            refresh_state(run.pk)
    refresh(fleet)
    # Pages must be timed with the cache that a server has.
    connection.close()


def _fill_run(run, saves, start):
    gap = YEAR / (saves + 1)
    attempts, checkpoints, copies = [], [], []
    for index in range(saves):
        at = start + gap * (index + 1)
        if index % SAVES_AN_ATTEMPT == 0:
            attempt, parent = _id(1, run.pk, index), checkpoints[-1][0] if index else None
            last = index + SAVES_AN_ATTEMPT >= saves
            ended = (None, "") if last else (_time(at + gap * (SAVES_AN_ATTEMPT - 0.9)), "failed")
            attempts.append((attempt, parent, _time(at - gap / 2), *ended))
        kept = index >= saves - 20 or index % 100 == 0
        key, uri = _id(2, run.pk, index), f"s3://checkpoints/{run.name}/{index}"
        status = "verified" if kept else "deleted"
        checkpoints.append((key, attempt, 100 * (index + 1), uri, _time(at), status))
        if kept:
            copies.append((key, key, uri, key))
    _insert(Attempt(run=run, node_count=60), "id parent started_at ended_at reason", attempts)
    like = Checkpoint(run=run, blocking_seconds=12, size_bytes=2**38)
    _insert(like, "id attempt step uri saved_at status", checkpoints)
    _insert(Copy(status="verified"), "id checkpoint uri place", copies)


def _fill_incidents(fleet, runs, nodes, count, start):
    chance = random.Random(1)
    words = {one: " ".join(index_terms(f"{one.title} {one.root_cause}")) for one in FAULTS}
    incidents, links, terms = [], [], []
    for index in range(count):
        key, at = _id(3, 0, index), start + YEAR * index / (count + 1)
        fault, node, run = chance.choice(FAULTS), chance.choice(nodes), chance.choice(runs)
        times = [_time(at + timedelta(seconds=seconds)) for seconds in (0, 40, 200, 320, 600)]
        title = f"{fault.title} on {node.name}"
        incidents.append((key, title, fault.cause, fault.root_cause, run.pk, *times))
        links.append((key, node.pk, _time(at + timedelta(hours=chance.lognormvariate(1.5, 1)))))
        terms.append((key, f"{words[fault]} {node.name}"))
    like = Incident(fleet=fleet, status="resolved", budgets=DEFAULT_SECONDS)
    stamps = "occurred_at detected_at localized_at restarted_at recovered_at"
    _insert(like, f"id title cause root_cause run {stamps}", incidents)
    _insert(IncidentNode(holds=False), "incident node cleared_at", links)
    _insert(IncidentTerms(), "incident terms", terms)


def _insert(like, varying, rows):
    """Insert rows that give the `varying` fields, and are otherwise like this record."""
    meta = like._meta
    given = [meta.get_field(name) for name in varying.split()]
    fixed = [field for field in meta.concrete_fields if field not in (*given, meta.auto_field)]
    same = tuple(one.get_db_prep_save(getattr(like, one.attname), connection) for one in fixed)
    columns = [connection.ops.quote_name(field.column) for field in given + fixed]
    values = ", ".join(["%s"] * len(columns))
    with connection.cursor() as cursor:
        statement = f"INSERT INTO {meta.db_table} ({', '.join(columns)}) VALUES ({values})"
        cursor.executemany(statement, [row + same for row in rows])


def _id(table, run, index):
    return f"{table:08x}{run:08x}{index:016x}"


def _time(moment):
    return str(moment.replace(tzinfo=None))
