"""Requeues a supervised job if the node of its batch script goes down, and the supervisor with it.

Under --no-kill, Slurm leaves such a job failed, or running with nothing in it. So the supervisor
keeps this process on another node: python -m trainkeep.supervisor.deputy NODE RUN HOME
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from trainkeep.api.client import Client
from trainkeep.api.run_context import RunContext
from trainkeep.errors import TrainkeepError
from trainkeep.launcher.signals import Signals
from trainkeep.slurm import own_job
from trainkeep.supervisor.launchers import SlurmLauncher

_POLL_SECONDS = 10.0


def watch_over(node: str, run: str, home: Path) -> None:
    with Signals(lambda: None) as signals:
        is_last_look = False
        while not is_last_look:
            signals.sleep(_POLL_SECONDS)
            is_last_look = signals.was_told_to_stop
            # The second question makes sure that nobody has cancelled the job.
            if own_job.down_among(node) and own_job.find_stop([node]).lost_nodes:
                SlurmLauncher(os.environ["SLURM_JOB_ID"]).requeue([], [])
                _report(node, RunContext(run, Client(), home))
                return


def _report(node: str, context: RunContext) -> None:
    title = f"{node} went down under the job, and took the supervisor with it"
    context.reporter.file_incident(title, source="crash", cause="host", nodes=[node])
    with suppress(TrainkeepError, OSError):
        assert context.client
        context.spool.deliver(context.client.with_timeout(5.0))


if __name__ == "__main__":
    watch_over(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
