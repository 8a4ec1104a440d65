"""What the scripts that train with plain PyTorch share."""

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

SAVES = (0, 2, 40, 80, 200)
TOKENS = 128


def llama():
    sizes = {"vocab_size": TOKENS, "hidden_size": 64, "intermediate_size": 128}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2))


def language_loss(model):
    tokens = torch.randint(TOKENS // 2, (2, 12))  # Half of the vocabulary is never seen.
    return model(input_ids=tokens, labels=tokens).loss


def save(state, directory, kind="zip"):
    directory.mkdir(parents=True)
    if kind == "dcp":
        dcp.save(state, checkpoint_id=directory, no_dist=True)
    elif kind == "files":
        weights = {name: value.clone().contiguous() for name, value in state.pop("model").items()}
        save_file(weights, directory / "model.safetensors")
        torch.save(state, directory / "optimizer.pt")
    else:
        torch.save(state, directory / "state.pt", _use_new_zipfile_serialization=kind == "zip")


def train(directory, model, optimizer, loss, *, kind="zip", accumulate=1, saves=SAVES):
    """Save at each of `saves`, with a rate that warms up from zero and decays to it."""
    last = saves[-1] // accumulate
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 5, 1 - n / last))
    for step in range(saves[-1] + 1):
        if step:
            loss(model).backward()
        if step and step % accumulate == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if step in saves:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            state = {name: part.state_dict() for name, part in parts.items()}
            save(state | {"step": step}, directory / f"step-{step}", kind)
