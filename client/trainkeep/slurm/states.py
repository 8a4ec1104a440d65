"""What Slurm's job states mean for an attempt."""

# For each state that a job can end in: the attempt's reason and, for a failure, its cause.
ENDINGS: dict[str, tuple[str, str | None]] = {
    "COMPLETED": ("completed", None),
    "RESIZING": ("completed", None),
    "TIMEOUT": ("time_limit", None),
    "DEADLINE": ("time_limit", None),
    "PREEMPTED": ("preempted", None),
    "REQUEUED": ("preempted", None),
    "CANCELLED": ("cancelled", None),
    "REVOKED": ("cancelled", None),
    "FAILED": ("failed", "unknown"),
    "OUT_OF_MEMORY": ("failed", "host_oom"),
    "NODE_FAIL": ("failed", "host"),
    "BOOT_FAIL": ("failed", "host"),
}
UNFINISHED = ("RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")
# The states in which Slurm ends a job because of a node. Some versions record a requeue for that.
NODE_FAILURES = ("NODE_FAIL", "BOOT_FAIL")


def ending_of(state: str, *, lost_a_node: bool = False) -> tuple[str, str | None]:
    """The reason and the cause. A state that is not known here says nothing: the job is `lost`."""
    if lost_a_node and state in ("REQUEUED", "FAILED"):
        return ENDINGS["NODE_FAIL"]
    return ENDINGS.get(state, ("lost", None))
