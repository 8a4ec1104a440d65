"""Let a restored or copied installation delete checkpoints, notify and run commands."""

import argparse

from trainkeep_site import bootstrap, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    bootstrap.start_django(args, create=False)
    from registry.activation import activate

    print(activate(actor=terminal.actor()))
    return 0
