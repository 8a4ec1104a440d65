"""torchtitan's own trainer on one CPU rank, with stand-ins for what it asks of a GPU.

FAULT is `kill:STEP` or `nan:STEP`, and strikes before that step.
"""

import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.distributed.checkpoint

from trainkeep.examples.tiny_model import weights_digest

WORDS = [f"w{index}" for index in range(62)]


def write_corpus(root):
    """The flags for a tiny model, and for a tokenizer and a dataset that this writes."""
    import tokenizers

    (root / "corpus").mkdir()
    rows = (" ".join(WORDS[start % 7 :: start % 5 + 1]) for start in range(300))
    (root / "corpus/train.txt").write_text("\n".join(rows))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, WORDS[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "tokenizer.json"))
    return [
        *("--model.name=llama3", "--model.flavor=tiny", f"--model.hf_assets_path={root}"),
        *("--training.dataset=c4_test", f"--training.dataset_path={root}/corpus"),
        *("--training.seq_len=16", "--training.local_batch_size=2", "--debug.seed=0"),
        *("--lr_scheduler.warmup_steps=2", "--training.mixed_precision_param=float32"),
        f"--job.dump_folder={root}/outputs",
    ]


def stand_in_for_a_gpu():
    sys.modules["torchtitan.models.moe.kernels"] = MagicMock()
    device = MagicMock()
    device.get_device_name.return_value, device.memory_stats.return_value = "cpu", {}
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    with patch.multiple(
        "torch._utils",
        _get_available_device_type=lambda: "cpu",
        _get_device_module=lambda _: device,
    ):
        import torchtitan.tools.utils  # noqa: F401
    from torchtitan.distributed import utils as distributed

    distributed.set_pg_timeouts = lambda **_: None
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1", HF_HUB_OFFLINE="1")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def main():
    stand_in_for_a_gpu()
    from torchtitan import train
    from torchtitan.models import llama3

    llama3.llama3_args["tiny"] = llama3.TransformerModelArgs(
        dim=16, n_layers=1, n_heads=2, vocab_size=64, multiple_of=16
    )
    train.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)
    fault, _, at = os.environ.get("FAULT", "").partition(":")

    class Trainer(train.Trainer):
        def train_step(self, batches):
            if str(self.step) == at and fault == "kill":
                signal.raise_signal(signal.SIGKILL)
            if str(self.step) == at and fault == "nan":
                next(self.model_parts[0].parameters()).data.fill_(float("nan"))
            super().train_step(batches)
            if log := os.environ.get("RELAYED_TO"):
                self.keep_pace_with(Path(log))

        def keep_pace_with(self, log):
            """As a real step would, take longer than a line takes to reach the wrapper."""
            while self.metrics_processor.should_log(self.step):
                if f"step: {self.step:2} " in log.read_text():
                    return
                time.sleep(0.01)

        def close(self):
            print("final weights", weights_digest(self.model_parts[0]))
            super().close()

    if "UNBROKEN_TOO" in os.environ:  # Here, since another process would import it all again.
        own_flags = sys.argv[1 : sys.argv.index("--checkpoint.enable")]
        unbroken = Trainer(train.ConfigManager().parse_args(own_flags))
        unbroken.metrics_processor.should_log = lambda _: False
        unbroken.train()
        unbroken.close()
    train.main(Trainer)


if __name__ == "__main__":
    main()
