"""Small loops under Accelerate and DeepSpeed, many of which can run in one job's processes."""

import hashlib
import os
import signal
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import trainkeep

MICRO_BATCHES = 2
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}  # By default, gigabytes.


@dataclass(frozen=True)
class Case:
    stage: int | None = None  # Of ZeRO. None is without DeepSpeed.
    precision: str = "fp32"
    is_prepared: bool = False  # By Accelerate.
    has_experts: bool = False
    is_offloaded: bool = False
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


class Net(nn.Module):
    """Odd sizes make ZeRO pad. It has a frozen layer, dropout and running statistics."""

    def __init__(self, has_experts=False):
        super().__init__()
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.first, self.last = nn.Linear(5, 15), nn.Linear(15, 1)
        self.norm = nn.BatchNorm1d(15, affine=False)
        self.experts = None
        if has_experts:
            from deepspeed.moe.layer import MoE

            self.experts = MoE(15, nn.Linear(15, 15), 2, ep_size=2, min_capacity=4, use_rts=False)

    def forward(self, batch):
        hidden = self.first(self.frozen(batch.to(self.first.weight.dtype)))
        hidden = self.norm(hidden.to(self.norm.running_mean.dtype)).to(hidden.dtype)
        hidden = nn.functional.dropout(hidden, 0.2).tanh()
        hidden = self.experts(hidden)[0] if self.experts else hidden
        return (self.last(hidden).float().squeeze(1) - batch.sum(1)).square().mean() + 0.5


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    # It refuses fp16 on a CPU that has no instructions for it, where torch computes it even so.
    cpu = deepspeed.get_accelerator()
    cpu.is_fp16_supported = lambda: True
    cpu.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    return deepspeed


class Loop:
    def __init__(self, case, *, groups=lambda matrices, vectors: [matrices, vectors], seed=0):
        self.case, self.accelerator = case, None
        if case.stage is not None:
            _import_deepspeed().init_distributed("gloo")
        torch.manual_seed(seed)
        self.net = net = Net(case.has_experts)
        trained = [each for each in net.parameters() if each.requires_grad]
        kinds = [[each for each in trained if each.dim() == dims] for dims in (2, 1)]
        groups = [{"params": each, "name": str(at)} for at, each in enumerate(groups(*kinds))]
        if case.has_experts:
            from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

            groups = split_params_into_different_moe_groups_for_optimizer(groups)
        optimizer = torch.optim.AdamW(groups, lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        # Five micro-batches an epoch on two ranks, which is no whole number of steps.
        data = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
        wrap = self._prepare if case.is_prepared else self._initialize
        self.model, self.optimizer, self.scheduler, self.loader = wrap(optimizer, scheduler, data)
        torch.manual_seed(seed + 1 + _rank())

    def start(self, directory, **options):
        parts = (self.model, self.optimizer, self.scheduler, self.loader)
        return trainkeep.start(directory, *parts, **self.case.options | options)

    def train(self, session, steps, spoil=lambda step, loss: loss):
        for batch in session.batches(steps=steps):
            session.end_step(self.learn(batch, lambda loss: spoil(session.step + 1, loss)))

    def train_alone(self, steps):
        """Without trainkeep."""
        for epoch in range(steps):
            (self.loader if self.accelerator else self.loader.data_sampler).set_epoch(epoch)
            for batch in self.loader:
                self.learn(batch)
                if self.accelerator:
                    steps -= self.accelerator.sync_gradients
                else:
                    steps -= self.model.micro_steps % MICRO_BATCHES == 0
                if not steps:
                    return

    def learn(self, batch, spoil=lambda loss: loss):
        if not self.accelerator:
            loss = spoil(self.model(batch))
            self.model.backward(loss)
            self.model.step()
            return loss
        with self.accelerator.accumulate(self.model):
            loss = spoil(self.model(batch))
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return loss

    def digest(self):
        """Of this rank's weights and statistics, the learning rate and the loss scale."""
        tensors = [getattr(each, "ds_tensor", each) for each in self.net.parameters()]
        values = [each.tolist() for each in (*tensors, *self.net.buffers())]
        rate = self.optimizer.param_groups[0]["lr"]
        return hashlib.sha256(repr((values, rate, self.loss_scale())).encode()).hexdigest()

    def loss_scale(self):
        if self.case.precision != "fp16":
            return None
        if self.case.stage is None:
            return self.accelerator.scaler.get_scale()
        return self.model._get_optimizer_loss_scale()

    def _config(self):
        precisions = {
            "fp32": {},
            # It overflows at first, and again whenever the scale has grown.
            "fp16": {"fp16": {"enabled": True, "initial_scale_power": 15, "loss_scale_window": 2}},
            "bf16": {"bf16": {"enabled": True}},
        }
        offload = {"offload_optimizer": {"device": "cpu"}} if self.case.is_offloaded else {}
        return {
            "zero_force_ds_cpu_optimizer": False,  # That one would be compiled first.
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": MICRO_BATCHES,
            "gradient_clipping": 1.0,
            "zero_optimization": {
                "stage": self.case.stage,
                "stage3_param_persistence_threshold": 15,  # Matrices are freed, and vectors stay.
                **BUCKETS,
                **offload,
            },
            **precisions[self.case.precision],
            **self.case.config,
        }

    def _initialize(self, optimizer, scheduler, data):
        engine, optimizer, loader, scheduler = _import_deepspeed().initialize(
            model=self.net,
            optimizer=optimizer,
            lr_scheduler=scheduler,
            training_data=torch.utils.data.Subset(data, range(len(data))),
            config=self._config(),
        )
        loader.num_local_io_workers = 0
        return engine, optimizer, scheduler, loader

    def _prepare(self, optimizer, scheduler, data):
        from accelerate import Accelerator, DeepSpeedPlugin
        from accelerate.state import AcceleratorState, GradientState

        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        how = {"cpu": True}
        if self.case.stage is not None:
            how = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=self._config())}
        self.accelerator = Accelerator(gradient_accumulation_steps=MICRO_BATCHES, **how)
        if self.case.precision == "fp16" and self.case.stage is None:
            # Accelerate makes one only on a GPU.
            self.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, growth_interval=2)
        loader = torch.utils.data.DataLoader(data, batch_size=4)
        return self.accelerator.prepare(self.net, optimizer, scheduler, loader)


def train_a_pipeline(directory, seed, steps):
    """Each of two ranks has half of the layers. Returns the first step and the last weights."""
    deepspeed = _import_deepspeed()
    deepspeed.init_distributed("gloo")
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 1)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "steps_per_print": 100,
        "zero_optimization": {"stage": 1, **BUCKETS},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    data = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
    loader = StatefulDataLoader(torch.utils.data.TensorDataset(data, data.sum(1, True)), 4)
    with trainkeep.start(directory, engine, loader=loader, run="pipeline", save_every=2) as session:
        first_step, batches = session.step, session.batches()
        while session.step < steps:
            session.end_step(engine.train_batch(batches))
    return first_step, [each.tolist() for each in model.parameters()]


def say(*words):
    print("said:", _rank(), *words)


def heard(job):
    """What each rank said, by rank and by its first word."""
    lines = (line.split(" ", 3) for line in job.output.splitlines() if line.startswith("said:"))
    return {(int(rank), topic): rest for _, rank, topic, rest in lines}


def train_until_killed(cases, directory, prefix):
    """Take each case to step 12 without trainkeep, and then to step 11 with it."""
    for name, case in cases.items():
        alone = Loop(case)
        alone.train_alone(12)
        say(name, alone.digest())
        say(f"{name}-skipped", 12 - int(next(iter(alone.optimizer.state.values()))["step"]))
        loop = Loop(case)
        session = loop.start(directory / name, run=f"{prefix}-{name}", save_every=4, armed=True)
        loop.train(session, 11)  # The witness of step 8 is then whole.
        session._job.saver.wait()  # So that the test knows which checkpoint survives.
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(cases, directory, prefix):
    for name, case in cases.items():
        loop = Loop(case, seed=7)
        with loop.start(directory / name, run=f"{prefix}-{name}", save_every=4, armed=True) as one:
            say(f"{name}-from", one.step)
            loop.train(one, 12)
        say(name, loop.digest())
