"""Takes one turn at copying a run's checkpoints on to S3."""

from datetime import timedelta

from registry.replication.copying import begin_turn, end_turn, record_failure, take_turn
from trainkeep.storage import StorageError
from trainkeep_site.core import installation
from trainkeep_site.core.jobs import Lease, LeaseLost, Retry


def run(lease: Lease) -> None:
    if not installation.is_active():
        return
    run_id = int(lease.job.key)
    with lease.held():
        turn = begin_turn(run_id)
    if turn is None:
        return
    try:
        uri = take_turn(turn, lease.progress)
    except StorageError as error:
        if lease.lost.is_set():
            raise LeaseLost(str(lease.job)) from error
        with lease.held():
            record_failure(run_id, str(error))
        raise Retry(str(error), timedelta(seconds=min(10 * lease.job.tries, 600))) from error
    with lease.commit():
        end_turn(turn, uri)
