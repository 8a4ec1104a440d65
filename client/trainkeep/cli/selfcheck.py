"""Test this node's devices for silent data corruption.

Runs a fixed workload on each GPU (or the CPU) and, where TRAINKEEP_URL is set, compares its
digests with those of like devices and puts the result on the node's record. Exit status: 0 no
fault found, 1 a device failed, 2 the check could not be run or reported.
"""

import argparse
import json
import os
import sys
import uuid
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.distributed.launch import node_name
from trainkeep.drill.peers import judge_device
from trainkeep.errors import TrainkeepError

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action="append", help="cpu or cuda:N; by default every GPU")
    parser.add_argument("--node", help="by default TRAINKEEP_NODE, else the host's name")
    parser.add_argument("--fleet", help="the fleet of a node that is new")
    parser.add_argument("--rounds", type=int, default=10, help="repeats of each calculation (10)")
    parser.add_argument(
        "--memory", type=int, metavar="MIB", help="memory to test (80%% of a GPU's, 256 on a CPU)"
    )
    parser.add_argument("--offline", action="store_true", help="do not contact the server")
    parser.add_argument("--inject", action="store_true", help="flip a bit, for a game day")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.rounds < 2 or (args.memory or 0) < 0:
        raise TrainkeepError("--rounds must be at least 2, and --memory cannot be negative")
    client = Client() if os.environ.get("TRAINKEEP_URL") and not args.offline else None
    node, reports = _screen(args)
    judged = _report(client, node, reports, args.fleet) if client else None
    reported = judged is not None
    if judged is None:
        print("Not reported: compared only with this node's other devices.", file=sys.stderr)
        judged = [judge_device(each, _neighbours(each, reports))._asdict() for each in reports]
    devices = [
        {**report, "passed": verdict["passed"], "summary": verdict["summary"]}
        for report, verdict in zip(reports, judged, strict=True)
    ]
    if args.json:
        print(json.dumps({"node": node, "reported": reported, "devices": devices}))
    else:
        for each in devices:
            ecc = f" Corrected ECC errors: {each['ecc']['corrected']}." if each["ecc"] else ""
            print(f"{node} {each['device']}: {each['summary']}{ecc}")
    if any(each["passed"] is False for each in devices):
        return 1
    return ERROR_STATUS if client and not reported else 0


def _report(
    client: Client, node: str, reports: list[dict[str, Any]], fleet: str | None
) -> list[dict[str, Any]] | None:
    """The server's verdicts. None if it gave none: what the check found must still be shown."""
    body = {"id": str(uuid.uuid4()), "devices": reports, **({"fleet": fleet} if fleet else {})}
    try:
        return list(client.post(route("nodes", node, "selfchecks"), body)["devices"])
    except TrainkeepError as error:
        print(f"trainkeep selfcheck: {error}", file=sys.stderr)
        return None


def _screen(args: argparse.Namespace) -> tuple[str, list[dict[str, Any]]]:
    try:
        import torch
    except ImportError as error:
        raise TrainkeepError("the self-check needs torch") from error
    from trainkeep.drill.environment import gpus
    from trainkeep.drill.screening import screen

    memory = None if args.memory is None else args.memory << 20
    reports = []
    for name in dict.fromkeys(args.device or [gpu["device"] for gpu in gpus()] or ["cpu"]):
        try:
            device = torch.device(name)
            reports.append(
                screen(device, rounds=args.rounds, memory_bytes=memory, inject=args.inject)
            )
        except (RuntimeError, AssertionError) as error:
            raise TrainkeepError(f"cannot check {name}: {error}") from error
    return args.node or node_name(), reports


def _neighbours(report: dict[str, Any], reports: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [
        other["digests"]
        for other in reports
        if other is not report and other["fingerprint"] == report["fingerprint"]
    ]
