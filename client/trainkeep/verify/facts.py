"""Pick a file's step counters, settings and resume state out of its entries."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from trainkeep.formats import megatron
from trainkeep.formats.layout import FileLayout
from trainkeep.verify.file_result import Facts, TensorStats
from trainkeep.verify.roles import MOMENTS, Role, optimizer_of, role_of

# In order of trust.
_STEP_KEYS = (
    "global_step", "global_steps", "iteration", "num_updates", "completed_steps", "train_step",
    "current_step", "iter_num", "step", "iter",
)  # fmt: skip
_STEP_HOLDERS = (
    "", "trainkeep.", "train_state.", "training_state.", "trainer_state.", "trainer.", "state.",
    "meta.", "metadata.", "extra.", "extra_state.", "progress.", "app.",
)  # fmt: skip
_SETTINGS = {
    "accumulation": r"(.*\.)?\w*accum\w*",
    "adapter_rank": r"r",
    "amsgrad": r"(.*\.)?param_groups\..*\.amsgrad",  # Which only Adam and its kin have.
    "data_parallel": r"dp_world_size",
    "deepspeed": r"ds_version",
    "empty_model": r"empty_model",
    "empty_optimizer": r"empty_optimizer",
    "has_distributed_optimizer": r"args\.use_distributed_optimizer",
    "has_language_head": r"has_language_head",
    "has_own_layout": r"has_own_layout",
    "head_dim": r"head_dim",
    "hidden_size": r"hidden_size|n_embd",
    "intermediate_size": r"intermediate_size",
    "lightning": r"pytorch-lightning_version",
    "megatron": r"sharded_backend",
    "model_parallel": r"mp_world_size",
    "model_type": r"model_type",
    "num_attention_heads": r"num_attention_heads",
    "num_experts": r"num_(local_)?experts|n_routed_experts",
    "num_hidden_layers": r"num_hidden_layers|n_layer",
    "num_key_value_heads": r"num_key_value_heads",
    "orbax_committed": r"orbax_committed",
    "peft_type": r"peft_type",
    "pipeline_parallel": r"args\.pipeline_model_parallel_size",
    "processes": r"distributed_state\.num_processes",
    "save_only_model": r"save_only_model",
    "tensor_parallel": r"args\.tensor_model_parallel_size",
    "tie_word_embeddings": r"tie_word_embeddings",
    "vocab_size": r"vocab_size",
    "world_size": r"((meta|metadata|trainkeep)\.)?world_size",
    "zero_stage": r"ds_config\.zero_optimization\.stage",
}
_SETTING = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _SETTINGS.items()))
_CONFIGURATION = re.compile(r"(^|\.)(args|\w*config|cfg|hyper_parameters|hparams|loops)(\.|$)")
_PARTS = {
    "optimizer": re.compile(r"optim|param_groups|(^|\.)opt($|[._])"),
    "scheduler": re.compile(r"sched|last_epoch"),
    "rng": re.compile(r"(?<![a-z])rngs?(?![a-z])|random_?(state|seed)|manual_seed"),
    "data_position": re.compile(
        r"loader|sampler|data_?(position|state|iter|offset|cursor|module)|dataset_state"
        r"|(consumed|seen)_\w*(samples|tokens)|(samples|tokens)_(consumed|seen)|^data$"
    ),
}
_IN_GROUP = re.compile(r"((?:.*\.)?param_groups\..*)\.(lr|betas\.[01]|momentum|alpha|rho)")
_BETAS = ("betas.0", "betas.1")
_DECAY_RATES = {Role.MOMENTUM: ("betas.0", "momentum"), Role.SQUARES: ("betas.1", "alpha", "rho")}
_SCALER = re.compile(r"(^|\.)(_growth_tracker|skipped_steps|fp16|dynamic_loss_scale)$")


def gather_facts(path: str, layout: FileLayout, tensors: Sequence[TensorStats]) -> Facts:
    facts = Facts(index=layout.index, needs=layout.needs, models=layout.models)
    counters = {name: int(value) for name, value in layout.values.items() if _is_count(value)}
    with_state = set()
    for tensor in tensors:
        leaf = tensor.name.rpartition(".")[2]
        if leaf in _STEP_KEYS and tensor.elements == 1 and _is_count(tensor.high):
            counters[tensor.name] = int(tensor.high)
        elif "state" in tensor.name and role_of(tensor.name, 1) in MOMENTS:
            with_state.add(tensor.name.rpartition(".")[0])

    name = posixpath.basename(path)
    # The `step` of these two counts something else.
    if counters and not name.startswith(("random_states", "scheduler")):
        candidates = (holder + key for key in _STEP_KEYS for holder in _STEP_HOLDERS)
        facts.step_key = next((key for key in candidates if key in counters), None)
        facts.step = counters.get(facts.step_key or "")
    facts.epoch = next(
        (counters[h + "epoch"] for h in _STEP_HOLDERS if h + "epoch" in counters), None
    )
    for key, count in counters.items():
        holder, _, leaf = key.rpartition(".")
        if leaf == "step" and (holder in with_state or _is_sharded_state(layout, holder)):
            optimizer = optimizer_of(holder)
            facts.optimizer_steps[optimizer] = max(count, facts.optimizer_steps.get(optimizer, 0))
        elif leaf == "last_epoch" and _follows_steps(holder, counters):
            facts.scheduler_steps[key] = count

    for key, value in layout.values.items():
        if (match := _SETTING.fullmatch(key)) and (isinstance(value, str) or _is_count(value)):
            facts.settings[str(match.lastgroup)] = value if isinstance(value, str) else int(value)
        if _SCALER.search(key) and (value or key.endswith("_growth_tracker")):
            facts.may_skip_steps = True
    if name == megatron.RANK_FILE or (
        name == megatron.COMMON_FILE and "tensor_parallel" in facts.settings
    ):
        facts.settings["megatron"] = "torch"
    _add_optimizer_settings(facts, layout)
    facts.parts = _parts(name, layout, tensors)
    return facts


def _add_optimizer_settings(facts: Facts, layout: FileLayout) -> None:
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for key, value in layout.values.items():
        match = _IN_GROUP.fullmatch(key)
        if match and isinstance(value, (int, float)) and 0 <= value < 1e9:
            groups[match[1]][match[2]] = value
    pairs = {(g["betas.0"], g["betas.1"]) for g in groups.values() if {*_BETAS} <= g.keys()}
    facts.betas = sorted(map(list, pairs))
    for role, names in _DECAY_RATES.items():
        given = [
            (name, group[name]) for group in groups.values() for name in names if name in group
        ]
        # Unlike a beta of zero, a momentum of zero turns the average off.
        if rates := [rate for name, rate in given if rate < 1 and (rate or name in _BETAS)]:
            facts.decay_rates[role.value] = min(rates)
    facts.learning_rate = max((g["lr"] for g in groups.values() if "lr" in g), default=None)


def _is_count(value: object) -> bool:
    return isinstance(value, (int, float)) and 0 <= value < 1 << 53 and value == int(value)


def _is_sharded_state(layout: FileLayout, holder: str) -> bool:
    """DCP may store a parameter's step in another file than its moments."""
    return layout.format == "dcp" and "optim" in holder and ".state." in holder


def _follows_steps(scheduler: str, counters: dict[str, int]) -> bool:
    """Whether a scheduler's count follows the step.

    That is not so for one that waits for a plateau, or for a stage of a chain, which counts from
    its own start.
    """
    is_plateau = f"{scheduler}.num_bad_epochs".lstrip(".") in counters
    return not is_plateau and "_schedulers" not in scheduler.split(".")


def _parts(name: str, layout: FileLayout, tensors: Sequence[TensorStats]) -> list[str]:
    if layout.format in ("bytes", "json") or name == "training_args.bin":
        return []
    outer = {".".join(tensor.name.split(".", 2)[:2]) for tensor in tensors} | layout.keys
    keys = [key.lower() for key in outer if not _CONFIGURATION.search(key)]
    keys += [key for key in layout.keys if key.startswith("args.consumed")]
    if name != megatron.RANK_FILE:  # Named so whatever it holds.
        keys.append(name.lower())
    return [part for part, pattern in _PARTS.items() if any(map(pattern.search, keys))]
