"""Resolving `RUN@ALIAS` to a sound copy of a checkpoint."""

import re
from dataclasses import dataclass, field
from typing import Any

from trainkeep.api.client import Client, RequestRefused, route
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord

ALIAS_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class AliasError(TrainkeepError):
    """An alias gives no checkpoint. The message says why."""


class NoSuchAlias(AliasError):
    """The run or the alias does not exist, or the alias names nothing yet."""


class AliasUnsafe(AliasError):
    """What the alias names is tainted, damaged or gone."""


class AliasUndecided(AliasError):
    """What the alias names is not yet verified, or is out of reach. Asking later may succeed."""


_ERRORS = {"empty": NoSuchAlias, "unsafe": AliasUnsafe}


@dataclass(frozen=True)
class Resolved:
    """A verified, untainted checkpoint."""

    id: str
    run: str
    step: int
    uri: str
    # Every sound copy on shared storage, `uri` first.
    copies: list[str] = field(default_factory=list)
    files: list[FileRecord] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    # What a differential checkpoint builds on, oldest first.
    bases: list["Resolved"] = field(default_factory=list)
    # Why a checkpoint that the alias's rule prefers was passed over, if one was.
    note: str = ""


def is_reference(text: str) -> bool:
    """Whether it reads as `RUN@ALIAS`. A path or a URI with a slash never does."""
    run, _, alias = text.rpartition("@")
    return bool(run and ALIAS_NAME.fullmatch(alias)) and "/" not in run


def alias_route(reference: str, *more: str) -> str:
    if not is_reference(reference):
        raise AliasError(f"Expected RUN@ALIAS, such as llm@best, not {reference!r}.")
    run, _, alias = reference.rpartition("@")
    return route("runs", run, "aliases", alias, *more)


def resolve(reference: str, client: Client | None = None) -> Resolved:
    """Return the checkpoint that `RUN@ALIAS` names, or raise an `AliasError` with the reason.

    `client` defaults to TRAINKEEP_URL and TRAINKEEP_TOKEN. Its own errors pass through.
    """
    path = alias_route(reference)
    try:
        answer = (client or Client()).get(path)
    except RequestRefused as error:
        # A 404 from anything but trainkeep says nothing about the alias.
        if error.code == "not_found":
            raise NoSuchAlias(str(error).partition("(404): ")[2]) from None
        raise
    if answer["checkpoint"] is None:
        raise _ERRORS.get(answer["outcome"], AliasUndecided)(f"{reference}: {answer['reason']}")
    bases = [_resolved(base) for base in answer["bases"]]
    return _resolved(answer["checkpoint"], bases=bases, note=answer["reason"])


def _resolved(checkpoint: dict[str, Any], **more: Any) -> Resolved:
    return Resolved(
        **{name: checkpoint[name] for name in ("id", "run", "step", "uri", "metrics")},
        copies=checkpoint["sound_copies"],
        files=[FileRecord.from_dict(file) for file in checkpoint["files"]],
        **more,
    )
