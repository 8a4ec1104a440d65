"""Everything that an exact resume needs, written to a directory and read back.

state.json       the format's version, the step and the world size
model.pt, optimizer.pt, scheduler.pt, scaler.pt     written by rank 0
.metadata, __N_0.distcp     in place of the first two for a sharded model (DCP)
rank-N.pt        each rank's generators, data position, buffers and extra objects
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import SaveFailed, StateMismatch
from trainkeep.checkpointing.data_position import DataPosition
from trainkeep.checkpointing.rng import capture_rng, restore_rng
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import data_parallel_group, is_dtensor, is_sharded, unwrap
from trainkeep.drill.record import bytes_digest
from trainkeep.drill.state import weight_digests

logger = logging.getLogger("trainkeep")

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
        self._data = data
        self._extra = extra
        self._sharded = is_sharded(model)
        self._upload_group: Any = None
        replicas, ignored = data_parallel_group(model)
        self._may_be_split = not self._sharded and (len(replicas) < ranks.size or bool(ignored))
        # The objects that are the same on every rank, by file name.
        self._common: dict[str, Any] = {} if self._sharded else {"model": unwrap(model)}
        if not self._sharded:
            self._common.update(_numbered("optimizer", optimizers))
        self._common.update(_numbered("scheduler", schedulers))
        if scaler is not None and scaler.is_enabled():
            self._common["scaler"] = scaler

    def write(
        self, directory: Path, step: int, checkpoint: str, *, in_background: bool
    ) -> Callable[[], None]:
        """Capture the state, and return a function that finishes writing it on any thread."""
        if self._may_be_split and self._ranks.size > 1:
            self._require_replicas()
        for optimizer in self._optimizers:
            if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
                optimizer.consolidate_state_dict(to=0)
        files: dict[str, Any] = {}

        def capture() -> None:
            directory.mkdir(parents=True, exist_ok=True)
            own = directory / _rank_file(self._ranks.rank)
            _save(self._own_state(step), own)
            if self._ranks.is_first:
                facts = {"id": checkpoint, "step": step, "world_size": self._ranks.size}
                write_record(directory / STATE_FILE, facts)
                for name, holder in self._common.items():
                    files[f"{name}.pt"] = _portable(holder.state_dict(), copy=in_background)
            if not in_background:
                write_files()

        def write_files() -> None:
            while files:
                name, content = files.popitem()
                _save(content, directory / name)

        self._ranks.on_each(capture)
        upload = self._write_shards(directory, in_background) if self._sharded else None

        def finish() -> None:
            write_files()
            if upload is not None:
                wait_for_upload(upload)

        return finish

    def read(self, directory: Path, on_mismatch: Callable[[StateMismatch], None]) -> int:
        """Restore all that fits and return the step. `on_mismatch` may raise, on any rank."""
        facts = read_record(directory / STATE_FILE)
        if facts is None:
            raise StateMismatch(
                f"{directory} has no {STATE_FILE}, so Session.save() did not write it. "
                "Pass load= to read a format of your own."
            )
        self._ranks.on_each(lambda: self._read_common(directory, on_mismatch))
        if self._sharded:
            self._read_shards(directory)
        self._ranks.on_each(lambda: self._read_own(directory, facts, on_mismatch))
        return facts["step"]

    def _require_replicas(self) -> None:
        """Only rank 0's weights are saved, which would lose the rest of a model split by hand."""
        held = self._ranks.gather(bytes_digest(repr(weight_digests(self._model)).encode()))
        if others := [rank for rank, digest in enumerate(held) if digest != held[0]]:
            raise SaveFailed(
                f"Rank {others[0]} has different weights from rank 0, and the model is neither "
                "FSDP nor made of DTensors. Save it yourself, with Session.register() and load=."
            )
        self._may_be_split = False

    def _own_state(self, step: int) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self._data:
            state["dataloader"] = self._data.state_dict()
            try:
                self._data.check_fit(state["dataloader"], step)
            except StateMismatch as mismatch:
                logger.error("A resume from step %d will be refused: %s", step, mismatch)
        if self._ranks.size > 1:
            # Running statistics differ between ranks, and the model's files have one rank's.
            state["buffers"] = self._statistics()
        state["extra"] = {
            name: holder.get_state() if isinstance(holder, torch.Generator) else holder.state_dict()
            for name, holder in self._extra.items()
        }
        return _portable({**state, "rng_state": capture_rng()}, copy=False)

    def _statistics(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in unwrap(self._model).named_modules()
            if getattr(module, "track_running_stats", False)
            for name, buffer in module.named_buffers(recurse=False)
            if not is_dtensor(buffer)
        }

    def _read_common(self, directory: Path, on_mismatch: Callable[[StateMismatch], None]) -> None:
        if self._sharded != (directory / ".metadata").exists():
            kinds = ("whole", "sharded") if self._sharded else ("sharded", "whole")
            raise StateMismatch(
                "The checkpoint holds a {} model, and this one is {}.".format(*kinds)
            )
        for name, holder in self._common.items():
            path, kind = directory / f"{name}.pt", name.partition("-")[0]
            part = {"model": "weights", "scaler": "optimizer"}.get(kind, kind)
            if not path.exists():
                on_mismatch(StateMismatch(f"The checkpoint holds no {name} state.", part))
            elif name != "model":
                holder.load_state_dict(_load(path))
            else:
                missing, unexpected = holder.load_state_dict(_load(path), strict=False)
                if missing or unexpected:
                    message = f"Not in the checkpoint: {missing}. Not in the model: {unexpected}."
                    on_mismatch(StateMismatch(f"The weights do not fit. {message}", part))

    def _read_own(
        self, directory: Path, facts: dict[str, Any], on_mismatch: Callable[[StateMismatch], None]
    ) -> None:
        same_ranks = facts["world_size"] == self._ranks.size
        if not same_ranks:
            on_mismatch(
                StateMismatch(
                    f"The checkpoint was saved with a world size of {facts['world_size']}, and "
                    f"this job's is {self._ranks.size}: its data positions and generators are "
                    "those of other ranks."
                )
            )
        path = directory / _rank_file(self._ranks.rank % facts["world_size"])
        state = _load(path) if path.exists() else {}
        if self._data:
            self._read_position(self._data, state, facts["step"], same_ranks, on_mismatch)
        for name, buffer in self._statistics().items():
            buffer.copy_(state.get("buffers", {}).get(name, buffer))
        for name, holder in self._extra.items():
            if name not in state.get("extra", {}):
                on_mismatch(StateMismatch(f"The checkpoint holds no state for {name!r}."))
            elif isinstance(holder, torch.Generator):
                holder.set_state(state["extra"][name])
            else:
                holder.load_state_dict(state["extra"][name])
        if "rng_state" not in state:
            on_mismatch(StateMismatch("The checkpoint holds no random generator state.", "rng"))
        elif same_ranks:
            restore_rng(state["rng_state"])

    @staticmethod
    def _read_position(
        data: DataPosition,
        state: dict[str, Any],
        step: int,
        same_ranks: bool,
        on_mismatch: Callable[[StateMismatch], None],
    ) -> None:
        if "dataloader" not in state:
            on_mismatch(StateMismatch("The checkpoint holds no data position.", "data"))
            return
        position, fits = state["dataloader"], same_ranks
        try:
            if same_ranks:
                data.check_fit(position, step)
        except StateMismatch as mismatch:
            on_mismatch(mismatch)
            fits = mismatch.part is not None  # The checkpoint's own flaw: the rest still loads.
        if fits:
            data.load_state_dict(position)
        else:
            data.skip_to_next_epoch(position, step)

    def _shards(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self._model, self._optimizers)
        return {"model": model, "optimizer": optimizer}

    def _write_shards(self, directory: Path, in_background: bool) -> Any:
        import torch.distributed.checkpoint as dcp

        # The files are synced with all the others, off the training thread.
        writer = dcp.FileSystemWriter(directory, sync_files=False)
        if not in_background:
            dcp.save(self._shards(), storage_writer=writer)
            return None
        # Its collectives run on another thread, so they cannot share the training's group.
        self._upload_group = self._upload_group or dist.new_group(backend="gloo")
        upload = dcp.async_save(
            self._shards(), storage_writer=writer, process_group=self._upload_group
        )
        if hasattr(upload, "staging_completion"):
            upload.staging_completion.result()
        return upload

    def _read_shards(self, directory: Path) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import set_state_dict

        with warnings.catch_warnings():
            # Allocating the optimizer's state takes an empty step, which schedulers warn about.
            warnings.filterwarnings("ignore", message=".*lr_scheduler.step.*")
            shards = self._shards()
        dcp.load(shards, checkpoint_id=directory)
        set_state_dict(
            self._model,
            self._optimizers,
            model_state_dict=shards["model"],
            optim_state_dict=shards["optimizer"],
        )


def wait_for_upload(upload: Any) -> None:
    """`async_save` gives a future, or a response in which only `upload_completion` means saved."""
    future: Future[Any] = getattr(upload, "upload_completion", upload)
    try:
        future.result()
    except BaseException as error:  # DCP's CheckpointException is no Exception.
        raise SaveFailed(f"the asynchronous save failed: {error!r}") from error


def _numbered(name: str, holders: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}-{index}" if index else name: each for index, each in enumerate(holders)}


def _rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pt"


def _portable(value: Any, *, copy: bool, copies: dict[Any, torch.Tensor] | None = None) -> Any:
    """`value` without NumPy scalars, which a safe load refuses, and perhaps with copied tensors."""
    copies = {} if copies is None else copies
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor) and copy:
        # Tied weights stay one tensor.
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]
    if isinstance(value, dict):
        same_kind = value.copy()
        if hasattr(value, "_metadata"):  # The versions of a model's layers.
            same_kind._metadata = value._metadata  # type: ignore[attr-defined]
        for name, item in value.items():
            same_kind[name] = _portable(item, copy=copy, copies=copies)
        return same_kind
    if type(value) in (list, tuple):
        return type(value)(_portable(item, copy=copy, copies=copies) for item in value)
    return value


def _save(content: Any, path: Path) -> None:
    torch.save(content, path)
    # Better to learn at the first save than at the first resume.
    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)
    if find_unsafe and (names := find_unsafe(path)):
        raise SaveFailed(
            f"{path.name} holds objects that cannot be loaded without running code: "
            f"{', '.join(names)}. Keep tensors and plain values in state_dict(), or allow these "
            "with torch.serialization.add_safe_globals()."
        )


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)
