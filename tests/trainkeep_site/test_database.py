import os
import subprocess
import sys
import threading

import pytest
from django.db import IntegrityError, connection, transaction
from django.db.migrations.recorder import MigrationRecorder

from kb.models.run import Run
from tests.support.waiting import wait_until
from trainkeep.errors import TrainkeepError
from trainkeep_site.bootstrap import pending_migrations
from trainkeep_site.core.models.job import Job


def fail_inside():
    raise IntegrityError


def fail_at_commit():
    Run.objects.create(name="orphan", fleet_id=12345)


def lose_the_connection():
    connection.close()
    raise IntegrityError


@pytest.mark.parametrize("failure", [fail_inside, fail_at_commit, lose_the_connection])
def test_a_failed_transaction_lets_the_next_writer_in(transactional_db, failure):
    with pytest.raises(IntegrityError), transaction.atomic():
        failure()

    def write():
        with transaction.atomic():
            Job.objects.create(kind="next")
        connection.close()

    writer = threading.Thread(target=write)
    writer.start()
    writer.join()
    assert Job.objects.exists() and not Run.objects.exists()


BUSY_WRITER = """
import time, django
django.setup()
from django.db import transaction
from trainkeep_site.core.models.job import Job
while True:
    with transaction.atomic():
        Job.objects.create(kind="backlog", key=str(time.time_ns()))
        time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_process_with_a_backlog_does_not_overtake_a_waiting_writer(transactional_db):
    if connection.vendor != "sqlite":
        pytest.skip("only SQLite has one writer at a time")
    env = os.environ | {
        "DJANGO_SETTINGS_MODULE": "trainkeep_site.settings",
        "DATABASE_URL": f"sqlite:///{connection.settings_dict['NAME']}",
    }
    busy = subprocess.Popen([sys.executable, "-c", BUSY_WRITER], env=env)
    try:
        for _ in range(5):
            seen = Job.objects.count()
            wait_until(lambda seen=seen: Job.objects.count() > seen)
            before = Job.objects.count()
            with transaction.atomic():
                # The one under way, and some more if this process is slow to ask.
                assert Job.objects.count() - before <= 5
    finally:
        busy.kill()
        busy.wait()


def test_a_database_from_a_later_release_is_refused(db):
    assert pending_migrations() == []
    MigrationRecorder(connection).record_applied("kb", "0099_from_the_future")

    with pytest.raises(TrainkeepError, match="written by a later trainkeep"):
        pending_migrations()
