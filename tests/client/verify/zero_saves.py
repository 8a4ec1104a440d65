"""Directories laid out as DeepSpeed saves them under ZeRO stages 1 and 2, without DeepSpeed."""

import enum
import sys
import types
from collections import OrderedDict
from dataclasses import dataclass
from unittest import mock

import torch

from tests.client.verify.saves import small_net


@dataclass
class fragment_address:  # noqa: N801
    __module__ = "deepspeed.utils.tensor_fragment"
    numel: int
    start: int


class DynamicLossScaler:
    __module__ = "deepspeed.runtime.fp16.loss_scaler"

    def __init__(self, step):
        vars(self).update(cur_scale=2.0**16, cur_iter=step, last_overflow_iter=-1, dtype=torch.half)


class ZeroStageEnum(int, enum.Enum):
    __module__ = "deepspeed.runtime.zero.config"
    optimizer_states = 1
    gradients = 2


def _save(state, path):
    """Pickle looks each class up in its module."""
    modules = {"deepspeed": types.ModuleType("deepspeed")}
    for kind in (fragment_address, DynamicLossScaler, ZeroStageEnum):
        modules[kind.__module__] = types.SimpleNamespace(**{kind.__name__: kind})
    with mock.patch.dict(sys.modules, modules):
        torch.save(state, path)


class ZeroTraining:
    """Each rank's optimizer owns an equal slice of all the parameters, flattened and padded."""

    def __init__(self, stage=2, ranks=3, dtype=torch.bfloat16, *, elastic=False, fused=False):
        self.stage, self.dtype, self.elastic, self.fused = stage, dtype, elastic, fused
        self.model, self.step = small_net(), 0
        flat = torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()
        self.padding = -len(flat) % (2 * ranks)
        self.flat = torch.nn.functional.pad(flat, (0, self.padding))
        self.slices = self.flat.chunk(ranks)
        self.optimizers = [torch.optim.AdamW([part]) for part in self.slices]

    def run(self, steps):
        for _ in range(steps):
            gradient = torch.randn_like(self.flat) * (self.flat != 0)
            for part, its_own in zip(self.slices, gradient.chunk(len(self.slices)), strict=True):
                part.grad = its_own
            for optimizer in self.optimizers:
                optimizer.step()
            self.step += 1
        return self

    def save(self, root, **client_state):
        directory = root / f"global_step{self.step}"
        directory.mkdir(parents=True)
        _save(self._model_state() | client_state, directory / "mp_rank_00_model_states.pt")
        prefix = "bf16_" if self.dtype is torch.bfloat16 else ""
        for rank in range(len(self.slices)):
            state = {"optimizer_state_dict": self._rank_state(rank), **self._settings()}
            _save(state, directory / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        (root / "latest").write_text(directory.name)
        return directory

    def _settings(self):
        precision = {"bf16" if self.dtype is torch.bfloat16 else "fp16": {"enabled": True}}
        config = {"zero_optimization": {"stage": self.stage}, **precision}
        return {"ds_config": config, "ds_version": "0.14.0"}

    def _model_state(self):
        torch.nn.utils.vector_to_parameters(self.flat.to(self.dtype), self.model.parameters())
        return {
            "module": self.model.state_dict(),  # Views of one flat storage.
            "buffer_names": [name for name, _ in self.model.named_buffers()],
            "optimizer": None,
            "param_shapes": [OrderedDict((n, p.shape) for n, p in self.model.named_parameters())],
            "lr_scheduler": {"last_batch_iteration": self.step - 1},
            "data_sampler": None,
            "sparse_tensor_module_names": set(),
            "skipped_steps": 0,
            "global_steps": self.step,
            "global_samples": 32 * self.step,
            "dp_world_size": len(self.slices),
            "mp_world_size": 1,
            **self._settings(),
        }

    def _rank_state(self, rank):
        padding = self.padding if rank == len(self.slices) - 1 else 0
        length = len(self.slices[rank]) - padding
        base = self.optimizers[rank].state_dict()
        moments = dict(base["state"][0])
        if self.fused:  # FusedAdam and CPUAdam count in plain integers.
            moments["step"] = self.step
        if self.elastic:
            base = [{k: v if k == "step" else v[:length] for k, v in moments.items()}]
        else:
            base["state"] = {0: moments}
        return {
            "loss_scaler": DynamicLossScaler(self.step),
            "dynamic_loss_scale": self.dtype is torch.float16,
            "overflow": False,
            "clip_grad": 1.0,
            "base_optimizer_state": base,
            "single_partition_of_fp32_groups": [self.slices[rank].clone()[:length]],
            "zero_stage": ZeroStageEnum(self.stage),
            "group_paddings": [padding],
            "partition_count": [len(self.slices)],
            "ds_version": "0.14.0",
            "param_slice_mappings": [OrderedDict({"0.weight": fragment_address(length, 0)})],
        }
