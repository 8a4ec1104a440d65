"""A program written against release 2.0. Every later release must run it, so never edit it.

python client_script.py DIRECTORY STEPS
"""

import json
import os
import sys
import tempfile
import time
import urllib.request

import torch
from torch.utils.data import DataLoader

import trainkeep
from trainkeep.api.aliases import AliasUndecided
from trainkeep.diagnose import diagnose
from trainkeep.reliability import daly_interval
from trainkeep.verify import verify_checkpoint


def api(route, body=None, method=None):
    request = urllib.request.Request(
        f"{os.environ['TRAINKEEP_URL']}/api/v1/{route}",
        body and json.dumps(body).encode(),
        {
            "Authorization": f"Bearer {os.environ['TRAINKEEP_TOKEN']}",
            "Content-Type": "application/json",
        },
        method=method,
    )
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)


def resolve_once_verified(alias):
    for _ in range(600):
        try:
            return trainkeep.resolve(alias)
        except AliasUndecided:
            time.sleep(0.2)
    raise TimeoutError(alias)


run, directory, steps = os.environ["TRAINKEEP_RUN"], sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
dataset = torch.randn(64, 8)
sampler = trainkeep.GlobalBatchSampler(dataset, 4, micro_batch_size=4, seed=1)
loader = DataLoader(dataset, batch_sampler=sampler)

with trainkeep.start(
    directory, model, optimizer, scheduler, loader, save_every=4, data_version="first"
) as session:
    first_step = session.step
    for batch in session.batches(steps=steps):
        loss = model(batch).square().mean() * sampler.loss_weight
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        session.end_step(loss)
        if session.step % 4 == 0:
            session.record_metrics({"accuracy": session.step / 100})

log = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."
incident = api("incidents/", {"title": "显卡 lost", "nodes": ["gpu[01-02]"], "log": log})
newest = api(f"checkpoints/?run={run}&ordering=-metrics.accuracy")["results"][0]
api(f"runs/{run}/aliases/release/", {"checkpoint": newest["id"]}, "PUT")
release = resolve_once_verified(f"{run}@release")
with tempfile.TemporaryDirectory() as pulled:
    trainkeep.pull(f"{run}@release", pulled)
    status = verify_checkpoint(pulled).status
summary = {
    "first_step": first_step,
    "newest_step": release.step,
    "status": status,
    "causes": [incident["cause"], diagnose(log).cause],
    "interval": round(daly_interval(60, 28_440)),
}
print(json.dumps(summary))
