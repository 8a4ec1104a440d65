"""A network namespace that has only loopback, for programs that listen on every address."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.services import NotInstalled

_CLONE_NEWNET = 0x40000000
_OWN = Path("/proc/thread-self/ns/net")


class PrivateNetwork:
    def __init__(self):
        ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
        if os.geteuid() or not ip:
            raise NotInstalled("needs root and iproute2, for a network namespace")
        with _coming_back():
            try:
                _call("unshare", _CLONE_NEWNET)
            except OSError as error:
                raise NotInstalled(f"needs a network namespace ({error})") from error
            self._handle = _OWN.open()
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            # Slurm's look-ups find no address on a machine that has only 127.0.0.1.
            subprocess.run([ip, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)

    @contextlib.contextmanager
    def entered(self):
        """Only this thread moves, with the threads and processes that it starts."""
        with _coming_back():
            _call("setns", self._handle.fileno(), _CLONE_NEWNET)
            yield

    def close(self):
        self._handle.close()


@contextlib.contextmanager
def _coming_back():
    with _OWN.open() as original:
        try:
            yield
        finally:
            if os.fstat(original.fileno()).st_ino != _OWN.stat().st_ino:
                _call("setns", original.fileno(), _CLONE_NEWNET)


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
