"""Hang detection relies on the server's uptime, whichever WSGI server loads the application."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.server import Server
from tests.support.waiting import wait_until

WSGIREF = """
from wsgiref.simple_server import make_server
from trainkeep_site.wsgi import application
make_server("127.0.0.1", 0, application).serve_forever()
"""
GUNICORN = "-m gunicorn --preload --no-control-socket -b 127.0.0.1:0 trainkeep_site.wsgi"


@pytest.mark.parametrize("command", [["-c", WSGIREF], GUNICORN.split()], ids=["plain", "forking"])
def test_uptime_is_recorded_though_no_request_arrives(tmp_path, command):
    installation = Server(tmp_path)
    [path] = installation.data_dir.glob("*.sqlite3")

    def is_recorded():
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT 1 FROM registry_uptime WHERE until > since").fetchall()

    with subprocess.Popen([sys.executable, *command], env=installation.env) as web:
        try:
            wait_until(is_recorded)
        finally:
            web.terminate()
