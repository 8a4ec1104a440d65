"""Run the web server alone: the pages and the API."""

import argparse

from trainkeep_site import bootstrap
from trainkeep_site.server import listening
from trainkeep_site.server.supervisor import end_with_supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)
    listening.add_address_options(parser)
    parser.add_argument("--fd", type=int, help="use this inherited socket, which already listens")


def run(args: argparse.Namespace) -> int:
    end_with_supervisor()
    bootstrap.start_django(args)
    from trainkeep_site.server.web_server import WebServer

    descriptor = listening.listen(args.host, args.port).detach() if args.fd is None else args.fd
    WebServer(f"fd://{descriptor}").run()
    return 0
