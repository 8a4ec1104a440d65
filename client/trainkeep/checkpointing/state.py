"""Everything that an exact resume needs, written to a directory and read back.

state.json       the format's version, the step and the world size
model.pt, optimizer.pt, scheduler.pt, scaler.pt     written by rank 0
.metadata, __N_0.distcp     in place of the first two for a sharded model (DCP)
rank-N.pt        each rank's generators, data position, buffers and extra objects
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import OnMismatch, SaveFailed, StateMismatch
from trainkeep.checkpointing.common_state import CommonState
from trainkeep.checkpointing.data_position import DataPosition
from trainkeep.checkpointing.peers import Piece
from trainkeep.checkpointing.rank_state import RankState, rank_file
from trainkeep.checkpointing.recasting import read_other_kind
from trainkeep.checkpointing.shards import Shards, wait_for_upload
from trainkeep.checkpointing.snapshot import Snapshot
from trainkeep.checkpointing.torch_files import save_file
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import data_parallel_group, is_dtensor, is_sharded, unwrap
from trainkeep.drill.record import bytes_digest
from trainkeep.drill.state import TrainingState, weight_digests
from trainkeep.drill.tape import witnessed_tensors

STATE_FILE = "state.json"


class State:
    """The live objects of one rank. `write` and `read` are collectives."""

    def __init__(
        self,
        ranks: Ranks,
        model: torch.nn.Module,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        scaler: Any,
        data: DataPosition | None,
        extra: Mapping[str, Any],
    ) -> None:
        self._ranks = ranks
        self._model = model
        self._optimizers = list(optimizers)
        self._own = RankState(ranks, model, data, extra)
        self._shards = Shards(ranks, model, optimizers) if is_sharded(model) else None
        replicas, ignored = data_parallel_group(model)
        self._may_be_split = not self._shards and (len(replicas) < ranks.size or bool(ignored))
        self._around_the_model = CommonState(None, (), schedulers, scaler)
        self._common = (
            self._around_the_model
            if self._shards
            else CommonState(unwrap(model), optimizers, schedulers, scaler)
        )

    def write(
        self, directory: Path, step: int, checkpoint: str, *, in_background: bool
    ) -> Callable[[], None]:
        """Capture the state, and return a function that finishes writing it on any thread."""
        self._prepare()
        files: dict[str, Any] = {}

        def capture() -> None:
            directory.mkdir(parents=True, exist_ok=True)
            own = directory / rank_file(self._ranks.rank)
            save_file(self._own.capture(step), own)
            if self._ranks.is_first:
                write_record(directory / STATE_FILE, self._facts(step, checkpoint))
            files.update(self._trained_files(copy=in_background))
            if not in_background:
                write_files()

        def write_files() -> None:
            while files:
                name, content = files.popitem()
                save_file(content, directory / name)

        self._ranks.on_each(capture)
        upload = self._shards.write(directory, in_background) if self._shards else None

        def finish() -> None:
            write_files()
            if upload is not None:
                wait_for_upload(upload)

        return finish

    def snapshot(self, step: int, checkpoint: str, stager: Any) -> Snapshot:
        """A collective: copy the state to host memory, and touch no storage."""
        self._prepare()
        is_first, shards = self._ranks.is_first, None
        if self._shards:
            shards = self._shards.capture()
            self._shards.group_for_uploads()
        live, staged = TrainingState(self._model, self._optimizers), []
        # A GPU hashes for the witness without holding up the job. A CPU can do so only from a copy.
        is_copied = self._holds_all_it_witnesses() and live.device.type == "cpu"
        witnessed = witnessed_tensors(live) if is_copied else None

        def stage() -> None:
            files = {rank_file(self._ranks.rank): self._own.capture(step)}
            files |= self._trained_files(copy=False)
            # In one call, so that tensors which share a storage are copied once.
            staged.extend(stager.stage([files, shards, witnessed]))

        self._ranks.on_each(stage)
        facts = self._facts(step, checkpoint) if is_first else None
        buffers = {
            *live.buffers(),
            *dict(unwrap(self._model).named_buffers(remove_duplicate=False)),
        }
        return Snapshot(staged[0], staged[1], facts, staged[2], buffers)

    def write_shards(self, snapshot: Snapshot, directory: Path) -> None:
        """A collective, from any thread."""
        if self._shards:
            snapshot.write_shards(directory, self._shards.group_for_uploads())

    @staticmethod
    def write_files(snapshot: Snapshot, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        if snapshot.facts:
            write_record(directory / STATE_FILE, snapshot.facts)
        for name, content in snapshot.files.items():
            save_file(content, directory / name)

    def read(
        self,
        directory: Path,
        on_mismatch: OnMismatch,
        complete: Callable[[list[Piece]], None] | None = None,
    ) -> int:
        """Restore all that fits and return the step. `on_mismatch` may raise, on any rank.

        `complete` fetches the parts of shards that the directory lacks.
        """
        facts = read_record(directory / STATE_FILE)
        if facts is None:
            raise StateMismatch(
                f"{directory} has no {STATE_FILE}, so Session.save() did not write it. "
                "Pass load= to read a format of your own."
            )
        self._read_trained(directory, facts, on_mismatch, complete)
        self._own.read(directory, facts, on_mismatch)
        return facts["step"]

    def _read_trained(
        self,
        directory: Path,
        facts: dict[str, Any],
        on_mismatch: OnMismatch,
        complete: Callable[[list[Piece]], None] | None,
    ) -> None:
        if "deepspeed" in facts:
            raise StateMismatch("The checkpoint is a DeepSpeed engine's, and this model is none.")
        is_same_kind = bool(self._shards) == (directory / ".metadata").exists()
        common = self._common if is_same_kind else self._around_the_model
        self._ranks.on_each(lambda: common.read(directory, on_mismatch))
        if not is_same_kind:
            trained = self._model, self._optimizers
            read_other_kind(self._ranks, *trained, directory, on_mismatch, complete)
        elif self._shards:
            self._shards.read(directory, on_mismatch, complete)

    def _trained_files(self, *, copy: bool) -> dict[str, Any]:
        """What this rank writes beside its own file, by name."""
        return self._common.capture(copy=copy) if self._ranks.is_first else {}

    def _holds_all_it_witnesses(self) -> bool:
        if self._shards:
            return any(map(is_dtensor, self._model.parameters()))
        return self._ranks.is_first

    def _prepare(self) -> None:
        if self._may_be_split and self._ranks.size > 1:
            self._require_replicas()
        for optimizer in self._optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
                optimizer.consolidate_state_dict(to=0)

    def _facts(self, step: int, checkpoint: str) -> dict[str, Any]:
        return {"id": checkpoint, "step": step, "world_size": self._ranks.size}

    def _require_replicas(self) -> None:
        """Only rank 0's weights are saved, which would lose the rest of a model split by hand."""
        ranks, own = self._ranks, bytes_digest(repr(weight_digests(self._model)).encode())
        if other := int(ranks.highest(ranks.rank * (own != ranks.on_first(lambda: own)))[0]):
            raise SaveFailed(
                f"Rank {other} has different weights from rank 0, and the model is neither "
                "FSDP nor made of DTensors. Save it yourself, with Session.register() and load=."
            )
        self._may_be_split = False
