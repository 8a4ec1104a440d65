"""Run the scheduler alone: it starts periodic jobs. One is enough; a second does no harm."""

import argparse
import signal

from trainkeep_site import bootstrap
from trainkeep_site.server.supervisor import end_with_supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    end_with_supervisor()
    bootstrap.start_django(args)
    from celery.beat import Service

    from workers.runtime.app import app
    from workers.runtime.schedule import Scheduler

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    Service(app, scheduler_cls=Scheduler).start()
    return 0
