"""List the nodes that are out of service, or print them as a host list for sbatch."""

import argparse
import json

from trainkeep.api.client import Client

# The same status as `trainkeep resume` uses when the server does not answer.
ERROR_STATUS = 2
_UNFIT = ("suspect", "quarantined", "in_repair", "retired")


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--exclude", action="store_true", help="print only a host list, for `sbatch --exclude`"
    )
    which.add_argument("--state", choices=["in_service", "spare", *_UNFIT], help="list this state")
    parser.add_argument("--fleet", help="only this fleet's nodes")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    client = Client()
    if args.exclude:
        excluded = client.get("excluded-nodes/", fleet=args.fleet)
        print(json.dumps(excluded) if args.json else excluded["hostlist"])
        return 0

    nodes = [
        node
        for state in ([args.state] if args.state else _UNFIT)
        for node in client.results("nodes/", fleet=args.fleet, state=state, limit=1000)
    ]
    if args.json:
        print(json.dumps({"nodes": nodes}))
    elif not nodes:
        print(f"No node is {(args.state or 'out of service').replace('_', ' ')}.")
    else:
        width = max(len(node["name"]) for node in nodes)
        for node in nodes:
            since = node["state_since"][:16].replace("T", " ")
            print(f"{node['name']:<{width}}  {node['state']:<11}  since {since} UTC")
    return 0
