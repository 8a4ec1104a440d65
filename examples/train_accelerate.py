"""Train a small transformer with Accelerate. Kill it and start it again: it ends the same.

python examples/train_accelerate.py --output-dir checkpoints
accelerate launch --num_processes 2 examples/train_accelerate.py --output-dir checkpoints
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

import trainkeep
from trainkeep.examples.tiny_model import (
    Progressions,
    TinyTransformer,
    warm_up_then_decay,
    weights_digest,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
    set_seed(0, device_specific=True)
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    loader = torch.utils.data.DataLoader(Progressions(), batch_size=16, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    with trainkeep.start(
        args.output_dir, model, optimizer, scheduler, loader, save_every=args.save_every
    ) as session:
        accelerator.print(f"starting at step {session.step}")
        for batch in session.batches(steps=args.steps):
            with accelerator.accumulate(model):
                loss, grad_norm = model(batch), None
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    grad_norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            session.end_step(loss, grad_norm=grad_norm)

    accelerator.print(f"final weights sha256:{weights_digest(model)}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
