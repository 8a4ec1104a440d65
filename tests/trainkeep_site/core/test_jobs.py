from datetime import timedelta

import pytest
from django.utils import timezone

from kb.models.fleet import Fleet
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Job

pytestmark = pytest.mark.django_db


def claim():
    return jobs.claim(jobs.ready_jobs(), worker="test")


def let_leases_expire():
    Job.objects.update(lease_until=timezone.now() - timedelta(seconds=1))
    return jobs.requeue_expired()


def test_a_worker_that_lost_its_lease_cannot_write():
    jobs.enqueue("work")
    slow = claim()
    let_leases_expire()
    successor = claim()

    with pytest.raises(jobs.LeaseLost), slow.commit():
        Fleet.objects.create(name="from the slow worker")
    with successor.commit():
        Fleet.objects.create(name="from its successor")

    assert Fleet.objects.get().name == "from its successor"
    assert Job.objects.get().state == "done"


def test_asking_twice_is_one_job_at_the_higher_priority():
    jobs.enqueue("work", priority=5, delay=timedelta(hours=1))
    jobs.enqueue("work", priority=1)

    assert claim().job.priority == 5
    assert Job.objects.count() == 1


def test_work_asked_for_while_it_runs_is_done_again_afterwards():
    jobs.enqueue("work")
    running = claim()
    jobs.enqueue("work")
    assert claim() is None

    with running.commit():
        pass

    assert claim() is not None


def test_a_job_that_kills_its_workers_is_given_up():
    jobs.enqueue("work")
    given_up = []
    while claim():
        given_up = let_leases_expire()

    assert [job.tries for job in given_up] == [jobs.MAX_CRASHES]
