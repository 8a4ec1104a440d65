"""Run the whole service on this machine: web, a worker and beat."""

import argparse
import fcntl
import json
import os
import shlex
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import IO

from trainkeep.errors import TrainkeepError
from trainkeep_site import bootstrap, data_dir
from trainkeep_site.server import listening
from trainkeep_site.server.supervisor import Child, Supervisor, end_with_supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)
    listening.add_address_options(parser)
    parser.add_argument(
        "--storage-root",
        action="append",
        metavar="URI",
        help="a path or s3:// prefix under which checkpoints may lie; repeat for more "
        "(default: $TRAINKEEP_STORAGE_ROOTS, else `checkpoints` in the data directory)",
    )
    parser.add_argument("--demo", action="store_true", help="play the demo once the service is up")


def run(args: argparse.Namespace) -> int:
    from trainkeep_site.core.config import environment

    end_with_supervisor()
    directory = data_dir.prepare(bootstrap.chosen_data_dir(args))
    with _only_service(directory), listening.listen(args.host, args.port) as listener:
        url = listening.local_url(listener)
        if "public_url" not in environment().model_fields_set:
            os.environ["TRAINKEEP_PUBLIC_URL"] = listening.outside_url(listener)
        if args.storage_root:
            os.environ["TRAINKEEP_STORAGE_ROOTS"] = json.dumps(args.storage_root)
        data_dir.remember_storage_roots(directory, environment().storage_roots)
        bootstrap.start_django(args)
        began = time.time()

        with Supervisor() as supervisor:
            descriptor = listener.fileno()
            supervisor.children.append(Child("web", f"--fd={descriptor}", pass_fds=[descriptor]))
            supervisor.children.append(Child("worker"))
            supervisor.children.append(Child("beat"))
            while not (supervisor.stopping or (_worker_is_up(began) and _answers(listener))):
                supervisor.require_alive()
                time.sleep(0.1)
            if not supervisor.stopping:
                _welcome(url, directory, with_demo=args.demo)
            supervisor.watch()
    return 0


def _only_service(directory: Path) -> IO[str]:
    lock = (directory / "serve.lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise TrainkeepError(f"another `trainkeep serve` is using {directory}") from None
    return lock


def _worker_is_up(since: float) -> bool:
    from trainkeep_site.core.jobs import live_workers

    return any(worker.started_at.timestamp() >= since for worker in live_workers())


def _answers(listener: socket.socket) -> bool:
    import http.client

    connection = http.client.HTTPConnection(*listening.local_address(listener), timeout=1)
    try:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
    except OSError:
        return False
    finally:
        connection.close()
    return True


def _welcome(url: str, directory: Path, *, with_demo: bool) -> None:
    from django.conf import settings
    from django.db import connections

    from trainkeep_site.accounts.users import create_first_admin

    here = f"--data-dir {shlex.quote(str(directory))}"
    if password := create_first_admin():
        sign_in = f"as admin, with the password {password} (shown only now)"
    else:
        sign_in = f"with your account; for a new password: trainkeep user password NAME {here}"
    connections.close_all()
    address = f"trainkeep is running at {settings.PUBLIC_URL}\n  Sign in    {sign_in}"
    print(
        address,
        f"  Tokens     trainkeep token create NAME --role trainer {here}",
        f"  Storage    {', '.join(settings.STORAGE_ROOTS)}",
        sep="\n",
        flush=True,
    )
    if with_demo:
        threading.Thread(target=_play_demo, args=(url, directory, address), daemon=True).start()


def _play_demo(url: str, directory: Path, address: str) -> None:
    try:
        from trainkeep_site.demo.playing import play

        play(url=url, data_dir=directory)
    except TrainkeepError as error:
        print(f"The demo failed: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    print(f"\n{address}\n  Ctrl-C stops it.", flush=True)
