"""Detects a save that lacks a part, where no file's name and no index calls for that part."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainkeep.formats.detect import holds_data
from trainkeep.formats.dtypes import is_float
from trainkeep.storage.uris import is_s3
from trainkeep.verify.completeness import TRAINERS_NAME
from trainkeep.verify.file_result import FileResult, TensorStats
from trainkeep.verify.inventory import Inventory
from trainkeep.verify.profiles import Profile
from trainkeep.verify.report import Finding, error
from trainkeep.verify.roles import MOMENTS, Role, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, counters_of

_ONE_PART = re.compile(r"rank|shard|-of-\d|\.distcp$")
_IN_STATE = re.compile(r"(^|\.)state\.")
# Beside these, other checks know which file the weights should be in.
_IMPLIES_WEIGHTS = re.compile(r"(adapter_)?config\.json|trainer_state\.json|random_states_.*")
_PRETRAINED = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_LORA_HALF = re.compile(r"(.*?)lora[_.](?:embedding_)?(?:(a|down)|b|up)\d*(\..*)?", re.IGNORECASE)


def judge_lost_parts(
    inventory: Inventory, scans: Sequence[FileResult], baseline: Profile | None
) -> Iterator[Finding]:
    if not all(scan.is_clean for scan in scans):
        return
    location = inventory.location
    is_dcp = any(scan.format == "dcp_metadata" for scan in scans)
    # A node's own disk may hold only its ranks' files, and the rest of the save lie elsewhere.
    read = (scan for scan in scans if scan.format not in ("bytes", "json"))
    if is_dcp or not all(_ONE_PART.search(scan.path) for scan in read):
        yield from _no_weights(inventory, scans)
        yield from _no_optimizer(scans)
        yield from _half_an_adapter(scans)
    if TRAINERS_NAME.fullmatch(location.name) and not location.is_file:
        yield from _trainers_save(inventory, scans, baseline)


def _is_weight(tensor: TensorStats) -> bool:
    """Anything that might be: all but an optimizer's state, counters and the bytes of an RNG."""
    role = role_of(tensor.name, len(tensor.shape))
    if role in MOMENTS:
        return not _IN_STATE.search(tensor.name)
    return role is not Role.RECORD and (tensor.elements != 1 or is_float(tensor.dtype))


def _no_weights(inventory: Inventory, scans: Sequence[FileResult]) -> Iterator[Finding]:
    if any(_is_weight(tensor) for scan in scans for tensor in scan.tensors):
        return
    if any(s.format == "bytes" and holds_data(s.path) for s in scans):
        return
    if emptied := next((scan for scan in scans if "empty_model" in scan.facts.settings), None):
        key = emptied.facts.settings["empty_model"]
        message = "This entry should hold the model's weights, and is empty."
        yield error("incomplete_weights", emptied.path, message, key)
        return
    location = inventory.location
    # A file, or a directory that is named for it, may be meant to hold only the optimizer.
    if location.is_file or "optim" in location.name.lower():
        return
    holder = next((scan for scan in scans if scan.facts.learning_rate is not None), None)
    if holder and not any(_IMPLIES_WEIGHTS.fullmatch(scan.name) for scan in scans):
        yield error("incomplete_weights", holder.path, "It has an optimizer, but no weights.")


def _no_optimizer(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """`None` marks an optimizer that was left out on purpose. No optimizer's state is `{}`."""
    emptied = next((scan for scan in scans if "empty_optimizer" in scan.facts.settings), None)
    if emptied and not any("optimizer" in scan.facts.parts for scan in scans):
        step = counters_of(scans).step or 0
        if step > SCALER_WARM_UP:
            message = f"This entry should hold the optimizer's state, and is empty at step {step}."
            key = emptied.facts.settings["empty_optimizer"]
            yield error("missing_optimizer", emptied.path, message, key)


def _half_an_adapter(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """LoRA is the product of two matrices. Outside PEFT, layers may share one, or freeze A."""
    halves = [
        (scan, tensor, match)
        for scan in scans
        for tensor in scan.tensors
        if "lora" in tensor.name.lower() and (match := _LORA_HALF.fullmatch(tensor.name))
    ]
    held = {(scan.path, match[1], bool(match[2])): tensor for scan, tensor, match in halves}
    has_b = any(not is_a for _, _, is_a in held)
    for scan, tensor, match in halves:
        is_a, is_peft = bool(match[2]), scan.name.startswith("adapter_model.")
        other = held.get((scan.path, match[1], not is_a))
        if other is None and (is_peft or not has_b):
            message = f"The adapter has this matrix, but not its {'B' if is_a else 'A'}."
            yield error("incomplete_weights", scan.path, message, tensor.name)
            return
        if other and is_peft and _is_zero(tensor) and _is_zero(other):
            message = "Both matrices of this adapter are zeros, so neither could ever be trained."
            yield error("placeholder_tensor", scan.path, message, tensor.name)
            return


def _is_zero(tensor: TensorStats) -> bool:
    is_matrix = len(tensor.shape) > 1 and tensor.elements > 1 and is_float(tensor.dtype)
    return is_matrix and not (tensor.magnitude or tensor.nan)


def _trainers_save(
    inventory: Inventory, scans: Sequence[FileResult], baseline: Profile | None
) -> Iterator[Finding]:
    """Trainer writes the weights, its arguments, the optimizer, and last its state."""
    present = inventory.present
    if "trainer_state.json" in present:
        is_full = any(scan.facts.settings.get("save_only_model") == 0 for scan in scans)
        if is_full and not any("optim" in path for path in present):
            message = "Its arguments do not have save_only_model, so this was a full save."
            yield error("missing_optimizer", "optimizer.pt", message)
        return
    data = [path for path in present if holds_data(path) or path.endswith("state.json")]
    is_pretrained = present & {"config.json", "adapter_config.json"} and data
    if inventory.expected or not is_pretrained or not all(map(_PRETRAINED.fullmatch, data)):
        return
    if _is_of_trainer(inventory.location.uri, baseline):
        message = "It is named as Trainer's saves are, but stops after the weights."
        yield error("unfinished_save", "trainer_state.json", message)


def _is_of_trainer(uri: str, baseline: Profile | None) -> bool:
    """True unless the run's other saves show a loop that calls `save_pretrained` itself."""
    if baseline is not None:
        return "trainer_state.json" in baseline.get("files", {})
    here = Path(uri)
    others = () if is_s3(uri) else here.parent.glob("checkpoint-*/*config.json")
    saves = {config.parent for config in others} - {here}
    return not saves or any((save / "trainer_state.json").exists() for save in saves)
