"""What the check of one resume has found so far."""

from dataclasses import asdict, dataclass, field
from typing import Any

_MOST_DIFFERENCES, _LONGEST_MESSAGE = 50, 2000
ANY_PART = "*"


@dataclass(frozen=True)
class Difference:
    part: str
    message: str
    # It has no innocent explanation.
    proven: bool = False


@dataclass
class Result:
    # The parts that were the same, and those that could not be compared, with the reason.
    matched: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    differences: list[Difference] = field(default_factory=list)
    # By part, why no difference in it stops the job.
    excuses: dict[str, str] = field(default_factory=dict)
    _said: set[tuple[str, bool]] = field(default_factory=set)

    def same(self, part: str) -> None:
        if part not in self.matched:
            self.matched.append(part)

    def differs(self, part: str, message: str, *, proven: bool = False) -> None:
        if proven and (excuse := self._excuse(part)):
            message, proven = f"{message} {excuse}", False
        difference = Difference(part, message[:_LONGEST_MESSAGE], proven)
        if difference not in self.differences:
            self.differences.append(difference)

    def differs_first(self, part: str, message: str, *, proven: bool = False) -> None:
        """For what each later step would say again."""
        if (part, True) not in self._said and (part, proven) not in self._said:
            self._said.add((part, proven))
            self.differs(part, message, proven=proven)

    def to_fields(self) -> dict[str, Any]:
        differing = {each.part for each in self.differences}
        differences = sorted(self.differences, key=lambda each: not each.proven)
        return {
            "matched": [part for part in self.matched if part not in differing],
            "differences": [asdict(each) for each in differences[:_MOST_DIFFERENCES]],
            "unchecked": [
                {"part": part, "message": why[:_LONGEST_MESSAGE]}
                for part, why in self.unchecked.items()
                if part not in differing and part not in self.matched
            ],
        }

    def _excuse(self, part: str) -> str | None:
        return self.excuses.get(part) or self.excuses.get(ANY_PART)
