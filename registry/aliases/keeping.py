"""What retention and a trainer's rotation must keep for the sake of a run's aliases."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile

from kb.models.run import Run
from registry.aliases.resolving import Outcome, aliases_of, contenders, judge, resolve
from registry.models.alias import Alias
from registry.models.checkpoint import UNDECIDED, Checkpoint
from registry.rules.retention import MOST_UNVERIFIED


@dataclass
class Aliased:
    """Checkpoints, each with the reason to keep it."""

    # For the aliases that people have set.
    chosen: dict[uuid.UUID, str] = field(default_factory=dict)
    # For `latest` and `final`, unless a person has released the checkpoint.
    built_in: dict[uuid.UUID, str] = field(default_factory=dict)


def named_by_aliases(run: Run) -> Aliased:
    aliased = Aliased()
    for alias in aliases_of(run):
        target, reason = resolve(alias).target, f"named by the alias {alias.name}"
        if target and alias.name not in Alias.BUILT_IN:
            aliased.chosen[target.id] = reason
        elif target and not target.released:
            aliased.built_in[target.id] = reason
        if alias.kind == Alias.Kind.METRIC:
            for each in islice(_better_but_unverified(alias, target), MOST_UNVERIFIED):
                reason = f"the alias {alias.name} moves to it once it is verified"
                aliased.chosen.setdefault(each.id, reason)
    return aliased


def _better_but_unverified(alias: Alias, best: Checkpoint | None) -> Iterator[Checkpoint]:
    better = takewhile(lambda each: each != best, contenders(alias))
    for each in better:
        # One that lies only on nodes may never get a copy that the alias could give.
        is_awaited = each.copies.filter(hosts={}, status__in=UNDECIDED).exists()
        if is_awaited and judge(alias, each).outcome == Outcome.UNDECIDED:
            yield each
