"""Train with bitsandbytes and with torchao: python quantised_saves.py DIRECTORY"""

import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchao's optimizers would need a compiler.

import bitsandbytes as bnb
import loops
import torch
import torchao.optim
from torch import nn
from torchao import quantization

SAVES = (0, 2, 40, 80)
OPTIMIZERS = {
    "bnb_adamw_8bit": bnb.optim.AdamW8bit,
    "bnb_adam_32bit": bnb.optim.Adam32bit,
    "bnb_lion_8bit": bnb.optim.Lion8bit,
    "ao_adamw_8bit": torchao.optim.AdamW8bit,
    "ao_adamw_4bit": torchao.optim.AdamW4bit,
    "ao_adamw_fp8": torchao.optim.AdamWFp8,
}
WEIGHTS = {
    "ao_int8": quantization.Int8WeightOnlyConfig(),
    "ao_int8_activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "ao_fp8": quantization.Float8WeightOnlyConfig(),
    "ao_intx": quantization.IntxWeightOnlyConfig(),
}


def with_head(directory, frozen):
    """Train a layer on top of one that is quantised."""
    model = nn.Sequential(frozen.requires_grad_(False), nn.Linear(256, 8))

    def loss(model):
        with torch.no_grad():
            features = model[0](torch.randn(4, 256)).float()
        return (model[1](features) - 1).square().mean()

    loops.train(directory, model, torch.optim.AdamW(model[1].parameters()), loss, saves=SAVES)


def main(root):
    torch.manual_seed(0)
    for name, optimizer in OPTIMIZERS.items():
        model = loops.llama()
        stepper = optimizer(model.parameters(), lr=1e-3)
        loops.train(root / name, model, stepper, loops.language_loss, saves=SAVES)
    for kind in ("nf4", "fp4"):
        for storage in ("uint8", "bfloat16", "float16", "float32"):
            packed = getattr(torch, storage)
            layer = bnb.nn.Linear4bit(256, 256, quant_type=kind, quant_storage=packed)
            with_head(root / f"bnb_{kind}_in_{storage}", layer.to("cpu"))
    with_head(root / "bnb_int8", bnb.nn.Linear8bitLt(256, 256, has_fp16_weights=False).to("cpu"))
    for name, config in WEIGHTS.items():
        layer = nn.Sequential(nn.Linear(256, 256))
        quantization.quantize_(layer, config)
        with_head(root / name, layer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
