"""The model-written, model-labelled logs in logs/, one file for each cause.

Each starts with `=== CAUSE NODE | what it shows`. NODE is `-` where the log does not name the
machine at fault, and <TIMEOUT> stands for NCCL's watchdog line.
"""

import re
from pathlib import Path
from typing import NamedTuple

TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600000 milliseconds "
    "before timing out."
)


class Case(NamedTuple):
    cause: str
    node: str | None
    name: str
    log: str


def read_cases():
    files = sorted(Path(__file__).with_name("logs").glob("*.txt"))
    text = "".join(file.read_text() for file in files).replace("<TIMEOUT>", TIMEOUT)
    found = re.findall(r"(?ms)^=== (\w+) (\S+) \| (.*?)\n(.*?)(?=^=== |\Z)", text)
    return [Case(cause, node.strip("-") or None, name, log) for cause, node, name, log in found]
