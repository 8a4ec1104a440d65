"""Data-parallel replicas must hold the same bits. One that does not has computed wrongly."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import data_parallel_group, replicas_of
from trainkeep.drill.digests import settle, start_digest
from trainkeep.drill.record import bytes_digest
from trainkeep.drill.state import TrainingState
from trainkeep.guards.judging import Violation

logger = logging.getLogger("trainkeep")


class ReplicaCheck:
    """Compares digests within each set of ranks that holds the same part of the model."""

    def __init__(
        self, ranks: Ranks, model: torch.nn.Module, replicas: Sequence[int] | None, step: int
    ) -> None:
        self._ranks = ranks
        self._agreed_at = step
        plain, ignored = (replicas, set()) if replicas else data_parallel_group(model)
        # A set of replicas is named by a digest, which stays short among thousands of ranks.
        self._weights: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        names: dict[tuple[int, ...], str] = {}
        for name, weight in TrainingState(model).weights().items():
            holders = replicas_of(weight, plain)
            if len(holders) > 1 and id(weight) not in ignored:
                if holders not in names:
                    names[holders] = bytes_digest(repr(sorted(holders)).encode())
                self._weights[names[holders]][name] = weight
        self.is_possible = any(ranks.gather(bool(self._weights)))
        if ranks.size > 1 and ranks.is_first and not self.is_possible:
            logger.warning(
                "No two ranks are known to hold the same weights (as under pure FSDP), so "
                "replicas are not compared. Double-runs can still find silent corruption."
            )

    def compare(self, step: int) -> Violation | None:
        if not self.is_possible or step == self._agreed_at:
            return None
        digests = {
            group: {name: start_digest(weight) for name, weight in weights.items()}
            for group, weights in self._weights.items()
        }
        settle(digest for each in digests.values() for digest in each.values())
        mine = {
            group: {name: digest.hex for name, digest in each.items()}
            for group, each in digests.items()
        }
        summaries = self._ranks.gather(
            {group: bytes_digest(repr(each).encode()) for group, each in mine.items()}
        )
        for group in sorted({group for summary in summaries for group in summary}):
            votes = {rank: each[group] for rank, each in enumerate(summaries) if group in each}
            if len(set(votes.values())) > 1:
                return self._accuse(step, votes, self._ranks.gather(mine.get(group, {})))
        self._agreed_at = step
        return None

    def _accuse(self, step: int, votes: dict[int, str], digests: list[dict[str, str]]) -> Violation:
        holders = [digests[rank] for rank in votes]
        tensor = next(
            (name for name in holders[0] if len({each.get(name) for each in holders}) > 1),
            "weights",
        )
        common, count = Counter(votes.values()).most_common(1)[0]
        odd: tuple[int, ...] = ()
        if 2 * count > len(votes):
            odd = tuple(rank for rank, vote in votes.items() if vote != common)
            who = ", ".join(f"rank {rank} on {self._ranks.nodes[rank]}" for rank in odd[:8])
            message = f"At step {step}, {tensor} of {who} differs from {count} other replicas"
        else:
            message = (
                f"At step {step}, {len(votes)} replicas disagree on {tensor}, "
                "with no majority to say which is wrong"
            )
        return Violation("replicas_differ", step, message, self._agreed_at + 1, "sdc", odd)
