"""The fork server, which saves each child seconds of imports.

Python has only one, and it keeps the modules that it started with, so this is the only list.
"""

import multiprocessing

_PRELOADED = [
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torchdata.stateful_dataloader",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "deepspeed",  # Accelerate imports it wherever it is installed.
    "lightning",
    "pytest",
    "trainkeep.verify",
    "trainkeep.training.session",
    "torch.utils.serialization",
    "trainkeep.drill.recorder",
    "trainkeep.examples.tiny_model",
]

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([*_PRELOADED, "tests.support.frozen"])
