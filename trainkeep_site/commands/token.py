"""Create, list and revoke API tokens."""

import argparse
from datetime import UTC, datetime, timedelta

from trainkeep.errors import TrainkeepError
from trainkeep.times import parse_duration
from trainkeep_site import bootstrap, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    create = actions.add_parser("create", help="print a new token; it is shown only once")
    create.add_argument("name")
    create.add_argument("--role", required=True, choices=terminal.ROLES)
    create.add_argument("--expires", metavar="DURATION", help="such as 90d (default: never)")
    create.add_argument("--run", action="append", help="limit it to this run; repeat for more")
    create.add_argument("--user", metavar="NAME", help="the person it is for; it ends with them")
    create.set_defaults(action=_create)
    listing = actions.add_parser("list", help="show every token, without its secret")
    listing.set_defaults(action=_list)
    revoke = actions.add_parser("revoke", help="refuse a token from now on")
    revoke.add_argument("token", help="its name, or its prefix as `list` shows it")
    revoke.set_defaults(action=_revoke)
    bootstrap.add_data_dir_option(parser, *actions.choices.values())


def run(args: argparse.Namespace) -> int:
    return bootstrap.run_action(args, creating=_create)


def _create(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.tokens import create_token
    from trainkeep_site.accounts.users import find_user

    expires_at = None
    if args.expires:
        try:
            expires_at = datetime.now(UTC) + timedelta(seconds=parse_duration(args.expires))
        except OverflowError:
            raise TrainkeepError("--expires is too far away; leave it out for never") from None
    _, secret = create_token(
        name=args.name,
        role=args.role,
        runs=args.run,
        expires_at=expires_at,
        actor=terminal.actor(),
        user=find_user(args.user) if args.user else None,
    )
    print(secret)


def _list(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.models import Token

    terminal.print_table(
        ["PREFIX", "NAME", "ROLE", "STATE", "EXPIRES", "LAST USED", "RUNS", "MADE BY", "USER"],
        [
            [
                t.prefix,
                t.name,
                t.role,
                "rotate" if t.needs_rotation else t.state,
                t.expires_at,
                t.last_used_at,
                ",".join(t.runs or ""),
                t.created_by,
                t.user,
            ]
            for t in Token.objects.select_related("user")
        ],
    )


def _revoke(args: argparse.Namespace) -> None:
    from django.db.models import Q

    from trainkeep_site.accounts.models import Token
    from trainkeep_site.accounts.tokens import revoke_token

    found = list(Token.objects.filter(Q(name=args.token) | Q(prefix=args.token), revoked_at=None))
    if not found:
        raise TrainkeepError(f"no token in use has the name or prefix {args.token!r}")
    if len(found) > 1:
        prefixes = ", ".join(token.prefix for token in found)
        raise TrainkeepError(f"several tokens have that name; give one prefix: {prefixes}")
    revoke_token(found[0], actor=terminal.actor())
    print(f"Revoked {found[0].name} ({found[0].prefix}).")
