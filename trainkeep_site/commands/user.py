"""Create, list and change the people who sign in."""

import argparse
import sys

from trainkeep_site import bootstrap, terminal


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    create = actions.add_parser("create", help="add a user and print a new password")
    password = actions.add_parser("password", help="give a user a new password and print it")
    role = actions.add_parser("role", help="change a user's role")
    disable = actions.add_parser("disable", help="end a user's sessions and personal tokens")
    enable = actions.add_parser("enable", help="let a disabled user in again")
    listing = actions.add_parser("list", help="show every user")

    for each in (create, password, role, disable, enable):
        each.add_argument("name")
    for each in (create, password):
        each.add_argument(
            "--password-stdin", action="store_true", help="read the password from standard input"
        )
    bootstrap.add_data_dir_option(parser, *actions.choices.values())
    create.add_argument("--role", required=True, choices=terminal.ROLES)
    role.add_argument("role", choices=terminal.ROLES)

    create.set_defaults(action=_create)
    password.set_defaults(action=_password)
    role.set_defaults(action=_update, is_active=None)
    disable.set_defaults(action=_update, role=None, is_active=False)
    enable.set_defaults(action=_update, role=None, is_active=True)
    listing.set_defaults(action=_list)


def run(args: argparse.Namespace) -> int:
    return bootstrap.run_action(args, creating=_create)


def _create(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.users import create_user

    password = _new_password(args)
    create_user(username=args.name, role=args.role, password=password, actor=terminal.actor())
    if not args.password_stdin:
        print(password)


def _password(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.users import find_user, set_password

    password = _new_password(args)
    set_password(find_user(args.name), password, actor=terminal.actor())
    if not args.password_stdin:
        print(password)


def _update(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.users import find_user, update_user

    update_user(
        find_user(args.name), role=args.role, is_active=args.is_active, actor=terminal.actor()
    )


def _list(args: argparse.Namespace) -> None:
    from trainkeep_site.accounts.models import User

    terminal.print_table(
        ["NAME", "ROLE", "STATE", "LAST SIGN-IN"],
        [
            [user.username, user.role, "active" if user.is_active else "disabled", user.last_login]
            for user in User.objects.all()
        ],
    )


def _new_password(args: argparse.Namespace) -> str:
    from trainkeep_site.accounts.users import generate_password

    return sys.stdin.readline().rstrip("\r\n") if args.password_stdin else generate_password()
