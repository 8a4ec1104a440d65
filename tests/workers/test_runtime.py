"""The parts of the job runtime that need no worker process."""

import os
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone
from kombu import Connection

import workers.jobs
from tests.support.waiting import wait_until
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job, Worker
from workers.runtime import disk_broker
from workers.runtime.app import app
from workers.runtime.presence import node_name, take_name
from workers.runtime.publishing import Publisher, Sweeper
from workers.runtime.schedule import Scheduler
from workers.tasks import TASKS, Task


@pytest.fixture
def published(db):
    """Announces a worker with two slots for long jobs. Calling it empties that queue."""
    Worker.objects.create(name="a", node=node_name(), queues=["default"], slots={"long": 2})

    def take_messages():
        with app.connection() as connection:
            channel = connection.default_channel
            messages = iter(lambda: channel.basic_get("trainkeep.long.a", no_ack=True), None)
            return [(each.headers["task"], each.payload[1]["key"]) for each in messages]

    yield take_messages
    take_messages()


def test_only_the_most_urgent_jobs_that_have_a_free_slot_are_published(published):
    for kind, key, priority in [
        ("verify", "old", -9),
        ("verify", "new", -5),
        ("scan_part", "1", -1),
    ]:
        jobs.enqueue(kind, key=key, priority=priority)
    jobs.enqueue("verify", key="later", delay=timedelta(hours=1))

    Publisher().publish()
    Sweeper("a").publish()

    assert published() == [("trainkeep.scan_part", "1"), ("trainkeep.verify", "new")]


def test_only_a_worker_that_is_really_alive_is_sent_a_lost_job_again(published):
    jobs.enqueue("verify", key="lost")
    Publisher().publish()
    assert len(published()) == 1
    Job.objects.update(lease_until=timezone.now())

    Publisher().publish()
    assert published() == []
    Sweeper("a").publish()
    assert published() == [("trainkeep.verify", "lost")]


def test_every_job_module_is_listed_as_a_task():
    modules = {path.stem for path in Path(workers.jobs.__file__).parent.glob("[a-z]*.py")}

    assert {task.run.__module__ for task in TASKS.values()} == {
        f"workers.jobs.{m}" for m in modules
    }


def test_beat_enqueues_each_periodic_job_at_start_and_then_at_its_period(
    transactional_db, monkeypatch
):
    tasks = {
        "often": Task(print, every=timedelta(seconds=0.2)),
        "seldom": Task(print, every=timedelta(days=1)),
        "on request": Task(print),
    }
    monkeypatch.setattr("workers.runtime.schedule.TASKS", tasks)
    scheduler = Scheduler(app)

    def ticked_thrice():
        scheduler.tick()
        Job.objects.update(state="done")
        return Job.objects.filter(kind="often").count() >= 3

    wait_until(ticked_thrice)
    assert [job.kind for job in Job.objects.exclude(kind="often")] == ["seldom"]


def test_workers_on_one_machine_get_names_of_their_own_and_get_them_back(monkeypatch):
    monkeypatch.setenv("TRAINKEEP_NODE", "gpu7")
    (first, one), (second, two) = take_name(None), take_name(None)
    one.close()
    third, three = take_name(None)

    assert (first, second, third) == ("gpu7", "gpu7-2", "gpu7")
    two.close(), three.close()


def test_the_disk_broker_gives_each_message_once_and_skips_a_torn_one(tmp_path):
    def channel():
        options = {"directory": str(tmp_path)}
        return Connection(transport=disk_broker.Transport, transport_options=options).channel()

    def send(producer):
        mine = channel()
        for number in range(200):
            mine.basic_publish(mine.prepare_message(f"{producer}.{number}"), "", "q")

    def receive():
        mine = channel()
        while any(sender.is_alive() for sender in senders) or os.listdir(tmp_path / "q"):  # noqa: PTH208
            if message := mine.basic_get("q", no_ack=True):
                received.append(message.body)

    (tmp_path / "q").mkdir()
    (tmp_path / "q" / "0-torn.v1").touch()
    received = []
    senders = [threading.Thread(target=send, args=[n]) for n in range(3)]
    threads = [*senders, threading.Thread(target=receive), threading.Thread(target=receive)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert len(received) == len(set(received)) == 600
