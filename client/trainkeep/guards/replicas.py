"""Data-parallel replicas must hold the same bits. One that does not has computed wrongly."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import torch

from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import data_parallel_group, replicas_of
from trainkeep.drill.digests import settle, start_digest
from trainkeep.drill.record import bytes_digest
from trainkeep.drill.state import TrainingState
from trainkeep.guards.judging import Violation

logger = logging.getLogger("trainkeep")

# Checksums are residues of these primes. A float holds the sum of two million of them exactly.
_PRIMES = (2**31 - 1, 2**31 - 19)
# Of replicas that disagree, this many are asked for the digest of each tensor.
_MOST_ASKED = 16

# By set of replicas, and by tensor.
_Digests = dict[str, dict[str, str]]
# The ranks of one set of replicas that agree with each other, the most numerous first.
_Camps = list[list[int]]


class ReplicaCheck:
    """Compares digests within each set of ranks that holds the same part of the model."""

    def __init__(
        self, ranks: Ranks, model: torch.nn.Module, replicas: Sequence[int] | None, step: int
    ) -> None:
        self._ranks = ranks
        self._first_step = self._agreed_at = step
        plain, ignored = (replicas, set()) if replicas else data_parallel_group(model)
        # A set of replicas is named by a digest, which stays short among thousands of ranks.
        self._weights: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        # The first rank of a set takes away what the others add, so that agreement sums to 0.
        self._factors: dict[str, int] = {}
        names: dict[tuple[int, ...], str] = {}
        for name, weight in TrainingState(model).weights().items():
            holders = replicas_of(weight, plain)
            # Megatron and DeepSpeed mark an expert's weights like this.
            is_own = id(weight) in ignored or getattr(weight, "allreduce", True) is False
            if len(holders) > 1 and not is_own:
                if holders not in names:
                    names[holders] = group = bytes_digest(repr(sorted(holders)).encode())
                    self._factors[group] = 1 - len(holders) if ranks.rank == min(holders) else 1
                self._weights[names[holders]][name] = weight
        self.is_possible = bool(ranks.total(len(self._weights))[0])
        if self.is_possible:
            self._compare(step)
        elif ranks.is_first:
            logger.warning(
                "No two ranks are known to hold the same weights (as under pure FSDP or ZeRO-3), "
                "so replicas are not compared. Double-runs can still find silent corruption."
            )

    def compare(self, step: int) -> Violation | None:
        return self._compare(step) if self.is_possible and step != self._agreed_at else None

    def _compare(self, step: int) -> Violation | None:
        digests = self._digests()
        while not self._agree(digests):
            found = self._examine(step, digests)
            if isinstance(found, Violation):
                return found
            if not found:  # The ranks disagree about who is whose replica.
                self.is_possible = False
                return None
            for tensors in (*self._weights.values(), *digests.values()):
                for name in found:
                    tensors.pop(name, None)
        self._agreed_at = step
        return None

    def _digests(self) -> _Digests:
        started = {
            group: {name: start_digest(weight) for name, weight in weights.items()}
            for group, weights in self._weights.items()
        }
        settle(digest for each in started.values() for digest in each.values())
        return {
            group: {name: digest.hex for name, digest in each.items()}
            for group, each in started.items()
        }

    def _agree(self, digests: _Digests) -> bool:
        """Two numbers from each rank settle it, however many sets of replicas there are."""
        summaries = _summaries(digests).items()
        own = sum(self._factors[group] * int(summary, 16) for group, summary in summaries)
        totals = self._ranks.total(*(own % prime for prime in _PRIMES))
        return not any(int(total) % prime for total, prime in zip(totals, _PRIMES, strict=True))

    def _examine(self, step: int, digests: _Digests) -> Violation | list[str]:
        """Return the fault in one set of replicas, or the tensors that differ there by design."""
        ranks = self._ranks
        summaries = ranks.gather_first(_summaries(digests))
        group, camps = _first_dispute(summaries)
        disputed, asked = ranks.on_first(lambda: (group, [each[0] for each in camps[:_MOST_ASKED]]))
        own = None
        if ranks.rank in asked:
            weights = self._weights[disputed].items()
            own = {name: [digests[disputed][name], each.requires_grad] for name, each in weights}
        answers = list(filter(None, ranks.gather_first(own)))
        return ranks.on_first(lambda: self._judge(step, camps, answers))

    def _judge(
        self, step: int, camps: _Camps, answers: list[dict[str, list[object]]]
    ) -> Violation | list[str]:
        held = {name: facts for answer in answers for name, facts in answer.items()}
        names = [name for name in held if any(each.get(name) != held[name] for each in answers)]
        if not names:
            logger.warning("The ranks name different replicas, so replicas are not compared.")
            return []
        count, trained = sum(map(len, camps)), sum(bool(facts[1]) for facts in held.values())
        # A fault strikes one replica, and one of a pair in a few tensors. Training apart does not.
        is_even = len(camps[0]) == len(camps[-1])
        is_everywhere = 2 * len(names) > trained and (
            trained > 1 or self._agreed_at == self._first_step
        )
        if step == self._first_step or (is_even and (count > 2 or is_everywhere)):
            logger.warning(
                "At step %d the replicas differ in %s and %d more tensors, as experts and local "
                "SGD do by design. Those are not compared from now on.",
                *(step, names[0], len(names) - 1),
            )
            return names
        odd: tuple[int, ...] = ()
        if 2 * len(camps[0]) > count:
            odd = tuple(sorted(rank for camp in camps[1:] for rank in camp))
            who = ", ".join(f"rank {rank} on {self._ranks.nodes[rank]}" for rank in odd[:8])
            message = (
                f"At step {step}, {names[0]} of {who} differs from {len(camps[0])} other replicas"
            )
        else:
            message = (
                f"At step {step}, {count} replicas disagree on {names[0]}, "
                "with no majority to say which is wrong"
            )
        since = self._agreed_at + 1
        return Violation("replicas_differ", step, message, since, "sdc", odd, stops=bool(odd))


def _summaries(digests: _Digests) -> dict[str, str]:
    return {group: bytes_digest(repr((group, each)).encode()) for group, each in digests.items()}


def _first_dispute(summaries: list[dict[str, str]]) -> tuple[str, _Camps]:
    votes: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, summary in enumerate(summaries):
        for group, vote in summary.items():
            votes[group][vote].append(rank)
    group = min((group for group, camps in votes.items() if len(camps) > 1), default="")
    return group, sorted(votes[group].values(), key=len, reverse=True)
