"""Load past incidents or jobs from a file: all of it or none. Also list or undo imports."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkeep.errors import TrainkeepError
from trainkeep_site.bootstrap import add_data_dir_option, start_django

if TYPE_CHECKING:
    from kb.models.imports import Import
    from registry.importers import Outcome

_ACTOR = "import"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=("csv", "xlsx", "json", "sacct", "dmesg", "infinitehbd", "list", "undo"))
    add(
        "file",
        metavar="FILE",
        nargs="?",
        help="the file, which may be compressed, or - for standard input; for undo, an import's id",
    )
    add("--replace", type=int, metavar="ID", help="the file takes the place of this import")
    add("--preview", action="store_true", help="show what would be stored, and store nothing")
    add("--json", action="store_true", help="print one JSON object")
    add("--fleet", default="", metavar="NAME", help="the fleet that the records belong to")
    add("--zone", default="", help="the zone of times that name none (default: UTC)")
    add("--dates", default="", choices=("day-first", "month-first"), help="settles 01/02/2024")
    add("--encoding", default="", help="such as cp1251 (default: detected for tables, else UTF-8)")
    add("--nodes", type=int, metavar="N", help="the fleet's size")
    add("--start", default="", metavar="DATE", help="when the time that the file covers starts")
    add("--end", default="", metavar="DATE", help="when it ends (default: at the last event)")
    add(
        "--column",
        action="append",
        default=[],
        metavar="HEADING=FIELD",
        help="what a column holds, such as 'Went down=occurred_at'; may be repeated",
    )
    add("--sheet", default="", metavar="NAME", help="xlsx: the sheet to read")
    add("--runs", default="", choices=("job", "name"), help="sacct: one run per job id, or name")
    add("--node", default="", metavar="HOST", help="dmesg: whose log it is")
    add("--boot", default="", metavar="TIME", help="dmesg: when that machine booted")
    add_data_dir_option(parser)


def run(args: argparse.Namespace) -> int:
    if (args.file is None) != (args.format == "list"):
        wanted = {"list": "nothing more", "undo": "an import's id"}.get(args.format, "a file")
        raise TrainkeepError(f"`trainkeep import {args.format}` takes {wanted}")
    start_django(args)
    {"list": _list, "undo": _undo}.get(args.format, _import)(args)
    return 0


def _import(args: argparse.Namespace) -> None:
    from django.core.exceptions import ValidationError
    from django.db import DatabaseError
    from tqdm import tqdm

    from registry.importers import MAX_FILE_BYTES, Options, import_file

    data = _read(args.file, MAX_FILE_BYTES + 1)
    about = {"preview": args.preview, "replace": args.replace, "name": Path(args.file).name}
    about["name"] = "" if args.file == "-" else about["name"]
    look = "{percentage:3.0f}% |{bar}| {elapsed}"
    try:
        options = Options(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Options)})
        with tqdm(total=1, bar_format=look, disable=None, leave=False, delay=1) as bar:
            about["progress"] = lambda fraction: bar.update(fraction - bar.n)
            outcome = import_file(args.format, data, options, actor=_ACTOR, **about)
    except ValidationError as error:
        problems = [
            message if name == "file" else f"--{name}: {message}"
            for name, messages in error.message_dict.items()
            for message in messages
        ]
        raise TrainkeepError("\n  ".join(["nothing was stored.", *problems])) from error
    except DatabaseError as error:
        raise TrainkeepError(f"nothing was stored. The database says: {error}") from error
    _print(args, outcome.to_dict(), _describe(outcome))


def _list(args: argparse.Namespace) -> None:
    from registry.api.imports import ImportSerializer
    from registry.importers import list_imports

    imports = list(list_imports())
    _print(args, {"imports": ImportSerializer(imports, many=True).data}, map(_line, imports))


def _line(source: "Import") -> str:
    outcome = source.outcome or {}
    about = (source.file_name, ", ".join(outcome.get("fleets", ())), outcome.get("summary"))
    start = f"{source.pk:>5}  {source.created_at:%Y-%m-%d %H:%M}  {source.state:<9}"
    return "  ".join(filter(None, (start, source.format, *about)))


def _undo(args: argparse.Namespace) -> None:
    from registry.api.imports import ImportSerializer
    from registry.importers import list_imports, undo_import

    is_id = args.file.isdecimal() and len(args.file) < 19
    if not (source := is_id and list_imports().filter(pk=int(args.file)).first()):
        raise TrainkeepError(f"there is no import {args.file}: see `trainkeep import list`")
    if args.preview:
        raise TrainkeepError("--preview does not apply to undo")
    source = undo_import(source, actor=_ACTOR)
    _print(args, ImportSerializer(source).data, [f"Undid {source}.", *source.outcome["warnings"]])


def _print(args: argparse.Namespace, answer: dict[str, Any], lines: Iterable[str]) -> None:
    from django.core.serializers.json import DjangoJSONEncoder

    for line in [json.dumps(answer, cls=DjangoJSONEncoder)] if args.json else lines:
        print("".join(character if character.isprintable() else " " for character in line))


def _read(name: str, limit: int) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
            return stream.read(limit)
    except OSError as error:
        raise TrainkeepError(f"cannot read {name}: {error.strerror}") from error


def _describe(outcome: "Outcome") -> Iterator[str]:
    yield outcome.summary
    for row in outcome.sample if outcome.preview else ():
        until = f" to {row.ended_at:%Y-%m-%d %H:%M:%S}" if row.ended_at else ""
        facts = (
            f"{row.at:%Y-%m-%d %H:%M:%S}{until} UTC",
            row.cause,
            row.title,
            row.run,
            row.nodes[:60],
        )
        yield f"  line {row.line}: {' | '.join(filter(None, facts))}"
    for noun, tally in (("Attempts", outcome.attempts), ("Incidents", outcome.incidents)):
        if tally.created or tally.updated or tally.unchanged:
            yield (
                f"{noun} in {', '.join(outcome.fleets)}: {tally.created:,} new, "
                f"{tally.updated:,} updated, {tally.unchanged:,} already there."
            )
    yield from (f"  {correction}" for correction in outcome.corrections)
    if outcome.replaces:
        yield f"It replaces import {outcome.replaces}. Records withdrawn: {outcome.removed:,}."
    for what, number in outcome.skipped.items():
        yield f"Left out: {what} ({number:,})."
    yield from outcome.notes
    yield from (f"Warning: {warning}" for warning in outcome.warnings)
    if outcome.preview:
        yield "This was a preview: nothing was stored."
    elif outcome.id:
        yield f"To take it back: trainkeep import undo {outcome.id}"
