"""The process in which a large upload is imported: `python -m workers.import_process KEY`."""

import os
import sys
import threading

import django
from django.db import InterfaceError, OperationalError

# Exit statuses. Both mean that the job is to run again, and has not crashed.
BUSY = 75
NO_DATABASE = 76


def main(key: int) -> int:
    threading.Thread(target=_end_with_worker, daemon=True).start()
    django.setup()
    from registry.importers.submitting import work_on

    try:
        return 0 if work_on(key) else BUSY
    except (InterfaceError, OperationalError):
        return NO_DATABASE


def _end_with_worker() -> None:
    """The input ends when the worker dies. Whoever next holds the import lock clears up."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
