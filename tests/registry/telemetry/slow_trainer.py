"""A data-parallel job whose rank 1 takes half as long again for each step, and then hangs."""

import sys
import time

import torch
import torch.distributed as dist

import trainkeep

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with trainkeep.start(sys.argv[1], model, optimizer, heartbeat_seconds=1) as session:
    for _ in range(80):
        time.sleep(0.15 if dist.get_rank() == 1 else 0.1)
        loss = model(torch.ones(2, 4)).square().mean() + 1
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        session.end_step(loss)
    print("hanging", flush=True)
    time.sleep(600)
