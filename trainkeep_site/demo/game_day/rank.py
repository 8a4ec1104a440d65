"""One rank of the job: an ordinary DDP loop that can be told to go wrong."""

import ctypes
import os
import socket
import struct
import sys
import time
from typing import Any

import psutil
import torch
import torch._dynamo  # The optimizer imports it, slowly: here the fork server does so once.
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import trainkeep
from trainkeep.examples.tiny_model import Progressions, TinyTransformer, weights_digest
from trainkeep_site.demo.game_day.job import Controls

_SLOWDOWN = 4
_SO_ATTACH_FILTER = 26
_BPF_RETURN = 0x06


def train(rank: int, size: int, controls: Controls, environment: dict[str, str]) -> None:
    log = os.open(controls.directory / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    store = dist.FileStore(str(controls.rendezvous), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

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
        controls.checkpoints,
        model,
        optimizer,
        loader=StatefulDataLoader(corpus, 8, sampler=sampler),
        save_every=20,
        armed=True,
        guards=trainkeep.Guards(check_every=5, replicas_every=5),
        heartbeat_seconds=1,
    ) as session:
        for batch in session.batches():
            fault = controls.fault_of(rank)
            time.sleep(controls.pause * (_SLOWDOWN if fault == "slow_node" else 1))
            if fault == "cut_link":
                _cut_links(controls.ranks())
            loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if fault == "inject_sdc":
                _flip_a_bit(model)
                controls.clear_fault()
            session.end_step(loss)
            if rank == 0:
                controls.step.value = session.step
            if session.step >= controls.last_step.value:
                break
    if rank == 0:
        controls.digest_file.write_text(weights_digest(model))
    dist.destroy_process_group()


def _flip_a_bit(model: Any) -> None:
    """The lowest bit of one weight: far too small for the loss to show."""
    next(model.parameters()).data.view(torch.int32).view(-1)[0] ^= 1


def _cut_links(siblings: list[int]) -> None:
    """Silence this process's own connections to the other ranks. Nothing else is touched."""
    theirs = {
        (link.laddr, link.raddr)
        for pid in siblings
        if pid != os.getpid()
        for link in psutil.Process(pid).net_connections("tcp")
    }
    for link in psutil.Process().net_connections("tcp"):
        if link.raddr and (link.raddr, link.laddr) in theirs:
            with socket.socket(fileno=os.dup(link.fd)) as connection:
                _drop_all(connection)


def _drop_all(connection: socket.socket) -> None:
    """As with a pulled cable, packets vanish and nobody is told. Elsewhere than Linux, hang up."""
    if sys.platform != "linux":
        connection.shutdown(socket.SHUT_RDWR)
        return
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
    connection.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
