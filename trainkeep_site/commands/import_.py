"""Load past incidents or jobs from a file: all of it or none, and only once."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from trainkeep.errors import TrainkeepError
from trainkeep_site.bootstrap import add_data_dir_option, start_django

if TYPE_CHECKING:
    from registry.importers import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=("csv", "json", "sacct", "dmesg", "infinitehbd"))
    add("file", metavar="FILE", help="the file, which may be compressed, or - for standard input")
    add("--preview", action="store_true", help="show what would be stored, and store nothing")
    add("--json", action="store_true", help="print one JSON object")
    add("--fleet", default="", metavar="NAME", help="the fleet that the records belong to")
    add("--zone", default="", help="the zone of times that name none (default: UTC)")
    add("--dates", default="", choices=("day-first", "month-first"), help="settles 01/02/2024")
    add("--encoding", default="", help="such as cp1251 (default: detected for tables, else UTF-8)")
    add("--nodes", type=int, metavar="N", help="infinitehbd, csv, json: the fleet's size")
    add("--start", default="", metavar="DATE", help="with --nodes: when the history starts")
    add("--runs", default="", choices=("job", "name"), help="sacct: one run per job id, or name")
    add("--node", default="", metavar="HOST", help="dmesg: whose log it is")
    add("--boot", default="", metavar="TIME", help="dmesg: when that machine booted")
    add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    start_django(args)
    from django.core.exceptions import ValidationError
    from django.core.serializers.json import DjangoJSONEncoder
    from django.db import DatabaseError

    from registry.importers import MAX_FILE_BYTES, Options, import_file

    data = _read(args.file, MAX_FILE_BYTES + 1)
    try:
        options = Options(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Options)})
        outcome = import_file(args.format, data, options, actor="import", preview=args.preview)
    except ValidationError as error:
        problems = [
            message if name == "file" else f"--{name}: {message}"
            for name, messages in error.message_dict.items()
            for message in messages
        ]
        raise TrainkeepError("\n  ".join(["nothing was stored.", *problems])) from error
    except DatabaseError as error:
        raise TrainkeepError(f"nothing was stored. The database says: {error}") from error
    if args.json:
        print(json.dumps(outcome.to_dict(), cls=DjangoJSONEncoder))
    else:
        for line in _describe(outcome):
            print("".join(character if character.isprintable() else " " for character in line))
    return 0


def _read(name: str, limit: int) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            return stream.read(limit)
    except OSError as error:
        raise TrainkeepError(f"cannot read {name}: {error.strerror}") from error


def _describe(outcome: "Outcome") -> Iterator[str]:
    yield outcome.summary
    for row in outcome.sample if outcome.preview else ():
        facts = (f"{row.at:%Y-%m-%d %H:%M:%S} UTC", row.cause, row.title, row.run, row.nodes[:60])
        yield f"  line {row.line}: {' | '.join(filter(None, facts))}"
    for noun, tally in (("Attempts", outcome.attempts), ("Incidents", outcome.incidents)):
        if tally.created or tally.updated or tally.unchanged:
            yield (
                f"{noun} in {', '.join(outcome.fleets)}: {tally.created:,} new, "
                f"{tally.updated:,} updated, {tally.unchanged:,} already there."
            )
    for what, number in outcome.skipped.items():
        yield f"Left out: {what} ({number:,})."
    yield from outcome.notes
    if outcome.preview:
        yield "This was a preview: nothing was stored."
