"""One rank of the job: an ordinary DDP loop that can be told to go wrong."""

import ctypes
import os
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import trainkeep
from trainkeep.distributed.launch import node_name
from trainkeep.drill.mode import end_process
from trainkeep.examples.tiny_model import Progressions, TinyTransformer, weights_digest
from trainkeep_site.demo.game_day.controls import Controls

# Stands in for a real model's step, so that the ranks' times are not all noise.
_STEP_SECONDS = 0.05
_SLOWDOWN = 4
_SO_ATTACH_FILTER = 26
_BPF_RETURN = 0x06


def train(controls: Controls, checkpoints: str) -> None:
    rank, size = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
    is_supervised = "TRAINKEEP_ATTEMPT" in os.environ
    torch.set_num_threads(1)
    # The same as use_deterministic_algorithms(True), without its import of the compiler.
    torch.set_deterministic_debug_mode("error")
    meeting_place = controls.directory / f"rendezvous-{os.environ.get('TRAINKEEP_ATTEMPT')}"
    store = dist.FileStore(str(meeting_place), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    if rank == size - 1:
        controls.write("last-node", node_name())
    torch.manual_seed(0)
    # Looking for unused parameters stops DDP from regrouping its sums after a start's first step,
    # which would change their last bits.
    model = torch.nn.parallel.DistributedDataParallel(
        TinyTransformer(depth=1), find_unused_parameters=True
    )
    torch.manual_seed(rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    corpus = Progressions()
    sampler = StatefulDistributedSampler(corpus, size, rank, shuffle=True)
    with trainkeep.start(
        checkpoints,
        model,
        optimizer,
        loader=StatefulDataLoader(corpus, 8, sampler=sampler),
        save_every=20,
        armed=True,
        guards=trainkeep.Guards(check_every=5, replicas_every=5),
        heartbeat_seconds=1,
    ) as session:
        for batch in session.batches():
            while (fault := controls.fault_on(node_name())) == "pause":
                controls.write("paused", session.step)
                time.sleep(_STEP_SECONDS)
            if fault not in ("", "slow_node"):
                controls.write("fault", "")
            if is_supervised:
                time.sleep(_STEP_SECONDS * (_SLOWDOWN if fault == "slow_node" else 1))
            if fault == "kill_node":
                for process in (os.getppid(), os.getpid()):  # Its wrapper, and itself.
                    os.kill(process, signal.SIGKILL)
            if fault == "cut_link":
                _cut_links()
            loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if fault == "inject_sdc":
                _flip_a_bit(model)
            session.end_step(loss)
            if rank == 0:
                controls.write("step", session.step)
            if session.step >= controls.last_step:
                break
    if rank == 0:
        controls.write("digest", weights_digest(model))
    dist.destroy_process_group()


def _flip_a_bit(model: Any) -> None:
    """The lowest bit of one weight: far too small for the loss to show."""
    next(model.parameters()).data.view(torch.int32).view(-1)[0] ^= 1


def _cut_links() -> None:
    """Silence this process's own connections, which are to the other ranks."""
    for link in psutil.Process().net_connections("tcp"):
        if link.raddr:
            with socket.socket(fileno=os.dup(link.fd)) as connection:
                _drop_all(connection)


def _drop_all(connection: socket.socket) -> None:
    """As with a pulled cable, packets vanish and nobody is told."""
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
    connection.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


if __name__ == "__main__":
    train(Controls(Path(sys.argv[1])), sys.argv[2])
    # torch aborts a process that shuts down while one of gloo's threads is freeing a tensor.
    end_process(0)
