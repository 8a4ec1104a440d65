"""A loop that saves and loads with megatron-core, and has Megatron-LM's flags, folders and lines.

Megatron-LM's own loop is not in that package, and needs a GPU.
"""

import argparse
import multiprocessing
import signal
from pathlib import Path

import torch

from trainkeep.examples.tiny_model import weights_digest


def line(step, loss, norm=1.0, *, scale=1.0, skipped=0, nans=0, milliseconds=812.5):
    """As `training_log` writes it, which leaves out a loss that is NaN."""
    return (
        f" [2026-08-22 15:22:22.123456] iteration {step:8d}/{100_000:8d} |"
        f" consumed samples: {step * 8:12d} | elapsed time per iteration (ms): {milliseconds:.1f} |"
        f" learning rate: {1e-4:.6E} | global batch size: {8:5d} |"
        + (f" lm loss: {loss:.6E} |" if loss >= 0 else "")
        + f" loss scale: {scale:.1f} | grad norm: {norm:.3f} |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |"
    )


def main():
    parser = argparse.ArgumentParser()
    for flag, kind in {"save": Path, "load": Path, "ckpt-step": int, "kill-at": int}.items():
        parser.add_argument(f"--{flag}", type=kind)
    parser.add_argument("--exit-on-missing-checkpoint", action="store_true")
    args = parser.parse_args()
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    # In place of a queue in a spawned process, which would import torch once more.
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    def state(model, step):
        weight = ShardedTensor.from_rank_offsets("decoder.linear_fc1.weight", model.weight.data)
        return {"iteration": step, "model": {"weight": weight}}

    def train(load=None, save=None):
        torch.manual_seed(0)
        model, first = torch.nn.Linear(8, 8, bias=False), 0
        if load:
            loaded = dist_checkpointing.load(state(model, 0), f"{load}/iter_{args.ckpt_step:07d}")
            model.load_state_dict(loaded["model"])
            first = loaded["iteration"]
        for step in range(first + 1, 10):
            if step == args.kill_at:
                for helper in multiprocessing.active_children():
                    helper.kill()
                signal.raise_signal(signal.SIGKILL)
            loss = model(torch.arange(8.0).add(step).sin()).square().mean()
            [gradient] = torch.autograd.grad(loss, model.weight)
            model.weight.data -= 0.1 * gradient
            if save:
                print(line(step, loss.item(), gradient.norm().item()))
            if save and step % 5 == 0:
                (folder := save / f"iter_{step:07d}").mkdir(parents=True)
                dist_checkpointing.save(state(model, step), str(folder))
                (save / "latest_checkpointed_iteration.txt").write_text(str(step))
        return weights_digest(model)

    print("resumed", train(args.load, args.save), "straight", train())


if __name__ == "__main__":
    main()
