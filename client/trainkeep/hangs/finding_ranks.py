"""Tell the ranks among a command's processes from its launchers, shells and loader workers."""

import re
from typing import Any

from trainkeep.hangs import processes
from trainkeep.hangs.processes import Process

_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|ft_launcher|deepspeed|accelerate|trainkeep|srun|mpirun)"
    r"|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+|accelerate\.commands\.\w+"
)
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


def find_ranks(
    tree: list[Process], answers: dict[int, dict[str, Any]]
) -> dict[Process, dict[str, Any]]:
    """Say which rank each is. `answers` has the last words of each process that has a probe.

    What torch.distributed says is certain. The environment is a fallback, since launchers may have
    a RANK of their own, and workers inherit their rank's.
    """
    ranks = {
        process: _identity(about["rank"], about["world_size"], about["member_of"])
        for process in tree
        if "rank" in (about := answers.get(process.pid, {}))
    }
    above_ranks = {pid for process in ranks for pid in process.ancestors}
    others = [
        process
        for process in tree
        if process not in ranks and process.pid not in above_ranks and not _is_launcher(process)
    ]
    # Python comes before the shell that started it, and otherwise parents before children.
    for process in sorted(others, key=lambda process: process.pid not in answers):
        claim = _from_environment(process.pid)
        if not claim or any(claim["rank"] == known["rank"] for known in ranks.values()):
            continue
        relatives = [one for one in ranks if one.pid in process.ancestors]
        relatives += [one for one in ranks if process.pid in one.ancestors]
        if process.pid in answers or not relatives:
            is_inherited = any(claim == _from_environment(one.pid) for one in relatives)
            if not is_inherited:
                ranks[process] = claim
    if not ranks and (alone := next((one for one in others if one.pid in answers), None)):
        task = processes.variables(alone.pid).get("SLURM_PROCID", "")
        number = int(task) if task.isdecimal() else 0
        ranks[alone] = {**_identity(number, None, {}), "is_guess": True}
    return ranks


def may_be_a_rank(process: Process, ranks: dict[Process, dict[str, Any]]) -> bool:
    """Whether a Python process that cannot answer may be a rank with no RANK in its environment."""
    certain = [one for one, identity in ranks.items() if not identity.get("is_guess")]
    is_relative = any(
        one.pid in process.ancestors or process.pid in one.ancestors for one in certain
    )
    return process not in ranks and not is_relative and not _is_launcher(process)


def _is_launcher(process: Process) -> bool:
    return any(map(_LAUNCHER.fullmatch, processes.arguments(process.pid)[:4])) and (
        "LOCAL_RANK" not in processes.variables(process.pid)
    )


def _from_environment(pid: int) -> dict[str, Any] | None:
    variables = processes.variables(pid)
    for rank, size in _RANK_VARIABLES:
        if variables.get(rank, "").isdecimal():
            world_size = int(variables[size]) if variables.get(size, "").isdecimal() else None
            return _identity(int(variables[rank]), world_size, {})
    return None


def _identity(rank: int, world_size: int | None, member_of: dict[str, Any]) -> dict[str, Any]:
    return {"rank": rank, "world_size": world_size, "member_of": member_of}
