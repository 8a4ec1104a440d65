"""Check that a checkpoint is whole and sound; needs no server.

Exits with 0 if it is, 1 if it is corrupt, and 2 if it could not be checked.
"""

import argparse
import json
import os
from typing import TYPE_CHECKING

from trainkeep.cli.reading import byte_count, counted, positive_integer, progress_bar, size_text

if TYPE_CHECKING:
    from trainkeep.verify import Report

ERROR_STATUS = 2
_STATUSES = {"verified": 0, "corrupt": 1, "unreachable": 2}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "uri", metavar="URI", help="a file or a directory: a path, file:// or s3://"
    )
    parser.add_argument("--baseline", metavar="URI", help="a sound earlier checkpoint of the run")
    parser.add_argument(
        "--new-layout",
        action="store_true",
        help="tensors and files may have vanished or changed shape since the baseline",
    )
    parser.add_argument(
        "--accept",
        metavar="KEY",
        action="append",
        default=[],
        help="turn the finding with this key into a note; may be repeated",
    )
    parser.add_argument("--digest", choices=("blake3", "sha256"), default="blake3")
    parser.add_argument("--threads", type=positive_integer, metavar="N")
    parser.add_argument("--rate-limit", type=byte_count, metavar="BYTES", help="a second: 200MiB")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    # NumPy would spend a tenth of a second starting threads for linear algebra.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from trainkeep.storage import RateLimiter
    from trainkeep.verify import verify_checkpoint

    with progress_bar() as progress:
        report = verify_checkpoint(
            args.uri,
            baseline=args.baseline,
            same_layout=not args.new_layout,
            accepted=set(args.accept),
            algorithm=args.digest,
            threads=args.threads,
            limiter=RateLimiter(args.rate_limit) if args.rate_limit else None,
            progress=progress,
        )
    print(json.dumps(report.to_dict()) if args.json else _as_text(report))
    return _STATUSES[report.status]


def _as_text(report: "Report") -> str:
    lines = []
    for finding in report.findings:
        place = ": ".join(filter(None, (finding.file, finding.tensor)))
        lines.append(f"{finding.severity} [{finding.code}] {place}".rstrip())
        lines.append(f"    {finding.message}")
        if finding.basis == "plausibility":
            lines.append(f"    Key: {finding.key}")
    summary = f"{report.status}: {report.uri}"
    if report.files:
        details = [
            "only bytes were checked" if report.format == "bytes" else report.format,
            *([] if report.step is None else [f"step {report.step}"]),
            counted(len(report.files), "file"),
            counted(report.tensor_count, "tensor"),
            size_text(sum(file.size for file in report.files)),
        ]
        summary += f" ({', '.join(details)})"
    return "\n".join([*lines, summary])
