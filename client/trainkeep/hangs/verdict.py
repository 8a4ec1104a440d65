"""Name the ranks and nodes that a hung job waits for. In doubt, name nobody."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainkeep import hostlist
from trainkeep.hangs.ranks import Rank, Stall, find_stalls, own_frame
from trainkeep.hangs.report import HangReport, describe_frame, group_by_stack, rank_ranges, shorten

_NOBODY = "The evidence points at nobody"
_LARGEST_JOB = 1 << 20


@dataclass(frozen=True)
class _Finding:
    summary: str
    ranks: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)


def name_culprits(samples: list[dict[str, Any]], silent_nodes: Sequence[str] = ()) -> HangReport:
    """Judge the nodes' samples of a job that has stopped. `silent_nodes` gave no sample."""
    found = [(rank, sample["node"]) for sample in samples for rank in sample["ranks"]]
    ranks = [Rank.from_sample(rank, node) for rank, node in found if not rank.get("is_guess")]
    if not ranks:
        return judge([Rank.from_sample(rank, node) for rank, node in found], silent_nodes)
    unnumbered = [(one, node) for one, node in found if one.get("is_guess") and not one["answered"]]
    unnumbered += [(one, each["node"]) for each in samples for one in each.get("unnumbered", [])]
    absent = _absent(ranks)
    if len(absent) == len(unnumbered) == 1 and not silent_nodes:
        process, node = unnumbered.pop()
        ranks.append(Rank.from_sample({**process, "rank": absent[0]}, node))
    return judge(ranks, silent_nodes, [node for one, node in unnumbered if one["frozen"]])


def judge(
    ranks: list[Rank],
    silent_nodes: Sequence[str] = (),
    partly_frozen_nodes: Sequence[str] = (),
    absence: str = "gave no sample",
) -> HangReport:
    """`absence` is the wording for a rank of the job that is not among `ranks`."""
    case = _Case(ranks, sorted(set(silent_nodes)), list(partly_frozen_nodes), absence)
    # The stronger evidence comes first.
    finding = (
        case.frozen()
        or case.nobody_waits()
        or case.mismatched()
        or case.late()
        or case.unseen()
        or case.all_arrived()
    )
    groups = group_by_stack(ranks, set(finding.ranks))
    is_stalled = any(rank.is_waiting or rank.frozen for rank in ranks)
    return HangReport(finding.ranks, finding.nodes, finding.summary, groups, is_stalled)


class _Case:
    """Each public method looks for one kind of hang, and returns None if it is not that kind."""

    def __init__(
        self, ranks: list[Rank], silent: list[str], partly_frozen: list[str], absence: str
    ) -> None:
        self._ranks = ranks
        self._silent = silent
        self._absence = absence
        self._stalls = find_stalls(ranks)
        self._waiting = [rank for rank in ranks if rank.answered and rank.is_waiting]
        self._absent = _absent(ranks)
        self._size = len(ranks) + len(self._absent)
        # A rank that did not answer, but stands where a waiting one does, is waiting too.
        places = {rank.stack for rank in self._waiting if rank.stack}
        self._mute = [
            rank
            for rank in ranks
            if not rank.answered and not rank.is_waiting and rank.stack not in places
        ]
        self._unseen_nodes = {
            *silent,
            *_nodes(self._mute),
            *(partly_frozen if self._absent else ()),
        }

    def frozen(self) -> _Finding | None:
        frozen = [rank for rank in self._ranks if rank.frozen]
        if not frozen:
            return None
        if len(frozen) == len(self._ranks) and (len(frozen) > 1 or self._silent):
            return _Finding(f"{_NOBODY}: every rank is frozen, as in a job that was suspended.")
        verb = "is" if len(frozen) == 1 else "are"
        summary = f"{_who(frozen)} {verb} frozen and cannot answer.{_where(frozen)}"
        return _Finding(summary, _numbers(frozen), _nodes(frozen))

    def nobody_waits(self) -> _Finding | None:
        if self._waiting:
            return None
        if not any(rank.answered or rank.stack for rank in self._ranks):
            return _Finding(f"{_NOBODY}: no rank answered.")
        return _Finding(f"{_NOBODY}: no rank is seen to wait for another.{_where(self._ranks)}")

    def mismatched(self) -> _Finding | None:
        stall = next((stall for stall in self._stalls if len(stall.calls) > 1), None)
        if not stall:
            return None
        calls = sorted(stall.calls.items(), key=lambda call: len(call[1]))
        odd, usual = (
            f"{_listed(_numbers(ranks))} called {call.operation}"
            + (f" on {call.input}" if call.input else "")
            for call, ranks in (calls[0], calls[-1])
        )
        return _Finding(
            f"The ranks disagree about collective {stall.number} of group {stall.group}: {odd}, "
            f"but {usual}. That is a fault in the program, and points at no node."
        )

    def late(self) -> _Finding | None:
        """Ranks that others wait for, and that wait for nobody themselves."""
        if self._stalls:
            missed = {rank: stall for stall in reversed(self._stalls) for rank in stall.missing}
            late = [rank for rank in missed if not rank.is_waiting]
        else:
            missed, late = {}, [one for one in self._ranks if one.answered and not one.is_waiting]
        if not late:
            return None
        goal = _collective(missed[late[0]]) if missed else "the call where the others wait"
        nodes = _nodes(late)
        has_node_to_itself = len(nodes) == 1 and nodes != _nodes(self._ranks)
        if len(late) * 2 > self._size and not has_node_to_itself:
            return _Finding(
                f"{_NOBODY}: most ranks did not arrive at {goal}, so the fault may lie with "
                f"{_listed(_numbers(self._waiting))}, which did.{_where(late)}"
            )
        # Late ranks on several nodes share a cause, or some wait for others in a way that is not
        # recorded. So may a late rank wait for one that cannot be seen.
        is_one_node = len(self._unseen_nodes.union(nodes)) == 1
        summary = f"{_who(late)} did not arrive at {goal}.{_where(late)}"
        return _Finding(summary, _numbers(late), nodes if is_one_node else [])

    def unseen(self) -> _Finding | None:
        """Every rank that answered is waiting, so they may wait for one that did not."""
        ends = [stall for stall in self._stalls if not stall.missing]
        open_ends = [stall for stall in ends if stall.has_unseen_members is not False]
        if (self._stalls and not open_ends) or not (self._mute or self._absent or self._silent):
            return None
        goal = f"in {_collective(open_ends[0])}" if open_ends else "for another rank"
        others = f"the others wait {goal}"
        numbers = sorted({*_numbers(self._mute), *self._absent})
        suspects = self._unseen_nodes
        # A process on a busy machine may be slow to answer. One that is stuck shows where.
        is_stuck = all(one.asked and (one.stack or one.state == "D") for one in self._mute)
        if not is_stuck or len(suspects) > 1 or (not suspects and len(numbers) * 2 > self._size):
            unknown = _listed(numbers) if numbers else _hosts(self._silent)
            return _Finding(f"{_NOBODY}: too little is known of {unknown}, and {others}.")
        if self._mute:
            summary = f"{_who(self._mute)} did not answer, and {others}.{_where(self._mute)}"
            return _Finding(summary, _numbers(self._mute), sorted(suspects))
        who = _listed(numbers).capitalize() if numbers else "The ranks"
        place = f" on {_hosts(suspects)}" if suspects else ""
        return _Finding(f"{who}{place} {self._absence}, and {others}.", numbers, sorted(suspects))

    def all_arrived(self) -> _Finding:
        if not self._stalls:
            return _Finding(f"{_NOBODY}: every rank waits for another.{_where(self._waiting)}")
        full = next((stall for stall in self._stalls if not stall.missing), None)
        if full and len(full.waiting) == 1 and full.has_unseen_members is None:
            return _Finding(
                f"{_NOBODY}: {_listed(_numbers(full.waiting))} waits in {_collective(full)}, and "
                "it is not known which other ranks belong to that group."
            )
        if full:
            return _Finding(
                f"{_NOBODY}: every rank that is known to take part arrived at {_collective(full)}, "
                "and it does not finish. Suspect the network, or a GPU."
            )
        return _Finding(
            f"{_NOBODY}: the ranks that are missing from {_collective(self._stalls[0])} wait for "
            "others elsewhere. The program may call its collectives in different orders."
        )


def _absent(ranks: list[Rank]) -> list[int]:
    """The ranks of the job that are not among `ranks`."""
    size = min(max((rank.world_size or 0 for rank in ranks), default=0), _LARGEST_JOB)
    return sorted(set(range(size)) - {rank.number for rank in ranks})


def _numbers(ranks: Iterable[Rank]) -> list[int]:
    return sorted({rank.number for rank in ranks})


def _nodes(ranks: Iterable[Rank]) -> list[str]:
    return sorted({rank.node for rank in ranks if rank.node})


def _listed(numbers: list[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {rank_ranges(numbers, 60)}"


def _hosts(nodes: Iterable[str]) -> str:
    return shorten(hostlist.compress(nodes), 100)


def _who(ranks: list[Rank]) -> str:
    nodes = _nodes(ranks)
    return _listed(_numbers(ranks)).capitalize() + (f" on {_hosts(nodes)}" if nodes else "")


def _collective(stall: Stall) -> str:
    return f"{next(iter(stall.calls)).operation} {stall.number} of group {stall.group}"


def _where(ranks: list[Rank]) -> str:
    """A sentence about the line where most of `ranks` stand, if any is known."""
    places = Counter(filter(None, (own_frame(rank.stack) for rank in ranks)))
    if not places:
        return ""
    frame, count = places.most_common(1)[0]
    if not ranks[0].stack_is_current:
        subject = "The last recorded call is"
    elif count < len(ranks):
        subject = "One stands" if count == 1 else f"{count:,} of them stand"
    else:
        subject = "It stands" if count == 1 else "They stand"
    return f" {subject} at {describe_frame(frame)}."
