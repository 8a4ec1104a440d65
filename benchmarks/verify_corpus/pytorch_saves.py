"""Train small models with each of torch's optimizers: python pytorch_saves.py DIRECTORY"""

import itertools
import sys
from functools import partial
from pathlib import Path

import loops
import torch
import transformers
from torch import nn, optim


def regression(shape):
    def loss(model):
        output = model(torch.randn(shape, dtype=next(model.parameters()).dtype))
        return ((output[0] if isinstance(output, tuple) else output) - 1).square().mean()

    return loss


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 4)
    )


def convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.PReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.utils.parametrizations.spectral_norm(nn.Linear(576, 2)))


def transformer(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=loops.TOKENS, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 16}
MODELS = {
    "mlp": (mlp, regression((4, 64))),
    "convolutions": (convolutions, regression((4, 3, 8, 8))),
    "lstm": (partial(nn.LSTM, 8, 32), regression((4, 2, 8))),
    "llama": (loops.llama, loops.language_loss),
    "gpt2": (partial(transformer, "gpt2", **SMALL), loops.language_loss),
    "mixtral": (partial(transformer, "mixtral", **EXPERTS), loops.language_loss),
}
AS_THEY_COME = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
OPTIMIZERS = {
    "adamw": partial(optim.AdamW, betas=(0.9, 0.95), fused=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adam_no_momentum": partial(optim.Adam, betas=(0.0, 0.9)),
    "adam_for_gans": partial(optim.Adam, betas=(0.5, 0.999)),
    "sgd": optim.SGD,
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "little_momentum": partial(optim.SGD, momentum=0.1),
    "rmsprop": partial(optim.RMSprop, centered=True, momentum=0.9),
    **{name.lower(): getattr(optim, name) for name in AS_THEY_COME},
}
FORMATS = ("zip", "dcp", "legacy", "files", "zip")

if __name__ == "__main__":
    for number, (model_name, name) in enumerate(itertools.product(MODELS, OPTIMIZERS)):
        torch.manual_seed(number)
        build, loss = MODELS[model_name]
        model = build().to(torch.bfloat16 if number % 7 == 3 else torch.float32)
        loops.train(
            Path(sys.argv[1], f"{model_name}_{name}"),
            model,
            OPTIMIZERS[name](model.parameters(), lr=3e-3),
            loss,
            kind=FORMATS[number % len(FORMATS)],
            accumulate=2 if number % 3 == 0 else 1,
        )
