"""What the Trainer restores of a checkpoint, and whether it will find its place in the data."""

import json
import math
from collections.abc import Sized
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import has_length

from trainkeep.api.errors import StateMismatch

_ROUNDING = 1e-9


def unrestored_parts(checkpoint: Path | None, args: Any) -> dict[str, str]:
    """Those that the script's settings leave out, each with the reason."""
    if checkpoint is None:
        return {}
    parts = {"data": "ignore_data_skip is set"} if args.ignore_data_skip else {}
    if not _ranks_that_saved(checkpoint):
        why = "the checkpoint holds only the model, as with save_only_model"
        parts |= dict.fromkeys(("optimizer", "scheduler", "rng", "data"), why)
    return parts


def refuse_to_reshard(checkpoint: Path | None, args: Any, state: Any, loader: Any) -> None:
    """The Trainer finds its place from the step, which holds only for the same global batch."""
    if checkpoint is None or args.ignore_data_skip or args.save_on_each_node:
        return
    saved_ranks = _ranks_that_saved(checkpoint)
    if saved_ranks not in (0, args.world_size) and not _keeps_its_place(args, state, loader):
        raise StateMismatch(
            f"The checkpoint was saved on {saved_ranks} ranks, and this job has {args.world_size}: "
            f"it would drop or repeat data. Start it on {saved_ranks} or, for a dataset with a "
            "length, keep ranks x per_device_train_batch_size x gradient_accumulation_steps as it "
            "was."
        )


def other_place(checkpoint: Path | None, trainer: Any, loader: Any) -> StateMismatch | None:
    """On the same ranks too, another batch size or length moves the place that the step gives."""
    args = trainer.args
    if checkpoint is None or args.ignore_data_skip or _skips_by_itself(trainer):
        return None
    is_sized = isinstance(getattr(loader, "dataset", None), Sized) and has_length(loader)
    if not is_sized or trainer.state.epoch is None or _keeps_its_place(args, trainer.state, loader):
        return None
    return StateMismatch(
        "An epoch has another number of steps than at the save, so the Trainer would drop or "
        "repeat data. Keep the dataset's length, and per_device_train_batch_size x "
        "gradient_accumulation_steps, as they were.",
        "data",
    )


def find_place_in_stream(trainer: Any) -> None:
    """The Trainer counts every step into a stream's first pass, and so begins a later one again."""
    if not (find_place := getattr(trainer, "_init_training_state", None)):
        return

    def corrected(steps: int, updates: int, epochs: int, checkpoint: Any, *rest: Any) -> Any:
        place, args = find_place(steps, updates, epochs, checkpoint, *rest), trainer.args
        passes, share = divmod(trainer.state.epoch or 0, 1)
        is_stream = not isinstance(trainer.train_dataset, Sized | None) and place[0] == 0
        is_skipped = not (args.ignore_data_skip or _skips_by_itself(trainer))
        if not (is_stream and is_skipped and passes and share):
            return place
        # It counts a pass as if that had the batches of the whole run.
        saved = json.loads(Path(checkpoint, "trainer_state.json").read_text())
        return int(passes), round(share * saved["max_steps"] * args.gradient_accumulation_steps)

    trainer._init_training_state = corrected


def _skips_by_itself(trainer: Any) -> bool:
    name = "get_resumed_dataloader"
    return getattr(type(trainer), name, None) is not getattr(Trainer, name, None)


def _ranks_that_saved(checkpoint: Path) -> int:
    return len(list(checkpoint.glob("rng_state*.pth")))


def _keeps_its_place(args: Any, state: Any, loader: Any) -> bool:
    """Whether the step, at this job's batch size, comes to the epoch that the checkpoint states."""
    if not isinstance(getattr(loader, "dataset", None), Sized):
        return False
    updates = math.ceil(len(loader) / args.gradient_accumulation_steps)
    # An epoch's last update may be short, so each of the others is a little more of it.
    allowance = state.global_step % updates / (updates * max(updates - 1, 1))
    return bool(-_ROUNDING <= state.epoch - state.global_step / updates <= allowance + _ROUNDING)
