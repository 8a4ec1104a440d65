"""Detect an optimizer's state that is absent, left from an earlier save, or begun again."""

import math
import re
from collections.abc import Iterator, Sequence

from trainkeep.verify.file_result import FileResult
from trainkeep.verify.profiles import Profile, Summary, differs, paired_parts
from trainkeep.verify.report import Finding, error
from trainkeep.verify.roles import Role, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, counters_of, declared_accumulation

_NO_GRADIENT = 1e-25
_RUNNING_AVERAGE = re.compile(r"\.exp_avg(_sq)?$")


def judge_empty_state(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """Adam keeps two moments for each parameter from its first update on."""
    holder = next((scan for scan in scans if "amsgrad" in scan.facts.settings), None)
    if holder is None or any(scan.findings or not scan.digest for scan in scans):
        return
    if holder.facts.settings.get("has_distributed_optimizer"):
        return  # Megatron then keeps the moments in other files, which may not have been given.
    step = counters_of(scans).step or 0
    if step <= SCALER_WARM_UP * max(declared_accumulation(scans), default=1):
        return
    names = (tensor.name for scan in scans for tensor in scan.tensors)
    if not any("exp_avg" in name or role_of(name, 1) is Role.MOMENTUM for name in names):
        message = f"It has Adam's settings but none of its moments, at step {step}."
        yield error("missing_optimizer", holder.path, message)


def judge_stale_moments(profile: Profile, baseline: Profile, updates: int) -> Iterator[Finding]:
    """Every update changes the moments, so after `updates` of them they cannot all be the same."""
    first = None
    for part, before in paired_parts(profile, baseline):
        for key, (path, row) in part.tensors.items() if part else ():
            moment = Summary(*row)
            if _is_moment(moment):
                if key not in before.tensors or differs(before.tensors[key][1], row):
                    return
                if moment.magnitude and _RUNNING_AVERAGE.search(moment.name):
                    first = first or (path, moment.name)
    if first:
        message = f"The optimizer made {updates} updates, but its moments are the baseline's."
        yield error("stale_file", first[0], message, first[1])


def may_have_decayed(weight: Summary, profile: Profile) -> bool:
    """Whether weight decay can explain a vanishing weight.

    It can if the weight gets no gradient, and then its moments vanish with it.
    """
    rows = (Summary(*row) for file in profile["files"].values() for row in file["tensors"])
    moments = [each for each in rows if each.shape == weight.shape and _is_moment(each)]
    return not moments or any(each.magnitude < _NO_GRADIENT for each in moments)


def _is_moment(tensor: Summary) -> bool:
    role = role_of(tensor.name, len(tensor.shape))
    return role in (Role.MOMENTUM, Role.SQUARES) and math.prod(tensor.shape) > 1


def judge_restarts(profile: Profile, baseline: Profile) -> Iterator[Finding]:
    """One optimizer counts from zero again, while another has gone on."""
    now, before = profile.get("optimizers", {}), baseline.get("optimizers", {})
    counts = {key: (now[key], before[key]) for key in sorted(now.keys() & before.keys())}
    if not any(count > earlier for count, earlier in counts.values()):
        return
    for key, (count, earlier) in counts.items():
        if count < earlier:
            message = f"This optimizer went back from step {earlier} to {count}; another went on."
            yield error("step_mismatch", None, message, key)
