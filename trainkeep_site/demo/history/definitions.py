"""The fleet, runs and kinds of fault that the synthetic history is made of."""

from dataclasses import dataclass

ACTOR = "demo"
NODES = [f"syn{number:03}" for number in range(1, 513)]
DAYS = 91
NODE_MTBF_DAYS = 220
# A few nodes fail far more often than the rest, as in real fleets.
LEMONS = NODES[40::97]


@dataclass(frozen=True)
class Job:
    name: str
    nodes: list[str]
    began_days_ago: float
    ended_days_ago: float
    save_every_minutes: int
    blocking_seconds: float
    step_seconds: float
    gibibytes: int


LARGE = Job("synthetic-llm-70b", NODES[:256], 90, 0, 90, 22, 10.8, 980)
FINISHED = Job("synthetic-moe-16b", NODES[256:384], 80, 12, 180, 9, 5.4, 230)
SMALL = Job("synthetic-vision-2b", NODES[384:448], 11, 0, 60, 4, 1.8, 28)
JOBS = (FINISHED, SMALL, LARGE)


@dataclass(frozen=True)
class Fault:
    weight: int
    cause: str
    title: str
    root_cause: str
    action: str
    detect_seconds: float
    # 0 for a fault that is not a node's.
    repair_hours: float


_SWAP = "Moved the job to a spare."
FAULTS = (
    Fault(26, "gpu", "GPU fell off the bus", "Xid 79 after a PCIe link reset.", _SWAP, 30, 20),
    Fault(
        16,
        "gpu_memory",
        "Uncorrectable ECC error",
        "Xid 48; a row remap was pending.",
        _SWAP,
        25,
        6,
    ),
    Fault(14, "network", "InfiniBand link down", "A failing transceiver.", "Rerouted.", 150, 4),
    Fault(9, "nvlink", "NVLink error", "Xid 74 on one link.", _SWAP, 35, 30),
    Fault(8, "host", "Kernel panic", "A machine check on a memory bank.", _SWAP, 90, 12),
    Fault(4, "hang", "Ranks stopped in an all-reduce", "", "Restarted.", 640, 0),
    Fault(
        4, "storage", "Lustre client evicted", "A storage server failed over.", "Restarted.", 120, 0
    ),
    Fault(
        3, "software", "Assertion in the data loader", "An empty shard.", "Removed the shard.", 5, 0
    ),
)

BUS_LOG = """\
[{earlier}] step 8410 | loss 1.912 | 1.80 s/step
[{earlier}] step 8420 | loss 1.907 | 1.81 s/step
[{at}] {node} kernel: NVRM: Xid (PCI:0000:9a:00): 79, pid=48113, GPU has fallen off the bus.
[{at}] [rank41]: RuntimeError: CUDA error: unspecified launch failure
[{at}] srun: error: {node}: task 41: Exited with exit code 1
"""
