"""Check the configuration, database, broker, workers, storage and devices. Exits 1 on a fault."""

import argparse
import dataclasses
import json

from trainkeep.errors import TrainkeepError
from trainkeep_site import bootstrap

_USUAL = (
    *("config", "database", "active", "mail", "broker"),
    *("workers", "beat", "storage", "disk", "devices"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)
    parser.add_argument(
        "checks",
        nargs="*",
        metavar="CHECK",
        help=f"some of {', '.join(_USUAL)} (the default is all of these), or local-worker",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    bootstrap.start_django(args, create=False, migrate=False)
    from trainkeep_site.health import CHECKS, examine

    if unknown := set(args.checks) - set(CHECKS):
        raise TrainkeepError(f"there is no check {min(unknown)!r}: use {', '.join(CHECKS)}")
    findings = []
    for finding in examine(args.checks or list(_USUAL)):
        findings.append(finding)
        if not args.json:
            print(f"{finding.state:<8} {finding.check:<9} {finding.message}", flush=True)
    healthy = all(finding.state != "failed" for finding in findings)
    if args.json:
        print(json.dumps({"ok": healthy, "checks": list(map(dataclasses.asdict, findings))}))
    return 0 if healthy else 1
