"""The address that the service listens on."""

import argparse
import socket

from trainkeep.errors import TrainkeepError

# Every node of a large job asks for the resume point in the same second.
CONNECTIONS = 4096
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def add_address_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=int, default=8000, metavar="P", help="0 picks a free one (default: 8000)"
    )


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=CONNECTIONS)
    except (OSError, OverflowError) as error:
        reason = str(error).partition(" (while")[0]
        raise TrainkeepError(f"cannot listen on {host}:{port}: {reason}; see --port") from error


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_address(listener: socket.socket) -> tuple[str, int]:
    host, port = listener.getsockname()[:2]
    return _LOOPBACK_OF.get(host, host), port


def local_url(listener: socket.socket) -> str:
    return f"http://{_join(*local_address(listener))}"


def outside_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{_join(socket.gethostname() if host in _LOOPBACK_OF else host, port)}"
