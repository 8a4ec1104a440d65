"""A script that saves in a format of its own, and whose `load` can forget any one part."""

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep
from trainkeep.distributed.sharding import unwrap
from trainkeep.examples.tiny_model import weights_digest

DATA = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))


class Trainer:
    def __init__(
        self, seed=0, *, forget=None, after_load=None, loader=None, dropout=0.2, reseeds=False
    ):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(4, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1)
        self.model = torch.nn.Sequential(*layers)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        if dist.is_initialized():
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loader = StatefulDataLoader(DATA, 4) if loader is None else loader
        self._forget, self._after_load, self._reseeds = forget, after_load, reseeds

    def start(self, directory, **options):
        parts = self.model, self.optimizer, self.scheduler, self.loader
        return trainkeep.start(directory, *parts, load=self._load, **options)

    def run(self, directory, steps, *, save_every=5, **options):
        with self.start(directory, **options) as session:
            self.take_steps(session, steps, directory, save_every)
        self.digest = weights_digest(self.model)
        return self

    def take_steps(self, session, steps, directory=None, save_every=None):
        for batch in session.batches(steps=steps):
            if self._reseeds:
                torch.manual_seed(1000 + session.step)
            loss = (self.model(batch).squeeze(1) - batch.sum(1)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            session.end_step(loss)
            if save_every and session.step % save_every == 0:
                self._save(session, directory / f"step-{session.step}")

    def _holders(self):
        holders = {
            "weights": unwrap(self.model),
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }
        return holders | ({"data": self.loader} if hasattr(self.loader, "state_dict") else {})

    def _save(self, session, path):
        state = {part: holder.state_dict() for part, holder in self._holders().items()}
        path.mkdir(parents=True, exist_ok=True)
        state |= {"rng": torch.get_rng_state(), "step": session.step}
        torch.save(state, path / f"part-{self.rank}.pt")
        try:
            session.register(path).wait()
        except trainkeep.StateMismatch:
            (path / f"part-{self.rank}.pt").unlink()
            if dist.is_initialized():
                dist.barrier()
            if self.rank == 0:
                path.rmdir()
            raise

    def _load(self, path):
        state = torch.load(path / f"part-{self.rank}.pt")
        for part, holder in self._holders().items():
            if part != self._forget:
                holder.load_state_dict(state[part])
        if "data" in state:
            self.loader.state_dict()  # It makes its iterator now, which draws a seed.
        if self._forget != "rng":
            torch.set_rng_state(state["rng"])
        if self._after_load:
            self._after_load(self)
        return 0 if self._forget == "step" else state["step"]
