"""The signals with which a job is warned or stopped. Slurm sends them to all its processes."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP})
# Slurm's `--signal` sends one of these some time before the time limit.
WARNINGS = frozenset({signal.SIGUSR1, signal.SIGUSR2})
FOR_THE_TRAINER = STOPS | WARNINGS | {signal.SIGQUIT}


@contextmanager
def deaf_children(*, but: frozenset[int] = frozenset()) -> Iterator[None]:
    """Processes that this thread starts meanwhile are not ended by the signals meant for a trainer.

    At a preemption SIGTERM comes twice, so the second finds whatever the first one started.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, FOR_THE_TRAINER - but)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
