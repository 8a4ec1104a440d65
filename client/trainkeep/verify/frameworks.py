"""Name a checkpoint's format, and say what an exact resume from it would lack."""

import re
from collections.abc import Iterator, Sequence

from trainkeep.verify.file_result import FileResult
from trainkeep.verify.report import Finding, note, warning

# The first that matches a file decides.
_LAYOUTS = (
    ("hf_trainer", r"trainer_state\.json"),
    ("accelerate", r"random_states_\d+\.pkl"),
    ("deepspeed", r".*mp_rank_\d+_(model|optim)_states\.pt"),
    ("orbax", r"_CHECKPOINT_METADATA|manifest\.ocdbt"),
    ("dcp", r".*\.distcp|\.metadata"),
    ("peft", r"adapter_config\.json"),
    ("hf_sharded", r".*\.index\.json|.*-\d+-of-\d+\.(safetensors|bin)"),
)
_LACKS = {
    "optimizer": "No optimizer state: a resume restarts its moments. Save optimizer.state_dict().",
    "scheduler": "No scheduler state: unless the rate follows from the step, a resume restarts "
    "the schedule. Save scheduler.state_dict().",
    "rng": "No RNG state: dropout and shuffling will differ after a resume. Save each rank's.",
    "data_position": "No data position: a resume repeats or skips samples. Save the state of a "
    "StatefulDataLoader.",
}


def format_of(scans: Sequence[FileResult]) -> str:
    if any("megatron" in scan.facts.settings for scan in scans):
        return "megatron"
    names = [scan.name for scan in scans]
    for name, pattern in _LAYOUTS:
        if any(map(re.compile(pattern).fullmatch, names)):
            return name
    if any("lightning" in scan.facts.settings for scan in scans):
        return "lightning"
    if any(scan.format.startswith("orbax") for scan in scans):
        return "orbax"
    read = [scan for scan in scans if scan.format not in ("bytes", "json")]
    if read:
        return max(read, key=lambda scan: scan.size).format
    return "unknown" if any(scan.findings for scan in scans) else "bytes"


def judge_resume(scans: Sequence[FileResult], format_name: str) -> Iterator[Finding]:
    holders = [scan for scan in scans if scan.tensors]
    if not holders or any(scan.is_damaged or not scan.digest for scan in scans):
        return
    parts = {part for scan in scans for part in scan.facts.parts}
    if format_name == "hf_trainer":
        parts.add("data_position")  # Trainer skips ahead by its global step.
    report = warning if "optimizer" in parts else note  # Weights alone make no claim to resume.
    largest = max(holders, key=lambda scan: scan.size)
    for part, message in _LACKS.items():
        if part not in parts:
            yield report(f"resume_no_{part}", largest.path, message)


def note_unparsed(scans: Sequence[FileResult]) -> Iterator[Finding]:
    trees = [scan for scan in scans if scan.format.startswith("orbax")]
    for tree in trees:
        if tree.format == "orbax_unread":
            message = "Only bytes were checked. Install tensorstore to have the arrays read."
            yield note("bytes_only", tree.path, message)
    roots = trees + [scan for scan in scans if "orbax_committed" in scan.facts.settings]
    stores = tuple(root.path.removesuffix(root.name) for root in roots)
    for scan in scans:
        is_unparsed = scan.format == "bytes" and not scan.path.startswith(stores)
        if is_unparsed and scan.digest and not scan.is_damaged:
            yield note("bytes_only", scan.path, "Only bytes were checked, not what they mean.")
