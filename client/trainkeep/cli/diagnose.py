"""Name the first cause of a failure in job logs or dmesg."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator

from trainkeep.diagnose import Diagnosis, diagnose_logs, load_signatures
from trainkeep.diagnose.files import open_logs
from trainkeep.diagnose.reading import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="FILE",
        help="a log, a directory of them, or - for standard input; several are read as one job",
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
    diagnosis = diagnose_logs(_logs(args.logs), signatures, zone=args.zone, encoding=args.encoding)
    if args.json:
        print(json.dumps(diagnosis.to_dict()))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(_describe(diagnosis)).encode(encoding, "replace").decode(encoding))
    return 0


def _logs(names: list[str]) -> Iterator[tuple[str | None, Source]]:
    for name in names:
        if name == "-":
            yield None, sys.stdin.buffer
        else:
            yield from open_logs([name])


def _describe(diagnosis: Diagnosis) -> Iterator[str]:
    yield _printable(f"{diagnosis.cause}: {diagnosis.title}")
    detected = f"{diagnosis.detected_at:%Y-%m-%d %H:%M:%S %Z}" if diagnosis.detected_at else None
    if diagnosis.timeout_only:
        detected = ", ".join(filter(None, (detected, "only by a collective's timeout")))
    facts = {
        "node": diagnosis.node,
        "rank": diagnosis.rank,
        "occurred": diagnosis.occurred_at and f"{diagnosis.occurred_at:%Y-%m-%d %H:%M:%S %Z}",
        "detected": detected,
        "recovered": "training went on afterwards" if diagnosis.recovered else None,
    }
    for name, value in facts.items():
        if value is not None:
            yield _printable(f"  {name:<10}{value}")
    for xid in diagnosis.xids:
        lines = "1 line" if xid.count == 1 else f"{xid.count:,} lines"
        yield f"  {xid.kind:<10}{xid.code} on {xid.device} ({lines})"
    if diagnosis.evidence:
        yield "\nEvidence"
    several = len({line.file for line in diagnosis.evidence}) > 1
    for line in diagnosis.evidence:
        place = f"{line.file}:{line.line}" if several else f"line {line.line}"
        yield _printable(f"  {place}: {line.text}")
    yield "\nWhat to do"
    yield textwrap.fill(diagnosis.advice, 100, initial_indent="  ", subsequent_indent="  ")


def _printable(text: str) -> str:
    # A log's control characters must not drive the terminal.
    return "".join(character if character.isprintable() else " " for character in text)
