"""Real Transformers models, stopped and resumed."""

import signal
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainkeep
from tests.support.waiting import wait_until
from trainkeep.examples.tiny_model import weights_digest

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.1}
TOKENS = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options))


def qwen3_moe():
    """With more than ten experts, whose names do not sort as their numbers do."""
    experts = {"moe_intermediate_size": 8, "num_experts": 12, "num_experts_per_tok": 2}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **experts))


def mixtral_in_shards():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3, tie_word_embeddings=True)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained = partial(model.save_pretrained, max_shard_size=3000)
    return model


def lora_on_experts():
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts)
    return peft.get_peft_model(qwen3_moe(), config)


class Stop(transformers.TrainerCallback):
    """Ends the process in the middle of a step, or has it preempted there."""

    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_pre_optimizer_step(self, args, state, control, **given):
        if state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            self.how(self.keep)


def crash(keep):
    raise ZeroDivisionError


def kill(keep):
    keep._job.saver.wait()
    signal.raise_signal(signal.SIGKILL)


def preempt(keep):
    manager = keep._on_sigterm._manager
    manager.kill_wait = 0
    signal.raise_signal(signal.SIGTERM)
    wait_until(lambda: manager.is_checkpoint_requested)


def train(
    directory, make, stop=None, steps=8, asks=True, options=None, first=(), data=DATA, **settings
):
    torch.manual_seed(0)
    settings = {"save_steps": 4, "per_device_train_batch_size": 2, **settings}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        str(directory), max_steps=steps, learning_rate=1e-2, use_cpu=True, **quiet, **settings
    )
    keep = trainkeep.TransformersCallback(**(options or {}))
    trainer = transformers.Trainer(make(), args, None, data, DATA[:2], callbacks=[*first, keep])
    if stop:
        stop.keep = keep
        trainer.add_callback(stop)
    try:
        trainer.train(resume_from_checkpoint=keep.resume(trainer) if asks else None)
    except ZeroDivisionError as error:
        keep._end(error)
    print("final weights", weights_digest(trainer.model))
    return trainer


def test_a_mixture_of_experts_that_was_killed_ends_the_same(run, launch, tmp_path, monkeypatch):
    launch(train, run.directory, qwen3_moe, Stop(6, kill)).wait(-signal.SIGKILL)
    resumed = launch(train, run.directory, qwen3_moe).wait()

    saved = load_file(run.directory / "checkpoint-4/model.safetensors")
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in saved  # The published layout.
    assert run.attempts()[1]["resumed_from"] == run.checkpoints()[0]["id"]
    monkeypatch.delenv("TRAINKEEP_URL")
    assert resumed.digest == launch(train, tmp_path / "whole", qwen3_moe).wait().digest


@pytest.mark.parametrize("make", [mixtral_in_shards, lora_on_experts])
def test_other_converted_layouts_resume_exactly(tmp_path, make):
    train(tmp_path / "cut", make, Stop(6, crash))

    resumed, whole = train(tmp_path / "cut", make), train(tmp_path / "whole", make)

    assert resumed._initial_global_step == 4
    assert weights_digest(resumed.model) == weights_digest(whole.model)


class ThreeBatches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA[:6])


def test_a_stream_goes_on_in_its_second_pass(tmp_path):
    train(tmp_path / "cut", llama, Stop(6, crash), data=ThreeBatches())

    resumed = train(tmp_path / "cut", llama, data=ThreeBatches())

    whole = train(tmp_path / "whole", llama, data=ThreeBatches())
    assert weights_digest(resumed.model) == weights_digest(whole.model)


def test_another_global_batch_would_drop_data_and_is_refused(tmp_path):
    train(tmp_path, llama, Stop(6, crash))

    with pytest.raises(trainkeep.StateMismatch, match=r"\(data\).*drop or repeat"):
        train(tmp_path, llama, gradient_accumulation_steps=2)
    train(tmp_path, llama, gradient_accumulation_steps=2, options={"data_version": 2})


def test_the_best_model_is_loaded_with_its_experts(tmp_path):
    choice = {"metric_for_best_model": "epoch", "greater_is_better": False}
    choice |= {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}

    class Clock(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **given):
            metrics["eval_epoch"] = state.global_step

    ended = train(tmp_path, qwen3_moe, Clock(), **choice).model

    best = transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert weights_digest(ended) == weights_digest(best)


def test_trainable_weights_that_the_checkpoint_lacks_are_refused(tmp_path):
    train(tmp_path, llama, steps=4)

    with pytest.raises(trainkeep.StateMismatch, match="lacks the trainable weights .*q_proj.bias"):
        train(tmp_path, partial(llama, attention_bias=True))


def train_until_preempted(directory, stop=None, **settings):
    settings = {"save_steps": 10, "save_total_limit": 1, **settings}
    train(directory, llama, stop, 22, enable_jit_checkpoint=True, **settings)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_save_on_sigterm_is_registered_and_resumes_exactly(
    run, launch, tmp_path, monkeypatch, ranks
):
    """Of two ranks only one gets the signal."""
    launch(train_until_preempted, run.directory, Stop(17, preempt), ranks=ranks).wait()
    assert run.verified()[-1]["step"] == 17 and run.verified()[-1]["status"] == "verified"

    resumed = launch(train_until_preempted, run.directory, ranks=ranks).wait()

    assert run.attempts()[1]["resumed_from"] == run.checkpoints()[1]["id"]
    assert {each["status"] for each in run.verified()} == {"deleted", "verified"}
    monkeypatch.delenv("TRAINKEEP_URL")
    whole = launch(train_until_preempted, tmp_path / "whole", ranks=ranks).wait()
    assert resumed.digest == whole.digest


@pytest.mark.parametrize("asks", [True, False])
def test_the_save_on_sigterm_outlives_the_best_one_and_frees_the_signal(run, asks):
    best = {"eval_strategy": "steps", "eval_steps": 10, "load_best_model_at_end": True}
    handler = signal.getsignal(signal.SIGTERM)

    train_until_preempted(run.directory, Stop(12, preempt), asks=asks, **best)

    assert [(c["step"], c["status"]) for c in run.verified()] == [
        (10, "verified"),
        (12, "verified"),
    ]
    assert [each["reason"] for each in run.attempts()] == ["cancelled"]
    assert signal.getsignal(signal.SIGTERM) is handler
