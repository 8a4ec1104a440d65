"""Drop old job rows, expired sessions, sent forms and workers that never came back."""

from datetime import timedelta

from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from trainkeep_site.accounts.models import SentForm
from trainkeep_site.core import jobs
from trainkeep_site.core.models.job import Worker


def run(lease: jobs.Lease) -> None:
    with lease.commit():
        jobs.forget_finished()
        SessionStore.clear_expired()
        SentForm.objects.filter(at__lt=timezone.now() - timedelta(days=7)).delete()
        Worker.objects.filter(last_seen_at__lt=timezone.now() - timedelta(days=7)).delete()
