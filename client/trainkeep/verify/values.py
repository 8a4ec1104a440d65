"""Judge tensors on their own: NaN, Inf, impossible values and placeholders."""

import math
import re
from collections.abc import Iterator, Sequence

from trainkeep.formats.dtypes import is_float
from trainkeep.verify.file_result import NO_DATA, FileResult, TensorStats
from trainkeep.verify.numbers import EXTREME
from trainkeep.verify.report import Finding, error, note
from trainkeep.verify.roles import TRAINED, Role, Roles, role_of

_ABSURD = 1e30  # Where flipping the top exponent bit takes any ordinary value.
_OUTLIER_RATIO = 1e15
_MASK_SHARE = 0.1
_TYPE_MAXIMA = (3.4028235e38, 3.3895314e38, 1.7976931348623157e308)
_ONE_RANKS_PART = re.compile(r"rank|shard|\.distcp$|_model_states\.pt$")
_WHOLE_MODEL = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)")
_FEWEST_BLANK_WEIGHTS = 3
_QUANTISATION_STATE = ".quant_state.bitsandbytes__"
_ADAPTERS_THAT_START_AT_ZERO = {"BEFT", "MISS", "OFT", "TRAINABLE_TOKENS", "WAVEFT"}
# Under most names a lone -inf may be a fill or a running maximum. These are learnt.
_LEARNT_FACTOR = re.compile(r"(logit_|layer_)?scale|temperature|t_prime")


def judge_values(scans: Sequence[FileResult]) -> Iterator[Finding]:
    # bitsandbytes may store two 4-bit numbers to a byte under a float type, as FSDP needs.
    packed = {
        tensor.name.partition(_QUANTISATION_STATE)[0]
        for scan in scans
        for tensor in scan.tensors
        if _QUANTISATION_STATE in tensor.name
    }
    methods = {scan.facts.settings.get("peft_type") for scan in scans}
    for scan in scans:
        yield from _tensors(scan, packed)
        yield from _stand_ins(scan)
        if not (scan.name.startswith("adapter_model") and methods & _ADAPTERS_THAT_START_AT_ZERO):
            yield from _blank(scan)


def _tensors(scan: FileResult, packed: set[str]) -> Iterator[Finding]:
    roles = Roles(scan)
    for tensor in scan.tensors:
        yield from _placeholder(scan, tensor)
        if tensor.name in packed:
            continue
        is_odd = tensor.nan or tensor.negative_inf or tensor.positive_inf
        could_be_variance = tensor.low < 0 and not tensor.name.endswith(("weight", "bias"))
        if is_float(tensor.dtype) and (
            is_odd or could_be_variance or tensor.magnitude >= EXTREME or "_sq" in tensor.name
        ):
            yield from _numbers(scan.path, tensor, roles.of(tensor))


def _numbers(path: str, tensor: TensorStats, role: Role) -> Iterator[Finding]:
    of_all = f"of its {tensor.elements:,} values"
    infinite = tensor.negative_inf + tensor.positive_inf
    if role is Role.RECORD:
        if tensor.nan:
            message = f"NaN in {tensor.nan:,} {of_all}; it is a record, not a part of the model."
            yield note("nan", path, message, tensor.name)
    elif tensor.nan:
        yield error("nan", path, f"NaN in {tensor.nan:,} {of_all}.", tensor.name)
    elif infinite and not _infinite_on_purpose(tensor, role):
        yield error("inf", path, f"Inf in {infinite:,} {of_all}.", tensor.name)
    elif role in (Role.SQUARES, Role.VARIANCE) and tensor.low < 0:
        message = f"It holds {tensor.low:.3g}, and a variance cannot be negative."
        yield error("negative_variance", path, message, tensor.name)
    elif wild := [value for value in (tensor.high, tensor.low) if _is_wild(value, tensor, role)]:
        message = f"It holds {wild[0]:.3g}, which suggests a flipped exponent bit, not training."
        yield error("impossible_value", path, message, tensor.name)


def _infinite_on_purpose(tensor: TensorStats, role: Role) -> bool:
    if tensor.negative_inf and role is not Role.MASK and _is_learnt_factor(tensor):
        return False
    if role is Role.BOUND:
        return not (tensor.positive_inf and tensor.name.endswith("bias"))
    if role is Role.WEIGHT and tensor.name.endswith("bias") and not tensor.positive_inf:
        return not tensor.magnitude and _could_ban_outputs(tensor)
    if role is not Role.MASK and (role not in (Role.UNNAMED, Role.BUFFER) or tensor.positive_inf):
        return False
    # An additive mask under any name: -inf among zeros, or over a good part of the tensor.
    infinite = tensor.negative_inf + tensor.positive_inf
    return not tensor.magnitude or infinite >= max(2, _MASK_SHARE * tensor.elements)


def _is_learnt_factor(tensor: TensorStats) -> bool:
    leaf = tensor.name.rpartition(".")[2]
    return bool(_LEARNT_FACTOR.fullmatch(leaf)) or (leaf == "logit_bias" and tensor.elements == 1)


def _could_ban_outputs(tensor: TensorStats) -> bool:
    return tensor.name.rpartition(".")[2] != "bias" or "head" in tensor.name


def _is_wild(value: float, tensor: TensorStats, role: Role) -> bool:
    size = abs(value)
    if size < EXTREME or tensor.dtype == "float8_e8m0fnu":  # Which is nothing but an exponent.
        return False
    if role is Role.WEIGHT:
        return not (value < 0 and tensor.name.endswith("bias") and _is_sentinel(size))
    is_fill = _is_sentinel(size) or (size == tensor.typical and tensor.elements > 1)
    may_be_filled = (Role.MASK, Role.BOUND, *((Role.UNNAMED, Role.BUFFER) if value < 0 else ()))
    if role in may_be_filled and is_fill:
        return False
    ratio = EXTREME if role is Role.UNNAMED and len(tensor.shape) > 1 else _OUTLIER_RATIO
    return size > _ABSURD or size > ratio * tensor.typical > 0


def _is_sentinel(size: float) -> bool:
    """A number that a person chose to stand for infinity: a type's limit, or a round one."""
    rounds = (10.0 ** min(308, round(math.log10(size))), 2.0**31, 2.0**32)
    limits = [limit / part for limit in _TYPE_MAXIMA for part in (1, 2)]
    return any(math.isclose(size, chosen, rel_tol=0.004) for chosen in (*rounds, *limits))


def _placeholder(scan: FileResult, tensor: TensorStats) -> Iterator[Finding]:
    if tensor.offset == NO_DATA:
        problem = "It was saved from the meta device, and has no data."
    elif list(tensor.shape) == [0] and not _ONE_RANKS_PART.search(scan.path):
        if not tensor.name.endswith("weight") or "deepspeed" in scan.facts.settings:
            return
        problem = "It has the shape [0] in a file that should contain a whole model."
    else:
        return
    if role_of(tensor.name, len(tensor.shape)) in TRAINED:
        yield error("placeholder_tensor", scan.path, problem, tensor.name)


def _stand_ins(scan: FileResult) -> Iterator[Finding]:
    """Detect a model's file that was written without gathering its weights from the ranks."""
    if scan.format == "bytes" or scan.findings or not _WHOLE_MODEL.fullmatch(scan.name):
        return
    if not scan.tensors and scan.name.startswith("adapter_model"):
        yield error("placeholder_tensor", scan.path, "The adapter's file holds no tensor.")
    weights = [tensor for tensor in scan.tensors if tensor.name.endswith(".weight")]
    if len(weights) >= _FEWEST_BLANK_WEIGHTS and all(list(t.shape) == [1] for t in weights):
        message = f"Each of its {len(weights):,} weights has the shape [1]."
        yield error("placeholder_tensor", scan.path, message, weights[0].name)


def _blank(scan: FileResult) -> Iterator[Finding]:
    """Detect data that was never written: one tensor may start at zero, but not a whole model."""
    if any(tensor.fingerprint or tensor.magnitude for tensor in scan.tensors):
        return
    matrices = [t for t in scan.tensors if len(t.shape) > 1 and t.elements and t.offset >= 0]
    weights = [t for t in matrices if role_of(t.name, len(t.shape)) is Role.WEIGHT]
    if len(weights) >= _FEWEST_BLANK_WEIGHTS or (weights and len(scan.tensors) > 4):
        message = "Every tensor in the file is all zeros: the data was never written."
        yield error("placeholder_tensor", scan.path, message, weights[0].name)
