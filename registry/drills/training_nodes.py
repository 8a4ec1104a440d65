"""Which of the nodes that jobs train on have been tested.

Drills run where the workers are, or where Slurm puts them, which need not be where jobs train.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from django.db.models import Exists, Max, OuterRef, Q, QuerySet, TextChoices

from kb.models.fleet import Node, NodeAlias, NodeCheck
from registry.models.attempt import Attempt
from registry.models.drill import Drill, DrillRun, DrillStatus


class Test(TextChoices):
    DOUBLE_RUN = "double_run", "A double-run"
    DRILL = "drill", "A load or resume drill"
    SELFCHECK = "selfcheck", "A self-check"
    ANY = "any", "Any of them"


@dataclass(frozen=True)
class TrainingNode:
    """Each test's time is that of the last one that passed or failed."""

    name: str
    fleet: str
    state: str
    last_started_at: datetime | None
    last_double_run_at: datetime | None
    last_drill_at: datetime | None
    last_selfcheck_at: datetime | None


class TrainingNodes:
    """The nodes that an attempt has run on and that are not retired, of one fleet or of all."""

    def __init__(self, fleet: str = "") -> None:
        used = Exists(Attempt.objects.filter(node_links__node=OuterRef("pk")))
        nodes = Node.objects.filter(used).exclude(state=Node.State.RETIRED)
        self._nodes = nodes.filter(fleet__name=fleet) if fleet else nodes

    def listed(self, never: str = "") -> QuerySet[Node]:
        """`never` keeps those that have never had that test."""
        nodes = self._nodes.exclude(self._has_had(never)) if never else self._nodes
        return nodes.select_related("fleet").order_by("name")

    def counts(self) -> dict[str, int]:
        """How many there are in `all`, and how many have never had each test."""
        lacking = {test: self.listed(test).count() for test in Test.values}
        return {"all": self._nodes.count(), **lacking}

    def describe(self, nodes: Iterable[Node]) -> list[TrainingNode]:
        nodes = list(nodes)
        attempts = Attempt.objects.filter(node_links__node__in=nodes)
        started = dict(attempts.values_list("node_links__node").annotate(Max("started_at")))
        checks = _decided_checks().filter(node__in=nodes).values_list("node", "kind")
        checked = {(node, kind): at for node, kind, at in checks.annotate(Max("checked_at"))}
        return [
            TrainingNode(
                name=node.name,
                fleet=node.fleet.name,
                state=node.state,
                last_started_at=started.get(node.pk),
                last_double_run_at=checked.get((node.pk, Test.DOUBLE_RUN)),
                last_drill_at=self._drilled_at.get(node.name),
                last_selfcheck_at=checked.get((node.pk, Test.SELFCHECK)),
            )
            for node in nodes
        ]

    def _has_had(self, test: str) -> Q:
        if test == Test.ANY:
            had = self._has_had
            return had(Test.DOUBLE_RUN) | had(Test.DRILL) | had(Test.SELFCHECK)
        if test == Test.DRILL:
            return Q(name__in=list(self._drilled_at))
        return Q(Exists(_decided_checks().filter(node=OuterRef("pk"), kind=test)))

    @cached_property
    def _drilled_at(self) -> dict[str, datetime]:
        """A drill tests a checkpoint, so it is on no node's record: its runs name their nodes."""
        runs = DrillRun.objects.filter(
            drill__kind__in=(Drill.Kind.LOAD, Drill.Kind.RESUME),
            drill__status__in=(DrillStatus.PASSED, DrillStatus.FAILED),
        )
        places = runs.values_list("nodes").annotate(at=Max("drill__finished_at")).order_by("at")
        merged = dict(NodeAlias.objects.values_list("name", "node__name"))
        return {merged.get(name, name): at for names, at in places for name in names}


def lacks_double_run(node: Node) -> bool:
    return TrainingNodes().listed(Test.DOUBLE_RUN).filter(pk=node.pk).exists()


def _decided_checks() -> QuerySet[NodeCheck]:
    """One that had nothing to be compared with says nothing about its node."""
    return NodeCheck.objects.filter(passed__isnull=False)
