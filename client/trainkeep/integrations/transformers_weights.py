"""Loads the weights of a Trainer's checkpoint as they were saved.

Transformers 5 saves many models in their published layout: it splits fused experts, and renames
or transposes tensors. The Trainer does not undo that when it loads, and only warns.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from trainkeep.api.errors import OnMismatch, StateMismatch

try:
    from transformers import conversion_mapping
    from transformers import core_model_loading as conversion
except ImportError:  # Transformers 4.
    conversion = conversion_mapping = None

# A checkpoint in several files may not fit into each rank's memory at once.
_BYTES_AT_ONCE = 4 << 30
_NAMES_SHOWN = 3


def load_as_saved(trainer: Any, on_mismatch: OnMismatch) -> None:
    """Make the Trainer undo the conversions, when it resumes and when it loads its best model."""
    resume, load_best = trainer._load_from_checkpoint, trainer._load_best_model
    warn = trainer._issue_warnings_after_load

    def note_missing(names: set[str]) -> None:
        if mismatch := _lack_of(trainer.model, names):
            on_mismatch(mismatch)

    def load(folder: str, otherwise: Callable[[], None]) -> None:
        files = _weight_files(Path(folder))
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if files and not is_sharded and (conversions := _conversions_of(trainer.model)):
            note_missing(_load_converted(trainer.model, files, conversions))
        else:
            otherwise()

    @wraps(resume)
    def resume_as_saved(resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        load(resume_from_checkpoint, partial(resume, resume_from_checkpoint, *args, **kwargs))

    @wraps(warn)
    def refuse_or_warn(load_result: Any) -> None:
        note_missing(set(load_result.missing_keys))
        warn(load_result)

    trainer._load_from_checkpoint = resume_as_saved
    trainer._load_best_model = lambda: load(trainer.state.best_model_checkpoint, load_best)
    trainer._issue_warnings_after_load = refuse_or_warn


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"].values() if index.is_file() else ()
    return [folder / name for name in sorted(set(names))]


def _conversions_of(model: torch.nn.Module) -> list[Any]:
    """Those that `save_pretrained` reverses."""
    if conversion is None or not isinstance(model, transformers.PreTrainedModel):
        return []
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    has_own = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    # Some of the names that it writes are read back only by the rules for old checkpoints.
    return list(conversion_mapping.get_model_conversion_mapping(model)) if has_own else []


def _load_converted(model: Any, files: list[Path], conversions: list[Any]) -> set[str]:
    """Copy into the model's own tensors, which an optimizer may hold. Returns the names left."""
    missing, some, size = set(model.state_dict()), {}, 0
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt")) for file in files]
        readers = {name: partial(each.get_tensor, name) for each in opened for name in each.keys()}  # noqa: SIM118
        for name, tensor in _converted(model, readers, conversions):
            some[name], size = tensor, size + tensor.nbytes
            missing.discard(name)
            if size > _BYTES_AT_ONCE:
                model.load_state_dict(some, False)
                some, size = {}, 0
        model.load_state_dict(some, False)
    return missing


def _converted(
    model: Any, readers: Mapping[str, Callable[[], torch.Tensor]], conversions: list[Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    """As `from_pretrained` converts, which would also replace the model's parameters."""
    conversions, live = deepcopy(conversions), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, conversion.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, conversion.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, Any] = {}
    for saved in sorted(readers, key=conversion.dot_natural_key):
        name, pattern = conversion.rename_source_key(
            saved, renamings, converters, model.base_model_prefix, live
        )
        if name not in live and saved in live:
            name, pattern = saved, None
        if name not in live:
            continue
        if pattern is None:
            yield name, readers[saved]()
            continue
        if name not in groups:
            groups[name] = deepcopy(by_pattern[pattern])
        groups[name].add_tensor(name, saved, pattern, readers[saved])
    for first, group in groups.items():
        for name, made in group.convert(first, model=model, config=model.config).items():
            yield name, made[0] if isinstance(made, list) else made


def _lack_of(model: torch.nn.Module, missing: set[str]) -> StateMismatch | None:
    """A save leaves out tied weights but one, and a script may leave out those that are frozen."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(each) for name, each in weights.items() if name not in missing}
    missing = missing - set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    lacking = [
        name
        for name, each in weights.items()
        if name in missing and each.requires_grad and id(each) not in loaded
    ]
    if not lacking:
        return None
    more = f" and {len(lacking) - _NAMES_SHOWN} more" if len(lacking) > _NAMES_SHOWN else ""
    shown = ", ".join(lacking[:_NAMES_SHOWN])
    return StateMismatch(f"The checkpoint lacks the trainable weights {shown}{more}.")
