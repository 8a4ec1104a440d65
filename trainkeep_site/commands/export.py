"""Write incidents as CSV or JSON, in a form that imports again."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from trainkeep.errors import TrainkeepError
from trainkeep.times import parse_time, parse_until
from trainkeep_site import terminal
from trainkeep_site.bootstrap import add_data_dir_option, start_django


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=("csv", "json"))
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument("--fleet", metavar="NAME", help="only this fleet's")
    parser.add_argument("--run", metavar="NAME", help="only this run's")
    parser.add_argument("--since", metavar="TIME", help="only those that occurred from then on")
    parser.add_argument("--until", metavar="TIME", help="only those before then, or on that day")
    add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    since = parse_time(args.since) if args.since else None
    until = parse_until(args.until) if args.until else None
    start_django(args, create=False)
    from kb.exports.exporting import EXPORTERS, select_incidents

    with terminal.plain_errors():
        incidents = select_incidents(fleet=args.fleet, run=args.run, since=since, until=until)
    chunks = EXPORTERS[args.format](incidents)
    if args.output:
        _write(Path(args.output), chunks)
    else:
        sys.stdout.buffer.writelines(chunks)
    return 0


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    # Half an export would import without error, so the file gets its name only once complete.
    special = path.is_symlink() or (path.exists() and not path.is_file())
    partial = path if special else path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as stream:
            stream.writelines(chunks)
        if not special:
            partial.replace(path)
    except OSError as error:
        raise TrainkeepError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if not special:
            partial.unlink(missing_ok=True)
