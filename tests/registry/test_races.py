"""What can overtake what on PostgreSQL, where transactions run side by side."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from tests.support.waiting import wait_until
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has one writer"),
]


@pytest.fixture
def aside():
    """Starts work on another connection; returns its future once it ends or waits for a lock."""

    def closing(work):
        try:
            return work()
        finally:
            connection.close()

    def start(work):
        future = pool.submit(closing, work)
        with connection.cursor() as cursor:
            waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
            wait_until(lambda: future.done() or cursor.execute(waiting).fetchone())
        return future

    with ThreadPoolExecutor(1) as pool:
        yield start


@pytest.fixture
def save_aside(story, aside):
    def start(*arguments):
        future = aside(lambda: story.save(*arguments, verify=False))
        assert not future.done()
        return future

    return start


def test_a_registration_waits_for_an_incident_that_is_being_committed(story, save_aside):
    attempt = story.start(0)

    with transaction.atomic():
        story.incident("sdc", 3, suspect_since=1)
        saving = save_aside(100, 2, attempt)

    assert {saving.result()} == story.tainted()


def test_a_job_asked_for_while_its_twin_is_being_committed_joins_it(aside):
    with transaction.atomic():
        jobs.enqueue("work", priority=1)
        asking = aside(lambda: jobs.enqueue("work", priority=5))
    asking.result()

    assert Job.objects.get(kind="work").priority == 5


def test_renewing_does_not_wait_for_a_result_that_is_being_stored(aside):
    jobs.enqueue("work", queue="own")
    lease = jobs.claim(jobs.ready_jobs().filter(queue="own"), worker="test")

    with lease.commit():
        assert aside(lease.renew).done()

    assert not lease.lost.is_set()
