"""The job: one DDP loop, with each way's own means to save, resume and report progress."""

import contextlib
import hashlib
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # DDP imports it, slowly: here that happens while the collector is off.
import torch.distributed as dist

from benchmarks.recovery_parts import journal
from benchmarks.recovery_parts.schedule import SAVE_EVERY, TIMEOUT

CHECKPOINTS = Path("checkpoints")
NODE = os.environ["SLURMD_NODENAME"]
ECC_ERROR = "CUDA error: uncorrectable ECC error encountered"
SLOWDOWN = 3
LONG_PHASE_SECONDS = 1.5 * TIMEOUT
LONG_PHASE_EVERY = 200


class LoadTheLatest(contextlib.AbstractContextManager):
    """Rank 0 saves atomically, and a start loads the newest checkpoint."""

    def __init__(self, model, optimizer, args):
        self.parts, self.step = {"model.pt": model.module, "optimizer.pt": optimizer}, 0
        if latest := max(CHECKPOINTS.glob("step-*"), default=None):
            try:
                for name, part in self.parts.items():
                    part.load_state_dict(torch.load(latest / name))
            except Exception:
                journal.write("load_failed", rank=dist.get_rank())
                raise
            self.step = int(latest.name.removeprefix("step-"))

    def end_step(self, loss):
        self.step += 1
        if self.step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            staging = CHECKPOINTS / "staging"
            staging.mkdir(exist_ok=True)
            for name, part in self.parts.items():
                torch.save(part.state_dict(), staging / name)
            staging.rename(CHECKPOINTS / f"step-{self.step:08d}")

    def __exit__(self, *exception):
        pass


class WithCollectiveTimeout(LoadTheLatest):
    """Plain torchrun sees a hang only when a collective times out."""

    def end_step(self, loss):
        super().end_step(loss)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))


class WithHeartbeats(LoadTheLatest):
    def __init__(self, model, optimizer, args):
        from nvidia_resiliency_ext import fault_tolerance

        self.library, self.monitor = fault_tolerance, fault_tolerance.RankMonitorClient()
        self.monitor.init_workload_monitoring()
        super().__init__(model, optimizer, args)

    def end_step(self, loss):
        super().end_step(loss)
        self.monitor.send_heartbeat()

    def __exit__(self, kind, error, trace):
        # This stands in for ft_launcher's own check of the GPUs, which needs real ones.
        if ECC_ERROR in str(error):
            exclude = self.library.WorkloadAction.ExcludeThisNode
            request = self.library.WorkloadControlRequest(exclude, ECC_ERROR)
            self.monitor.send_workload_control_request(request)
        elif error is None:
            self.monitor.shutdown_workload_monitoring()


class SlowToSave:
    """State that takes longer than the hang timeout to write, at every tenth save."""

    def __init__(self):
        self.saves = 0

    def state_dict(self):
        self.saves += 1
        if self.saves % (LONG_PHASE_EVERY // SAVE_EVERY) == 5:
            journal.write("long_save", rank=dist.get_rank())
            time.sleep(LONG_PHASE_SECONDS)
        return {"saves": self.saves}

    def load_state_dict(self, state):
        self.saves = state["saves"]


def with_trainkeep(model, optimizer, args):
    import trainkeep

    return trainkeep.start(
        CHECKPOINTS,
        model,
        optimizer,
        extra={"slow": SlowToSave()} if args.long_phases else None,
        save_every=SAVE_EVERY,
        armed=True,
        guards=trainkeep.Guards(check_every=5, replicas_every=5),
        heartbeat_seconds=1,
    )


SESSIONS = {
    "uninterrupted": LoadTheLatest,
    "requeue": WithCollectiveTimeout,
    "ft_launcher": WithHeartbeats,
    "trainkeep": with_trainkeep,
}


def run(args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
    # Looking for unused parameters stops DDP from regrouping its sums after a start's first step,
    # which would change their last bits.
    model = torch.nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with SESSIONS[args.way](model, optimizer, args) as session:
        journal.write("ready", rank=rank, node=NODE, step=session.step)
        while session.step < int(Path("last-step").read_text()):
            began = journal.now()
            loss = take_step(model, optimizer, session.step * dist.get_world_size() + rank, args)
            session.end_step(loss)
            if rank == 0:
                journal.write("step", step=session.step, began=began)
            if args.long_phases and session.step % LONG_PHASE_EVERY == 0:
                evaluate(session, rank)
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    journal.write("finished", rank=rank, digest=hashlib.sha256(weights).hexdigest())
    dist.destroy_process_group()


def take_step(model, optimizer, seed, args):
    fault = fault_of_this_node()
    if fault == "hardware_crash":
        raise RuntimeError(ECC_ERROR)
    while fault == "hung_rank":
        time.sleep(60)
    time.sleep(args.pace * (SLOWDOWN if fault == "slow_node" else 1))
    inputs, noise = torch.randn(2, 32, 16, generator=torch.Generator().manual_seed(seed))
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.roll(1, 1).sin() + 0.1 * noise)
    if fault == "nan":
        loss = loss * float("nan")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if fault == "flipped_bit":
        next(model.parameters()).data.view(torch.int32)[0, 0] ^= 1 << 20
    return loss


def fault_of_this_node():
    """A fault of the node stays until the benchmark repairs it. The others strike once."""
    path = Path("faults", NODE)
    try:
        fault = path.read_text()
    except FileNotFoundError:
        return None
    if fault not in ("hardware_crash", "slow_node"):
        path.unlink()
    return fault


def evaluate(session, rank):
    """Rank 0 works, and the others wait for it in a collective, as they would in a hang."""
    with session.evaluating():
        if rank == 0:
            journal.write("long_evaluation", rank=rank)
            time.sleep(LONG_PHASE_SECONDS)
        dist.barrier()
