"""Name the first cause of a failure in job logs, dmesg or flight-recorder dumps."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainkeep.cli.tables import printable
from trainkeep.diagnose import Diagnosis, diagnose_logs, load_signatures
from trainkeep.diagnose.files import files_within, may_be_a_log, open_logs
from trainkeep.diagnose.reading import Source
from trainkeep.hangs.diagnosis import diagnose_hang
from trainkeep.hangs.dumps import Dumps, read_dumps

_GROUPS_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="FILE",
        help="a log, a directory of logs or flight-recorder dumps, or - for standard input; "
        "several are read as one job",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--signatures",
        action="append",
        default=[],
        metavar="TOML",
        help="a file of your own signatures; may be repeated",
    )
    parser.add_argument("--zone", help="the time zone of stamps that have none (default: UTC)")
    parser.add_argument("--encoding", help="for logs that are not UTF-8, such as gbk or cp1251")


def run(args: argparse.Namespace) -> int:
    signatures = [signature for path in args.signatures for signature in load_signatures(path)]
    dumps, logs = _separate_dumps(args.logs)
    diagnosis = diagnose_logs(_logs(logs), signatures, zone=args.zone, encoding=args.encoding)
    if dumps:
        diagnosis = diagnose_hang(dumps, diagnosis if logs else None)
    if args.json:
        hang = {"hang": dumps.to_dict()} if dumps else {}
        print(json.dumps({**diagnosis.to_dict(), **hang}))
    else:
        text = "\n".join([*_describe(diagnosis), *(_describe_dumps(dumps) if dumps else ())])
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding))
    return 0


def _separate_dumps(names: list[str]) -> tuple[Dumps | None, list[str]]:
    """Return the flight recorder's dumps, and the names of the logs."""
    given = [Path(name) for name in names if name != "-"]
    found = [path for folder in given if folder.is_dir() for path in files_within(folder)]
    # A pipe can be read only once.
    dumps = read_dumps([*found, *(path for path in given if path.is_file())])
    if not dumps:
        return None, names
    logs = [name for name in names if name == "-" or not Path(name).is_dir()]
    logs += [str(path) for path in found if may_be_a_log(path)]
    return dumps, [name for name in logs if Path(name) not in dumps.files]


def _logs(names: Iterable[str]) -> Iterator[tuple[str | None, Source]]:
    for name in names:
        if name == "-":
            yield None, sys.stdin.buffer
        else:
            yield from open_logs([name])


def _describe(diagnosis: Diagnosis) -> Iterator[str]:
    yield printable(f"{diagnosis.cause}: {diagnosis.title}")
    detected = f"{diagnosis.detected_at:%Y-%m-%d %H:%M:%S %Z}" if diagnosis.detected_at else None
    if diagnosis.timeout_only:
        detected = ", ".join(filter(None, (detected, "only by a collective's timeout")))
    sure = "yes" if diagnosis.sure else "no: this is the likeliest reading, and not proven"
    facts = {
        "sure": None if diagnosis.cause in ("none", "unknown") else sure,
        "node": diagnosis.node,
        "rank": diagnosis.rank,
        "occurred": diagnosis.occurred_at and f"{diagnosis.occurred_at:%Y-%m-%d %H:%M:%S %Z}",
        "detected": detected,
        "recovered": "training went on afterwards" if diagnosis.recovered else None,
    }
    for name, value in facts.items():
        if value is not None:
            yield printable(f"  {name:<10}{value}")
    for xid in diagnosis.xids:
        lines = "1 line" if xid.count == 1 else f"{xid.count:,} lines"
        yield f"  {xid.kind:<10}{xid.code} on {xid.device} ({lines})"
    if diagnosis.evidence:
        yield "\nEvidence"
    several = len({line.file for line in diagnosis.evidence}) > 1
    for line in diagnosis.evidence:
        place = f"{line.file}:{line.line}" if several else f"line {line.line}"
        yield printable(f"  {place}: {line.text}")
    yield "\nWhat to do"
    yield textwrap.fill(diagnosis.advice, 100, initial_indent="  ", subsequent_indent="  ")


def _describe_dumps(dumps: Dumps) -> Iterator[str]:
    yield f"\nFlight recorder (dumps read: {dumps.read:,})"
    summary = printable(dumps.report.summary)
    yield textwrap.fill(summary, 100, initial_indent="  ", subsequent_indent="  ")
    groups = dumps.report.groups
    shown = groups if len(groups) <= _GROUPS_SHOWN else [*groups[: _GROUPS_SHOWN - 1], groups[-1]]
    for group in (one.to_dict() for one in shown):
        place = f", called at {group['at']}" if group["at"] else ""
        noun = "rank" if group["count"] == 1 else "ranks"
        yield printable(f"  {noun} {group['ranks']}: {group['state']}{place}")
    if len(groups) > len(shown):
        yield f"  groups left out: {len(groups) - len(shown):,}"
    if dumps.unreadable:
        yield printable(f"  unreadable: {len(dumps.unreadable):,}, such as {dumps.unreadable[0]}")
