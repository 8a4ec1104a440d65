"""Ways for a training process to die at a chosen moment. Each is a `before` for the launcher."""

import os
import signal
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainkeep.checkpointing import commit


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _await_earlier_saves():
    """Returns a function that waits for them, so that a test knows which one must survive."""
    committers, make = [], commit.Committer.__init__

    def remember(self, *args, **kwargs):
        make(self, *args, **kwargs)
        committers.append(self)

    commit.Committer.__init__ = remember
    return lambda: [committer.wait() for committer in committers]


def kill_after_updates(count):
    left, wait = [count], _await_earlier_saves()

    def after_update(optimizer, *_):
        # Loading a sharded optimizer takes one empty step.
        left[0] -= any(group["lr"] for group in optimizer.param_groups)
        if not left[0]:
            wait()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            _die()

    register_optimizer_step_post_hook(after_update)


def kill_in_save(marker, count):
    """Die with half of a file written, the `count`-th time that `marker` is in its name or keys."""
    save, left, wait = torch.save, [count], _await_earlier_saves()

    def cut_short(content, target, *args, **kwargs):
        save(content, target, *args, **kwargs)
        left[0] -= marker in str(target) or (isinstance(content, dict) and marker in content)
        if not left[0]:
            if isinstance(target, str | Path):
                os.truncate(target, Path(target).stat().st_size // 2)
            wait()
            _die()

    torch.save = cut_short


def kill_in_shard_write(count):
    """Die while DCP writes: this rank's shard is there, and `.metadata` is not."""
    from torch.distributed.checkpoint.filesystem import FileSystemWriter

    write, left = FileSystemWriter.write_data, [count]

    def cut_short(self, *args):
        written = write(self, *args)
        left[0] -= 1
        if not left[0]:
            _die()
        return written

    FileSystemWriter.write_data = cut_short


def kill_before_registering(count):
    """Die between the rename and the spooling of the registration."""
    register, left = commit.register, [count]

    def cut_short(*args):
        left[0] -= 1
        if not left[0]:
            _die()
        register(*args)

    commit.register = cut_short


def kill_while_hashing():
    commit.hash_files = lambda *_, **__: _die() if not torch.distributed.get_rank() else []
