"""Models and optimizers whose state is hard to save. Each is compared with an unbroken run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import trainkeep

STEPS = 6


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 15), nn.Dropout(0.1), nn.Linear(15, 8))
        self.expert = nn.Linear(8, 8)

    def forward(self, x, use_expert):
        return self.body(x) + (self.expert(x) if use_expert else 0)


class MasterSGD(torch.optim.Optimizer):
    """fp32 master weights, beside other state that torch's loading does not leave alone."""

    def __init__(self, parameters, local=False):
        super().__init__(parameters, {"lr": 1e-2})
        self.part = local_part if local else lambda tensor: tensor

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state, part = self.state[weight], self.part(weight)
                if not state:
                    state["master"], state["rule"] = part.to(torch.float32, copy=True), "plain"
                    state["counts"] = {0: torch.tensor(1001)}
                state["counts"][0] += 1
                rate = group["lr"] * {"plain": 1}[state["rule"]] / self.state["calls"]
                rate *= int(state["counts"][0]) - 1000
                part.copy_(state["master"].sub_(self.part(weight.grad).float(), alpha=rate))


class ByRows(torch.optim.Optimizer):
    """Its moments are sharded, but have not the shape of their parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.dim() == 2):
                rows = weight.grad.square().mean(1, keepdim=True)
                total = self.state[weight].setdefault("rows", torch.ones_like(rows)).add_(rows)
                weight.sub_(weight.grad / total, alpha=group["lr"])


def adam(model):
    return [torch.optim.AdamW(model.parameters(), 1e-2)]


def two_optimizers(model):
    return [torch.optim.SGD(model.body.parameters(), 0.1), *adam(model.expert)]


@dataclass
class Case:
    optimizers: Callable = adam
    stop: int = 3
    expert_from: int = 0
    thaw_at: int | None = None
    freeze_at: int | None = None
    dtype: torch.dtype = torch.float32


CASES = {
    "plain": Case(),
    "a parameter that never had a gradient": Case(expert_from=4),
    "a layer thawed before the save": Case(thaw_at=1),
    "a layer thawed after the save": Case(thaw_at=4),
    "a layer frozen before the save": Case(freeze_at=2),
    "a save at step 0": Case(stop=0),
    "plain SGD": Case(lambda model: [torch.optim.SGD(model.parameters(), 0.1)]),
    "two optimizers, one without state": Case(two_optimizers),
    "fp32 scalars of a bf16 model": Case(
        lambda model: [torch.optim.NAdam(model.parameters())], dtype=torch.bfloat16
    ),
    "master weights": Case(lambda model: [MasterSGD(model.parameters())], dtype=torch.bfloat16),
    "master weights of the local shard": Case(
        lambda model: [MasterSGD(model.parameters(), local=True)], dtype=torch.bfloat16
    ),
    "factored moments": Case(lambda model: [ByRows(model.parameters())]),
}
# The first FSDP flattens parameters, and can save only state that is flat too.
FLAT_CASES = [
    "a parameter that never had a gradient",
    "a save at step 0",
    "two optimizers, one without state",
]


def local_part(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def build(case, wrapping, device):
    torch.manual_seed(0)
    model = Late().to(device, case.dtype)
    model.expert.requires_grad_(case.thaw_at is None)
    if wrapping == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
    elif wrapping == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif wrapping == "flat":
        model.expert = FullyShardedDataParallel(
            model.expert, device_id=device, use_orig_params=True
        )
        model = FullyShardedDataParallel(model, device_id=device, use_orig_params=True)
    torch.manual_seed(1 + (dist.get_rank() if wrapping != "whole" else 0))
    return model, case.optimizers(model)


def take_step(case, model, optimizers, step, device):
    if step in (case.thaw_at, case.freeze_at):  # Once, so that a resumed script never does it.
        model.expert.requires_grad_(step == case.thaw_at)
    batch = torch.randn(4, 8, device=device, dtype=case.dtype)
    loss = (model(batch, step >= case.expert_from) - batch).square().mean()
    loss.backward()
    for each in optimizers:
        each.step()
        each.zero_grad()
    return loss


def bits(model):
    return [local_part(each.detach()).float().tolist() for each in model.parameters()]


def unbroken(case, wrapping, device):
    model, optimizers = build(case, wrapping, device)
    for step in range(STEPS):
        take_step(case, model, optimizers, step, device)
    return bits(model)


def attempt(case, wrapping, device, directory, **options):
    """To the end, with a save at `case.stop`. Returns the first step and the weights."""
    model, optimizers = build(case, wrapping, device)
    updates = []
    for each in optimizers:
        each.register_step_post_hook(lambda *_: updates.append(1))
    options = {"save_every": None, "armed": True, **options}
    with trainkeep.start(directory, model, optimizers, **options) as session:
        first = session.step if session.resumed_from else None
        while session.step < STEPS:
            if session.step == case.stop and first is None:
                session.save()
            session.end_step(take_step(case, model, optimizers, session.step, device))
    assert len(updates) == (STEPS - (first or 0)) * len(optimizers), "a step too many"
    return first, bits(model)


def check(name, wrapping, device, directory, **options):
    """The save changes nothing, and the resume ends where the unbroken run does."""
    case, device = CASES[name], torch.device(device)
    expected = unbroken(case, wrapping, device)
    assert attempt(case, wrapping, device, directory, **options) == (None, expected), name
    assert attempt(case, wrapping, device, directory, **options) == (case.stop, expected), name
