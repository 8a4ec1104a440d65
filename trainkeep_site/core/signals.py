"""What the core tells the apps above it."""

from django.dispatch import Signal

# After commit, for a job that is due at once.
job_enqueued = Signal()
