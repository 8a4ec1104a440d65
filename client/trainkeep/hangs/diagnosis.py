"""Join what the flight recorder's dumps say to the diagnosis of a job's logs."""

from dataclasses import replace

from trainkeep.diagnose import Diagnosis
from trainkeep.diagnose.signatures import advice_for
from trainkeep.hangs.dumps import Dumps

_NO_CAUSE = ("none", "unknown", "hang")
_ABOUT_A_CULPRIT = (
    "Read the log of each rank that did not arrive, and the dmesg of its node. Restart the job; if "
    "the same node is named again, replace it."
)
_ABOUT_NOBODY = (
    "If the ranks called different collectives, mend the program. Otherwise check the network's "
    "links and each node's dmesg, and restart the job."
)


def diagnose_hang(dumps: Dumps, of_logs: Diagnosis | None) -> Diagnosis:
    """A cause in the logs comes first, since it explains why the ranks wait."""
    report = dumps.report
    if not report.is_stalled:
        return of_logs or Diagnosis("none", "No rank waits for another", advice_for("none"))
    if of_logs and of_logs.cause not in _NO_CAUSE and not of_logs.recovered:
        return of_logs
    base = of_logs if of_logs and of_logs.cause == "hang" else Diagnosis("hang", "", "")
    rank = report.ranks[0] if len(report.ranks) == 1 else None
    is_sure = bool(report.ranks) and not dumps.is_inferred
    return replace(
        base,
        title="Ranks wait in a collective" if rank is None else f"Ranks wait for rank {rank}",
        advice=_ABOUT_A_CULPRIT if report.ranks else _ABOUT_NOBODY,
        # Dumps name no machine. The logs' node holds only if they blame the same rank.
        node=base.node if base.rank == rank else None,
        rank=rank,
        sure=is_sure and base.node is None,
        cause_is_sure=is_sure or base.cause_is_sure,
    )
