import threading

import pytest
from django.db import IntegrityError, connection, transaction
from django.db.migrations.recorder import MigrationRecorder

from kb.models.run import Run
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


def test_a_database_from_a_later_release_is_refused(db):
    assert pending_migrations() == []
    MigrationRecorder(connection).record_applied("kb", "0099_from_the_future")

    with pytest.raises(TrainkeepError, match="written by a later trainkeep"):
        pending_migrations()
