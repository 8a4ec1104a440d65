"""Jobs as Celery tasks: a real worker process on the on-disk broker and on Redis."""

import json
import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from celery import Celery
from django.db import connection
from django.utils import timezone

from tests.support import services
from tests.support.server import clean_environment
from tests.support.waiting import wait_until
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker
from workers.tasks import TASKS

# The real worker, with more kinds of job. `blocks` runs until its lease is lost.
WORKER = """
import sys, time, django
django.setup()
from django.db import OperationalError
from trainkeep_site.core.models.job import Job
from workers.runtime.worker import run_worker
from workers.tasks import TASKS, Category, Task

def block(lease):
    lease.lost.wait(300)
    lease.progress(0)

def flaky(lease):
    if lease.job.tries == 1:
        raise OperationalError("the server closed the connection")

def note_giving_up(job):
    Job.objects.filter(id=job.id).update(payload={"told": job.note})

TASKS.update(
    quick=Task(lambda lease: None),
    reads=Task(lambda lease: None, Category.LONG),
    blocks=Task(block, Category.LONG),
    stuck=Task(lambda lease: time.sleep(300), Category.LONG),
    drill=Task(block, Category.DRILL),
    flaky=Task(flaky),
    bad=Task(lambda lease: 1 / 0, give_up=note_giving_up),
)
sys.exit(run_worker(name=sys.argv[1], queues=None))
"""
on_both_brokers = pytest.mark.parametrize("broker", ["disk", "redis"], indirect=True)
on_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)


@pytest.fixture
def broker(request, programs):
    """A Redis of the test's own, or None for the on-disk broker."""
    if getattr(request, "param", "disk") == "disk":
        yield None
        return
    programs(services.Redis.program)
    with services.Redis() as redis:
        yield redis


@pytest.fixture
def start(transactional_db, broker, tmp_path):
    """Starts a worker with one slot for long jobs, on the test's database."""
    database = connection.settings_dict
    postgres = "postgresql://{USER}@{HOST}:{PORT}/{NAME}"
    url = postgres if connection.vendor == "postgresql" else "sqlite:///{NAME}"
    env = clean_environment() | {
        "DJANGO_SETTINGS_MODULE": "trainkeep_site.settings",
        "DATABASE_URL": url.format(**database),
        "REDIS_URL": broker.url if broker else "",
        "TRAINKEEP_DATA_DIR": str(tmp_path),
        "TRAINKEEP_WORKER_THREADS": "1",
        "TRAINKEEP_DRILL_SLOTS": "1",
    }
    processes = []

    def start_worker(name="a"):
        processes.append(subprocess.Popen([sys.executable, "-c", WORKER, name], env=env))
        wait_until(Worker.objects.filter(name=name).exists)
        return processes[-1]

    yield start_worker
    for process in processes:
        process.kill()
        process.wait()


def reaches(state, **job):
    return wait_until(lambda: Job.objects.filter(state=state, **job).first())


@on_both_brokers
def test_long_work_and_drills_hold_up_neither_each_other_nor_a_short_job(start):
    start()
    for key in "12":
        jobs.enqueue("drill", key=f"drill{key}", queue="drills")
    reaches("running", key="drill1")
    for key in "12":
        jobs.enqueue("blocks", key=f"long{key}")
    reaches("running", key="long1")

    jobs.enqueue("quick")

    reaches("done", kind="quick")
    assert {job.key for job in Job.objects.filter(state="queued")} == {"drill2", "long2"}


@on_both_brokers
def test_an_urgent_job_takes_the_next_slot_behind_a_backlog_of_10_000(start):
    Job.objects.bulk_create(Job(kind="blocks", key=str(n), priority=-9) for n in range(10_000))
    start()
    first = reaches("running")
    wait_until(lambda: Job.objects.get(id=first.id).lease_until > first.lease_until)

    jobs.enqueue("reads", priority=-1)
    jobs.cancel("blocks", first.key)

    urgent = reaches("done", kind="reads")
    assert Job.objects.filter(started_at__lt=urgent.started_at).get() == first


@on_both_brokers
def test_a_job_goes_only_to_a_worker_that_offers_what_it_needs(start):
    jobs.enqueue("drill", key="recipe", queue="drills", needs="recipe:llama", priority=9)
    jobs.enqueue("drill", key="for b", queue="drills", needs="worker:b, 2/3", priority=9)
    jobs.enqueue("drill", key="for any", queue="drills")
    start("a")
    assert reaches("running").key == "for any"

    start("b, 2/3")

    assert reaches("running", worker="b, 2/3").key == "for b"


def test_what_a_dead_worker_held_runs_again(start):
    for holder, left in [("other", -1), ("a", 3600)]:
        until = timezone.now() + timedelta(seconds=left)
        Job.objects.create(
            kind="quick", key=holder, state="running", worker=holder, lease_until=until
        )

    start("a")

    assert [reaches("done", key=key).crashes for key in ("other", "a")] == [1, 1]


@pytest.mark.parametrize(
    ("broker", "kind"), [("redis", "blocks"), ("disk", "stuck")], indirect=["broker"]
)
def test_a_stopped_worker_hands_its_job_back_and_withdraws(start, kind):
    jobs.enqueue(kind)
    worker = start()
    reaches("running")

    worker.terminate()

    assert worker.wait(120) == 0
    assert Job.objects.values_list("state", "crashes").get() == ("queued", 0)
    assert not Worker.objects.exists()


def test_repeated_crashes_end_a_job_and_a_database_outage_does_not_count(start):
    Job.objects.create(kind="bad", crashes=jobs.MAX_CRASHES - 1)
    jobs.enqueue("flaky")

    start()

    assert reaches("failed").payload == {"told": "ZeroDivisionError('division by zero')"}
    done = reaches("done")
    assert (done.tries, done.crashes) == (2, 0)


@on_redis
def test_a_message_that_redis_lost_is_published_again(start, broker):
    jobs.enqueue("quick", key="first")
    worker = start()
    reaches("done")
    # As if a web process had published it, and Redis had been emptied before it was delivered.
    until = timezone.now() + jobs.RESERVATION
    Job.objects.create(kind="quick", key="lost", worker="a", lease_until=until)
    broker.client.flushall()

    done = reaches("done", key="lost")

    assert (done.tries, done.crashes) == (1, 0)
    assert done.started_at >= until and worker.poll() is None


@on_redis
def test_a_running_job_keeps_its_lease_while_redis_hangs(start, broker):
    jobs.enqueue("blocks")
    start()
    reaches("running")
    os.kill(broker.process.pid, signal.SIGSTOP)
    try:
        jobs.enqueue("quick")
        later = timezone.now() + timedelta(seconds=12) + jobs.LEASE
        reaches("running", kind="blocks", lease_until__gt=later)
    finally:
        os.kill(broker.process.pid, signal.SIGCONT)

    reaches("done", kind="quick")
    assert Job.objects.get(kind="blocks").tries == 1


@on_redis
def test_celery_inspect_and_task_events_show_the_jobs(start, broker):
    def inspect(what):
        command = [sys.executable, "-m", "celery", "-b", broker.url, "inspect", what, "--json"]
        done = subprocess.run(command, capture_output=True, env=clean_environment())
        return done.returncode == 0 and json.loads(done.stdout)["trainkeep@a"]

    observer = Celery(broker=broker.url, set_as_current=False)
    state = observer.events.State()
    with observer.connection() as events_connection:
        receiver = observer.events.Receiver(events_connection, handlers={"*": state.event})
        watching = threading.Thread(target=receiver.capture, daemon=True)
        watching.start()
        try:
            start()
            wait_until(lambda: list(state.alive_workers()))
            for kind in ("blocks", "quick", "bad"):
                jobs.enqueue(kind, key="step-7")
            expected = {
                ("trainkeep.blocks", "STARTED", "trainkeep.long.a"),
                ("trainkeep.quick", "SUCCESS", "trainkeep.short.a"),
                ("trainkeep.bad", "FAILURE", "trainkeep.short.a"),
            }
            wait_until(
                lambda: (
                    expected
                    <= {(task.name, task.state, task.routing_key) for task in state.tasks.values()}
                )
            )
        finally:
            receiver.should_stop = True
            watching.join()
    jobs.cancel("bad", "step-7")

    assert {f"trainkeep.{kind}" for kind in TASKS} <= set(wait_until(lambda: inspect("registered")))
    active = {task["name"]: task["kwargs"] for task in wait_until(lambda: inspect("active"))}
    job_id = Job.objects.get(kind="blocks").id
    assert active["trainkeep.blocks"] == {"job_id": job_id, "key": "step-7"}
