"""Train an adapter by each of PEFT's methods that fits: python peft_saves.py DIRECTORY"""

import sys
from pathlib import Path

import loops
import peft
import torch

LAYERS = {"target_modules": ["q_proj", "v_proj"]}
ATTEMPTS = [
    *(
        LAYERS | extra
        for extra in (
            {}, {"r": 4}, {"oft_block_size": 4}, {"block_size": 4}, {"n_frequency": 16},
            {"total_step": 100}, {"vector_length": 16}, {"feedforward_modules": []},
        )
    ),
    {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4, "encoder_hidden_size": 16},
    {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4},
    {"token_indices": [1, 2]},
    {},
]  # fmt: skip
LORA_VARIANTS = {
    "dora": {"use_dora": True},
    "ranks": {"rank_pattern": {"q_proj": 3}},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]},
}


def adapted(config_class, attempts):
    """With the first settings that the method accepts."""
    for settings in attempts:
        try:
            model = peft.get_peft_model(loops.llama(), config_class(**settings))
            loops.language_loss(model).backward()
        except Exception:
            continue
        return model
    return None


def train(directory, model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    for step in range(41):
        if step in (0, 2, 40):
            model.save_pretrained(directory / f"step-{step}")
            state = {"optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, directory / f"step-{step}" / "state.pt")
        optimizer.zero_grad()
        loops.language_loss(model).backward()
        optimizer.step()


if __name__ == "__main__":
    methods = {kind.value: (c, ATTEMPTS) for kind, c in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    methods |= {name: (peft.LoraConfig, [LAYERS | more]) for name, more in LORA_VARIANTS.items()}
    for name, method in methods.items():
        torch.manual_seed(0)
        if model := adapted(*method):
            train(Path(sys.argv[1], name.lower()), model)
        else:
            print(f"{name} does not fit", file=sys.stderr)
