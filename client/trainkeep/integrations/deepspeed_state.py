"""A session's checkpoint of a DeepSpeed engine: DeepSpeed's own files, beside each rank's state.

The engine decides what its files hold, so its tools read them. They pass through here so that they
are written like any others, and read without running code.
"""

import copy
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.common_state import weights_mismatch
from trainkeep.checkpointing.data_position import DataPosition
from trainkeep.checkpointing.loading import owner_of
from trainkeep.checkpointing.peers import Piece
from trainkeep.checkpointing.state import State
from trainkeep.checkpointing.torch_files import load_file, portable
from trainkeep.distributed import zero
from trainkeep.distributed.ranks import Ranks
from trainkeep.errors import TrainkeepError

# The plain holders of numbers that an engine puts in its files.
torch.serialization.add_safe_globals(
    [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address, set]
)

_HERE, _APART = ".", "deepspeed"
_PENDING = "pending_micro_batches"


def require_saveable(engine: Any, *, has_fast_tier: bool) -> None:
    if engine.zero_nvme_offload_optimizer() or engine.load_universal_checkpoint():
        raise TrainkeepError(
            "Session.save() covers neither NVMe offload nor load_universal. Save with "
            "engine.save_checkpoint() and Session.register(), and pass load=."
        )
    if has_fast_tier and _folder_for(engine) != _HERE:
        raise TrainkeepError(
            "fast_directory needs an engine whose ranks each read only their own files: one "
            "without experts, model parallelism or elastic_checkpoint."
        )


class EngineState(State):
    def __init__(
        self,
        ranks: Ranks,
        model: Any,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        scaler: Any,
        data: DataPosition | None,
        extra: Mapping[str, Any],
    ) -> None:
        # The engine's files hold the weights, the optimizer and the engine's own scheduler.
        others = [each for each in schedulers if each is not model.lr_scheduler]
        super().__init__(ranks, model, optimizers, others, scaler, data, extra)
        self._common, self._shards = self._around_the_model, None
        self._engine, self._folder = model, _folder_for(model)
        self._collected: dict[str, Any] = {}

    @staticmethod
    def pending_micro_batches(engine: Any) -> int:
        """Those since the last step, where it is the engine that counts them."""
        is_told = engine._is_gradient_accumulation_boundary is not None
        if is_told or not getattr(engine, "managed_gradient_accumulation", lambda: True)():
            return 0
        return int(engine.micro_steps % engine.gradient_accumulation_steps())

    def write(
        self, directory: Path, step: int, checkpoint: str, *, in_background: bool
    ) -> Callable[[], None]:
        if self._folder != _HERE:
            self._ranks.on_each(lambda: (directory / _APART).mkdir(parents=True, exist_ok=True))
            in_background = False  # A rank would hash files that another is still writing.
        return super().write(directory, step, checkpoint, in_background=in_background)

    def _prepare(self) -> None:
        own = {_PENDING: self.pending_micro_batches(self._engine)}
        # Only DeepSpeed's conversion scripts end up in this folder.
        with tempfile.TemporaryDirectory() as unused, _through(self._engine, _Files()) as files:
            self._engine.save_checkpoint(unused, _HERE, client_state=own, save_latest=False)
        rank, size = self._ranks.rank, self._ranks.size
        self._collected = {
            str(Path(self._folder, name)): content
            for name, content in files.saved.items()
            # Some of DeepSpeed's writers share one file out among several ranks.
            if self._folder != _HERE or (owner_of(name, size) or 0) == rank
        }

    def _trained_files(self, *, copy: bool) -> dict[str, Any]:
        collected, self._collected = self._collected, {}
        return super()._trained_files(copy=copy) | portable(collected, copy=copy)

    def _holds_all_it_witnesses(self) -> bool:
        return False

    def _facts(self, step: int, checkpoint: str) -> dict[str, Any]:
        engine = {"zero_stage": zero.stage_of(self._engine), "folder": self._folder}
        return {**super()._facts(step, checkpoint), "deepspeed": engine}

    def _read_trained(
        self,
        directory: Path,
        facts: dict[str, Any],
        on_mismatch: OnMismatch,
        complete: Callable[[list[Piece]], None] | None,
    ) -> None:
        engine = self._engine
        self._require_same_partitions(facts)
        folder = _HERE if facts["deepspeed"]["folder"] == _HERE else _APART
        if complete and folder == _HERE:
            self._ranks.on_each(lambda: self._stand_in_for_others(directory))

        def load_weights(src: dict[str, Any], dst: torch.nn.Module) -> None:
            missing, unexpected = dst.load_state_dict(src, strict=False)
            if missing or unexpected:
                on_mismatch(weights_mismatch(missing, unexpected))

        # A pipeline reads its layers from files of their own.
        loading = {} if engine.pipeline_parallelism else {"custom_load_fn": load_weights}
        files = _Files(lambda name, saved: self._check_fit(name, saved, on_mismatch))
        with _through(engine, files):
            _, rest = engine.load_checkpoint(str(directory), folder, **loading)
        # So that the steps end at the same batches as before.
        engine.micro_steps = rest[_PENDING] % engine.gradient_accumulation_steps()
        self._ranks.on_each(lambda: self._common.read(directory, on_mismatch))

    def _require_same_partitions(self, facts: dict[str, Any]) -> None:
        if "deepspeed" not in facts:
            raise StateMismatch("This model is a DeepSpeed engine, and the checkpoint's is not.")
        saved, stage = facts["deepspeed"]["zero_stage"], zero.stage_of(self._engine)
        if saved != stage and {saved, stage} != {1, 2}:
            raise StateMismatch(
                f"The checkpoint is of ZeRO stage {saved}, and this job has stage {stage}."
            )
        if stage and facts["world_size"] != self._ranks.size:
            raise StateMismatch(
                f"ZeRO partitioned the checkpoint among {facts['world_size']} ranks, and this job "
                f"has {self._ranks.size}. Start on as many, or convert it with DeepSpeed's "
                "ds_to_universal and pass load=."
            )

    def _check_fit(self, name: str, saved: dict[str, Any], on_mismatch: OnMismatch) -> None:
        """DeepSpeed would pour flat partitions into whichever weights now lie in their place."""
        engine = self._engine
        if name != Path(engine._get_ckpt_name(_HERE, _HERE)).name:  # It looks at others' too.
            return
        if saved.get("param_shapes") and (
            _listed(saved["param_shapes"]) != _listed(engine._get_zero_param_shapes())
        ):
            raise StateMismatch(
                "The optimizer's groups hold other weights than those that ZeRO partitioned in "
                "the checkpoint, or the same in another order."
            )
        if engine.lr_scheduler is not None and saved.get("lr_scheduler", True) is None:
            on_mismatch(StateMismatch("The checkpoint holds no scheduler state.", "scheduler"))
            saved["lr_scheduler"] = engine.lr_scheduler.state_dict()

    def _stand_in_for_others(self, directory: Path) -> None:
        """A node fetches its own ranks' partitions. DeepSpeed reads no other, but looks for all."""
        own = directory.glob(f"*zero_pp_rank_{self._ranks.rank}_mp_rank_00_optim_states.pt")
        for path in list(own) if self._ranks.leads_node else ():
            for rank in range(self._ranks.size):
                other = path.with_name(re.sub(r"(?<=pp_rank_)\d+", str(rank), path.name))
                if not other.exists():
                    other.touch()


class _Files(TorchCheckpointEngine):
    """What an engine saves and loads through."""

    def __init__(self, check: Callable[[str, Any], None] = lambda *_: None) -> None:
        self.saved: dict[str, Any] = {}
        self._check = check

    def save(self, state_dict: Any, path: str) -> None:
        self.saved[Path(path).name] = content = portable(state_dict, copy=False)
        # The next step changes the scaler, perhaps before the file is written.
        optimizer = content.get("optimizer_state_dict", {})
        if "loss_scaler" in optimizer:
            optimizer["loss_scaler"] = copy.copy(optimizer["loss_scaler"])

    def load(self, path: str, map_location: Any = None) -> Any:
        content = load_file(Path(path))
        self._check(Path(path).name, content)
        return content


@contextmanager
def _through(engine: Any, files: _Files) -> Iterator[_Files]:
    own, engine.checkpoint_engine = engine.checkpoint_engine, files
    try:
        yield files
    finally:
        engine.checkpoint_engine = own


def _folder_for(engine: Any) -> str:
    """Files beside state.json go to the rank that their names give, which only some engines fit."""
    is_mixed = engine.mp_world_size > 1 or engine.pipeline_parallelism or engine.has_moe_layers
    return _APART if is_mixed or engine.zero_elastic_checkpoint() else _HERE


def _listed(groups: Sequence[Mapping[str, Any]]) -> list[list[tuple[str, tuple[int, ...]]]]:
    return [[(name, tuple(shape)) for name, shape in group.items()] for group in groups]
