"""The classes of fault, shared by diagnosis, incidents and metrics."""

CAUSES = {
    "gpu": "GPU failure",
    "gpu_memory": "Faulty GPU memory",
    "nvlink": "NVLink or NVSwitch",
    "network": "Network",
    "host": "Host failure",
    "host_oom": "Host out of memory",
    "gpu_oom": "GPU out of memory",
    "storage": "Storage",
    "checkpoint": "Bad checkpoint",
    "dataloader": "Data loader",
    "numerics": "Numerics",
    "fail_slow": "Slow node",
    "software": "Software",
    "preemption": "Preemption",
    "hang": "Hang",
    "sdc": "Silent data corruption",
    "unknown": "Unknown",
}

GPU_CAUSES = frozenset({"gpu", "gpu_memory", "nvlink"})
# Causes that lie in a machine, so that the job should not go back onto it.
HARDWARE_CAUSES = GPU_CAUSES | {"network", "host", "fail_slow", "sdc"}
# Of those, the ones that lie in the very machine that reports them.
MACHINE_CAUSES = GPU_CAUSES | {"host"}
# What a rank reports when it has merely lost its peers, whatever happened to them.
SYMPTOMS = frozenset({"unknown", "hang", "network"})
# Causes that may have spoiled the training state, and so the checkpoints.
TAINTING_CAUSES = frozenset({"sdc", "numerics"})
