"""Infers a tensor's role from its name.

The same value can be damage in one role and healthy in another.
"""

import re
from enum import Enum
from functools import cached_property

from trainkeep.verify.file_result import FileResult, TensorStats


class Role(Enum):
    WEIGHT = "weight"  # A trained parameter, by its name.
    UNNAMED = "unnamed"  # Nothing is known; it may well be a parameter.
    MOMENTUM = "momentum"  # An optimizer's state that may take either sign.
    SQUARES = "squares"  # An optimizer's running squares.
    VARIANCE = "variance"  # A normalisation layer's running variance.
    BUFFER = "buffer"  # Statistics, caches and queues: never NaN, but free to leap or clear.
    MASK = "mask"  # Filled in part with an infinity, or with a stand-in for one.
    BOUND = "bound"  # Limits, running extremes and banned outputs: any element may be infinite.
    RECORD = "record"  # Metrics, RNG state and the like: no value there harms the model.


MOMENTS = (Role.MOMENTUM, Role.SQUARES)
TRAINED = (Role.WEIGHT, Role.UNNAMED)


def optimizer_of(name: str) -> str:
    """The key of the optimizer whose state this is. Empty if the file holds nothing else."""
    return f".{name}".partition(".state.")[0].lstrip(".")


def is_in_optimizer(name: str) -> bool:
    return bool(_IN_OPTIMIZER.search(name.lower()) or _MASTER_COPY.search(name.lower()))


def _words(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words)})(s|es)?(?![a-z])")


_SQUARES = re.compile(r"(max_)?exp_avg_(sq|var)(_\w+)?|square_avg|acc_delta|exp_inf|(row|col)_var")
_SQUARES_IN_OPTIMIZER = re.compile(r"sum|nu|variance|second_moment|moment_?2")
# Alone, or beside other states, `v` may be a velocity.
_ADAM_IN_SHORT = ({"m", "v"}, {"m1", "m2"})
_BESIDE_MOMENTS = {"step", "t", "v_max", "v_hat", "vhat"}
_MOMENTUM = re.compile(r"exp_avg(_\w+)?|momentum_buffer|grad_avg")
# Optax names the kind of state first, and then the parameter: `opt_state.0.nu.dense.bias`.
_IN_OPTAX = re.compile(r"(^|\.)opt_state\.")
_OPTAX_SQUARES = re.compile(r"(^|\.)opt_state\.(\d+\.|inner_\w+\.)*(nu|v_row|v_col)\.")
_MASTER_COPY = re.compile(r"fp32_(flat_)?groups|fp32_from_(fp16|float16)|master_(param|weight)")
_IN_OPTIMIZER = re.compile(r"(^|\.)(\w*optim\w*|opt(_\w+)?|state\.\d+)\.")
_PARAMETER = re.compile(
    r"(\w*_)?(weight|bias|kernel|gamma|beta|embed|embedding|token|param)s?"
    r"(_(g|v|orig|[ih]h\w*|l\d+\w*))?|lora_\w+"
)
_BEST_MODEL = re.compile(r"best_(model|state|weights|params)(_state)?(_dict)?\.")
# These mark a tensor as the model's, whatever other words occur: `reward_model.`, `log_step`.
_MODEL_TERMS = re.compile(
    r"(?<![^.])(?!\w*(loss|metric))\w+_(model|net|network|head|proj|embed|embedding|(en|de)coder"
    r"|mlp|layer|block|features)s?\.|log_step|logit_scale|low_rank"
)
_NUMBERED_LAYER = re.compile(r"(^|[._])(layers?|blocks?|h)\.\d+\.")
_STACKED_BIAS = re.compile(r"(experts?|proj|fc\d?|linear)[._]bias$")
_MASK_BIAS = _words("attn", "attention", "causal", "logit", "alibi", "masked", "pos", "position")
_MASK = re.compile(r"mask(?!_?emb)|causal|alibi|(?<![a-z])tri[lu](?![a-z])")
_BOUND = _words(
    "min", "max", "minimum", "maximum", "bound", "limit", "lower", "upper", "low", "high", "clip",
    "clamp", "threshold", "transition", "prior", "inf", "neginf", "logit", "logprob", "prob",
    "distance", "dist", "bin", "edge", "boundarie", "cutoff", "snr",
)  # fmt: skip
_BUFFER = _words(
    "running", "moving", "queue", "cache", "cached", "memory", "bank", "buffer", "stat", "count",
    "usage", "cluster", "amax", "absmax", "observer", "histogram", "mean", "var", "std", "sum",
    "avg", "scale", "hidden", "carry", "fisher", "importance", "indice",
)  # fmt: skip
# All that lies under one of these is a record.
_RECORD_HOLDERS = (
    "callback", "loop", "hyper_parameter", "hparam", "arg", "config", "cfg", "rng", "metric",
    "history", "scheduler", "scaler", "dataloader", "loader", "sampler", "grad", "gradient",
    "meter", "result", "extra_state",
)  # fmt: skip
_RECORD_HOLDER = _words(*_RECORD_HOLDERS)
# These also name parts of models: `loss.proxies`, `reward_scale`, `seed_vectors`.
_METRICS = (
    "loss",
    "score",
    "val",
    "valid",
    "eval",
    "acc",
    "accuracy",
    "perplexity",
    "ppl",
    "reward",
)
_METRIC = _words(*_METRICS, "metric", "history")
_RECORD = _words(
    *_RECORD_HOLDERS, *_METRICS, "random", "seed", "best", "found_inf", "step", "epoch"
)
_MOST_BESTS = 16  # One for each task, or the top few.


class Roles:
    """The roles in one file, where a tensor's place says more than its name."""

    def __init__(self, scan: FileResult) -> None:
        self._scan = scan
        self._models = tuple(scan.facts.models)

    def of(self, tensor: TensorStats) -> Role:
        in_model = tensor.name.startswith(self._models)
        role = role_of(tensor.name, len(tensor.shape), in_model=in_model)
        if role in (Role.MOMENTUM, Role.UNNAMED) and tensor.name in self._short_named_squares:
            return Role.SQUARES
        is_few = len(tensor.shape) < 2 and tensor.elements <= (_MOST_BESTS if self._models else 1)
        if role in (Role.UNNAMED, Role.BUFFER) and is_few and not in_model:
            return Role.BOUND  # Such as the best score so far, under any name.
        return role

    @cached_property
    def _short_named_squares(self) -> set[str]:
        states: dict[str, set[str]] = {}
        for tensor in self._scan.tensors:
            if tensor.name.endswith((".v", ".m2")) and _IN_OPTIMIZER.search(tensor.name.lower()):
                states[tensor.name.rpartition(".")[0]] = set()
        for tensor in self._scan.tensors if states else ():
            holder, _, leaf = tensor.name.rpartition(".")
            states.get(holder, set()).add(leaf)
        return {
            f"{holder}.{max(moments)}"
            for holder, leaves in states.items()
            if (moments := leaves - _BESIDE_MOMENTS) in _ADAM_IN_SHORT
        }


def role_of(name: str, dimensions: int, *, in_model: bool = False) -> Role:
    lowered = name.lower()
    leaf = next((part for part in reversed(lowered.split(".")) if not part.isdigit()), "")
    if _OPTAX_SQUARES.search(lowered):
        return Role.SQUARES
    # Such as OPT's `opt_model`.
    is_layer = leaf in ("weight", "bias") and not ("optim" in lowered or _IN_OPTAX.search(lowered))
    in_optimizer = bool(_IN_OPTIMIZER.search(lowered)) and not is_layer
    if _SQUARES.fullmatch(leaf) or (in_optimizer and _SQUARES_IN_OPTIMIZER.fullmatch(leaf)):
        return Role.SQUARES
    if _MOMENTUM.fullmatch(leaf):
        return Role.MOMENTUM
    if in_optimizer:
        if leaf == "param" or _MASTER_COPY.search(lowered):
            return Role.WEIGHT
        is_aside = "param_groups" in lowered or "scaler" in lowered or leaf == "found_inf"
        if "exp_avg_sq" in lowered:  # Megatron puts the kind of state before the parameter.
            return Role.SQUARES
        return Role.RECORD if is_aside else Role.MOMENTUM
    if leaf in ("running_var", "moving_variance"):
        return Role.VARIANCE
    if _PARAMETER.fullmatch(leaf):
        # An attention "bias" is a mask or a learnt table; a layer's own bias is a vector.
        is_mask = leaf.endswith("bias") and (dimensions > 1 or _MASK_BIAS.search(leaf))
        if is_mask and not _STACKED_BIAS.search(lowered):
            if "logit" in leaf:
                return Role.BOUND
            return Role.MASK if leaf == "bias" or _MASK.search(leaf) else Role.UNNAMED
        outer = lowered.rpartition(".")[0].partition(".")[0]
        return Role.RECORD if outer in ("grads", "gradients") else Role.WEIGHT
    plain = _MODEL_TERMS.sub("", _BEST_MODEL.sub("", lowered))
    if record := _record_word(plain, leaf, dimensions, in_model):
        # What a layer holds may be a metric or a parameter, so only NaN counts against it.
        return Role.BOUND if _NUMBERED_LAYER.search(plain, 0, record.start()) else Role.RECORD
    if _BOUND.search(_MODEL_TERMS.sub("", leaf)):
        return Role.BOUND
    if _MASK.search(plain):
        return Role.MASK
    return Role.BUFFER if _BUFFER.search(leaf) else Role.UNNAMED


def _record_word(name: str, leaf: str, dimensions: int, in_model: bool) -> re.Match[str] | None:
    """Return the word that marks this tensor as a record, such as a metric or a history.

    A matrix, or a tensor of the model itself, needs an unambiguous word.
    """
    if leaf.endswith(("min_val", "max_val", "running_mean")):
        return None
    if not in_model and dimensions < 2:
        return _RECORD.search(name)
    leaf_at = max(0, name.rfind(leaf))
    if holder := _RECORD_HOLDER.search(name, 0, leaf_at):
        return holder
    if not in_model and (metric := _METRIC.search(name, leaf_at)):
        return metric
    # The last word says what a thing is: `loss_history`, but not `seed_vectors`.
    words = _RECORD.finditer(name, leaf_at)
    return next((word for word in words if not dimensions or word.end() == len(name)), None)
