"""Print the URI of a sound copy of the checkpoint that RUN@ALIAS names.

Exit status: 0 found; 1 it is tainted, damaged or gone; 2 no answer, or it is not yet verified;
3 there is no such alias, or it names nothing yet.
"""

import argparse
import json
import sys
from collections.abc import Callable

from trainkeep.api.aliases import AliasUnsafe, NoSuchAlias, Resolved, is_reference, resolve
from trainkeep.api.client import Client

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reference", metavar="RUN@ALIAS", help="such as llm@best or llm@latest")
    parser.add_argument("--json", action="store_true", help="also print its id, step and metrics")


def run(args: argparse.Namespace) -> int:
    return report("resolve", lambda: resolve(args.reference), as_json=args.json)


def report(command: str, find: Callable[[], Resolved], *, as_json: bool, **shown: str) -> int:
    """Print the answer or the reason, and return the exit status that both commands share."""
    try:
        found = find()
    except (AliasUnsafe, NoSuchAlias) as error:
        print(f"trainkeep {command}: {error}", file=sys.stderr)
        return 1 if isinstance(error, AliasUnsafe) else 3
    if found.note:
        print(f"trainkeep {command}: Giving step {found.step}. {found.note}", file=sys.stderr)
    facts = {name: getattr(found, name) for name in ("uri", "id", "run", "step", "metrics")}
    facts["bases"] = [base.uri for base in found.bases]
    print(json.dumps(facts | shown) if as_json else shown.get("directory", found.uri))
    return 0


def checkpoint_id(client: Client, text: str) -> str:
    """The id that was given, or that of the checkpoint which `RUN@ALIAS` gives."""
    return resolve(text, client).id if is_reference(text) else text
