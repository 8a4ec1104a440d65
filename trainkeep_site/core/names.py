"""The names of runs, fleets and nodes, which appear in URLs, host lists and commands."""

import re

from django.core.exceptions import ValidationError

MAX_NAME_LENGTH = 200
# The most nodes that one request can name.
MAX_NODES = 50_000
# The actor of what the service does by itself. No user can have this name.
SYSTEM_ACTOR = "trainkeep (automatic)"
# A leading letter or digit keeps a name from reading as an option or as `..`.
RUN_NAME = r"^[^\s/\\?#%.\-\x00-\x1f\x7f][^/\\?#%\x00-\x1f\x7f]*$"
NODE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._:\-]*$"

_RUN_NAME = re.compile(RUN_NAME)
_NODE_NAME = re.compile(NODE_NAME)


def check_name(name: str, field: str) -> str:
    """Return the name of a run or a fleet, or refuse it."""
    if len(name) > MAX_NAME_LENGTH or not _RUN_NAME.fullmatch(name) or name != name.rstrip():
        raise ValidationError(
            {
                field: f"{name[:80]!r} is not a valid name. Use up to {MAX_NAME_LENGTH} characters "
                "without / \\ ? # %, and do not begin with a dot, a hyphen or a space."
            }
        )
    return name


def check_node_name(name: str, field: str = "nodes") -> str:
    """Return the name of a node, or refuse it."""
    if len(name) > MAX_NAME_LENGTH or not _NODE_NAME.fullmatch(name):
        raise ValidationError(
            {
                field: f"{name[:80]!r} is not a host name. Use up to {MAX_NAME_LENGTH} letters, "
                "digits and . _ : -, beginning with a letter or a digit."
            }
        )
    return name
