"""Directories as each framework writes them: whole, and with each part taken away."""

import argparse
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from tests.client.verify.saves import Training, alarms, alarms_at, save, small_net
from tests.client.verify.zero_saves import ZeroTraining
from trainkeep.formats import iter_tensors
from trainkeep.verify import verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def tiny_llama(layers=1):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=2))


def train(model, directory, **options):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(directory, max_steps=6, save_steps=3, **quiet, **options)
    Trainer(model=model, args=arguments, train_dataset=rows).train()
    return directory / "checkpoint-3", directory / "checkpoint-6"


def alarms_without(directory, *names):
    copy = shutil.copytree(directory, directory.with_name("copy"))
    for name in names:
        shutil.rmtree(copy / name) if (copy / name).is_dir() else (copy / name).unlink()
    found = alarms_at(copy)
    shutil.rmtree(copy)
    return found


def test_trainer(tmp_path):
    first, second = train(tiny_llama(), tmp_path, gradient_accumulation_steps=2)
    report = verify_checkpoint(second, baseline=first)
    assert (report.format, report.step, report.findings) == ("hf_trainer", 6, [])
    for name, code in [
        ("model.safetensors", "missing_weights"),
        ("optimizer.pt", "missing_optimizer"),
        ("scheduler.pt", "missing_scheduler"),
        ("trainer_state.json", "missing_file"),
    ]:
        assert alarms_without(second, name) == [(code, name)]
    assert alarms_without(second, "optimizer.pt", "scheduler.pt")[0][0] == "missing_optimizer"
    assert alarms_without(second, "rng_state.pth") == []

    shutil.copy(first / "scheduler.pt", second)
    assert alarms_at(second) == [("step_mismatch", "last_epoch")]
    shutil.copy(first / "optimizer.pt", second)
    assert alarms_at(second) == [("step_mismatch", "optimizer.pt")]


def test_a_model_only_save_of_an_adapter(tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    first, second = train(model, tmp_path, save_only_model=True)
    report = verify_checkpoint(second, baseline=first)
    assert (alarms(report), report.resume_lacks) == ([], ["optimizer", "scheduler", "rng"])
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert [file for _, file in alarms_without(second, name)] == [name]


def test_shards_and_their_index(tmp_path):
    model = tmp_path / "model"
    tiny_llama().save_pretrained(model, max_shard_size="8KB")
    index = model / "model.safetensors.index.json"
    shard = model / json.loads(index.read_text())["weight_map"]["model.norm.weight"]
    assert alarms_at(model) == alarms_at(shard) == []
    assert alarms_without(model, shard.name) == [("missing_shard", shard.name)]
    assert alarms_without(model, index.name) == [("missing_index", index.name)]

    content = json.loads(index.read_text())
    del content["weight_map"]["lm_head.weight"]
    content["weight_map"]["x.weight"] = "../outside.safetensors"
    index.write_text(json.dumps(content))
    save_file({"x.weight": torch.ones(1)}, tmp_path / "outside.safetensors")
    tensors = load_file(shard)
    save_file({k: v.clone() for k, v in tensors.items() if k != "model.norm.weight"}, shard)
    assert set(alarms_at(model)) == {
        ("missing_shard", "../outside.safetensors"),
        ("missing_index_entry", "lm_head.weight"),
        ("missing_tensor", "model.norm.weight"),
    }


def test_accelerate(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    training, directory = Training().run(3), tmp_path / "state"
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(training.model, training.optimizer, training.scheduler)
    accelerator.save_state(directory)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert alarms_at(directory) == []
    assert alarms_without(directory, "optimizer.bin") == [("missing_optimizer", "optimizer.bin")]
    assert alarms_without(directory, "model.safetensors")[0][0] == "missing_weights"


def test_a_scheduler_implies_an_optimizer(tmp_path):
    training = Training().run(2)
    for name in ("model", "scheduler"):
        torch.save(getattr(training, name).state_dict(), tmp_path / f"{name}.pt")
    assert alarms_at(tmp_path) == [("missing_optimizer", "optimizer.pt")]


def test_lightning_with_callbacks_and_accumulation(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_net()

        def training_step(self, batch, _):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    callbacks = [
        ModelCheckpoint(tmp_path, save_top_k=-1, every_n_train_steps=2),
        EarlyStopping("loss"),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=3, accelerator="cpu", callbacks=callbacks, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(40, 64), batch_size=4))
    saves = sorted(tmp_path.glob("*.ckpt"))
    reports = [verify_checkpoint(b, baseline=a) for a, b in zip(saves, saves[1:], strict=False)]
    assert [(r.format, r.step, alarms(r)) for r in reports] == [
        ("lightning", n, []) for n in (4, 6, 8)
    ]


@pytest.mark.parametrize("variant", ["threads", "a file for each", "safetensors", "by rank"])
def test_distributed_checkpoint_variants(tmp_path, variant):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    options = {
        "threads": {"thread_count": 3},
        "a file for each": {"single_file_per_rank": False},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    }
    directory = tmp_path / "save"
    state = {"model": small_net().state_dict(), "step": 4, "empty": torch.empty(0, 3)}

    def write():
        writer = dcp.FileSystemWriter(directory, **options.get(variant, {}))
        dcp.save(state, storage_writer=writer, no_dist=True, use_collectives=variant != "by rank")

    write()
    report = verify_checkpoint(directory)
    assert (report.format, report.step, report.tensor_count, alarms(report)) == ("dcp", 4, 10, [])
    read = {tensor.name: tensor.read() for tensor in iter_tensors(directory)}
    assert read["model.0.weight"] == state["model"]["0.weight"].numpy().tobytes()
    metadata = next(directory.glob("*.metadata")).name
    assert alarms_without(directory, metadata) == [("missing_metadata", ".metadata")]
    state["model"]["3.bias"][0] = float("nan")
    write()
    assert alarms_at(directory) == [("nan", "model.3.bias")]


def test_every_file_of_a_real_deepspeed_save_is_missed(shared, tmp_path):
    directory = shutil.copytree(
        shared / "checkpoints/corpus/deepspeed_zero3",
        tmp_path / "save",
        copy_function=shutil.copyfile,
    )
    for each in (directory, directory / "global_step3"):
        each.chmod(0o755)
    names = sorted(str(path.relative_to(directory)) for path in directory.glob("*/*.pt"))
    for gone in [[name] for name in names] + [names[2:], names[1::2]]:
        assert sorted(alarms_without(directory, *gone)) == [("missing_rank", name) for name in gone]
    (directory / "latest").write_text("global_step4")
    assert alarms_at(directory) == [("missing_file", "global_step4")]


@pytest.mark.parametrize(
    "options",
    [{}, {"stage": 1, "dtype": torch.float16, "fused": True}, {"elastic": True, "fused": True}],
)
def test_zero_stages_1_and_2(tmp_path, options):
    training = ZeroTraining(**options)
    first, second = training.run(10).save(tmp_path), training.run(10).save(tmp_path)
    report = verify_checkpoint(second, baseline=first)
    assert (report.format, report.step, alarms(report)) == ("deepspeed", 20, [])
    for path in sorted(second.iterdir()):
        assert alarms_without(second, path.name) == [("missing_rank", path.name)]
        sound = path.read_bytes()
        shutil.copy(first / path.name, path)
        assert [code for code, _ in alarms_at(second)] == ["step_mismatch"]
        path.write_bytes(sound)

    training.slices[1][5] = 1.7e37
    training.optimizers[2].state[training.slices[2]]["exp_avg_sq"][5] = -1
    found = verify_checkpoint(training.save(tmp_path / "damaged")).findings
    assert {(f.code, f.file.partition("pp_rank_")[2][:1]) for f in found} >= {
        ("impossible_value", "1"),
        ("negative_variance", "2"),
    }


def test_deepspeed_experts_have_no_gap(tmp_path):
    directory = ZeroTraining().run(1).save(tmp_path)
    experts = [(0, 0), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1)]
    names = [f"layer_{layer}_expert_{n}_mp_rank_00_model_states.pt" for layer, n in experts]
    for name in names:
        torch.save({"expert.weight": torch.ones(2)}, directory / name)
    assert alarms_at(directory) == []
    for name in names[:3]:
        assert alarms_without(directory, name) == [("missing_shard", name)]


def write_megatron(directory, iteration):
    args = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        place = directory / f"iter_{iteration:07}" / f"mp_rank_{rank}"
        state = {"args": args, "iteration": iteration, "model": small_net().state_dict()}
        save(state, place).rename(place / "model_optim_rng.pt")


def test_megatron_layout(tmp_path):
    directory = tmp_path / "run"
    write_megatron(directory, 100)
    (directory / "latest_checkpointed_iteration.txt").write_text("100\n")
    report = verify_checkpoint(directory)
    assert (report.format, report.step, alarms(report)) == ("megatron", 100, [])
    gone = ["iter_0000100/mp_rank_01_000", "iter_0000100/mp_rank_01_001"]
    assert alarms_without(directory, *gone) == [
        ("missing_rank", f"{rank}/model_optim_rng.pt") for rank in gone
    ]
    write_megatron(directory, 200)
    assert alarms_at(directory / "iter_0000200", baseline=directory / "iter_0000100") == []
    stale = "mp_rank_01_001/model_optim_rng.pt"
    shutil.copy(directory / "iter_0000100" / stale, directory / "iter_0000200" / stale)
    assert alarms_at(directory / "iter_0000200") == [("step_mismatch", "iteration")]


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["rank_0.pt", "rank_1.pt", "rank_3.pt"], ["rank_2.pt"]),
        (["model_world_size_2_rank_0.pt"], ["model_world_size_2_rank_1.pt"]),
        (["rng_state_1.pth"], ["rng_state_0.pth"]),
        (["rank00.pt", "rank08.pt", "rank16.pt"], []),
        (["rank_8.pt", "rank_9.pt"], []),
    ],
)
def test_files_numbered_by_rank(tmp_path, names, missing):
    for name in names:
        torch.save({"w": torch.ones(1)}, tmp_path / name)
    assert alarms_at(tmp_path) == [("missing_rank", name) for name in missing]


def test_a_trainers_save_that_was_cut_off_after_its_weights(tmp_path):
    _, cut_off = train(tiny_llama(), tmp_path)
    for name in ("trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (cut_off / name).unlink()
    assert alarms_at(cut_off) == [("missing_file", "trainer_state.json")]
    assert alarms_at(cut_off.rename(tmp_path / "final")) == []


def test_an_adapter_may_be_zeros_only_if_its_method_starts_so(tmp_path):
    from peft import LoraConfig, OFTConfig, get_peft_model

    targets = ["q_proj", "k_proj", "v_proj"]
    oft = get_peft_model(tiny_llama(), OFTConfig(oft_block_size=4, target_modules=targets))
    oft.save_pretrained(tmp_path / "oft")
    assert alarms_at(tmp_path / "oft") == []

    get_peft_model(tiny_llama(), LoraConfig(target_modules=targets)).save_pretrained(tmp_path / "a")
    path = tmp_path / "a" / "adapter_model.safetensors"
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}
    for tensors in (zeros, {}):
        save_file(tensors, path)
        assert [code for code, _ in alarms_at(path.parent)] == ["placeholder_tensor"]


def test_weights_that_zero_3_left_as_single_numbers(tmp_path):
    stand_ins = {name: torch.ones(1) for name in tiny_llama().state_dict()}
    torch.save(stand_ins, tmp_path / "pytorch_model.bin")
    assert alarms_at(tmp_path) == [("placeholder_tensor", "model.embed_tokens.weight")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda name, weight: weight.flatten() if "embed" in name else weight,
        lambda name, weight: torch.cat([weight, weight[:1]]) if "embed" in name else weight,
        lambda name, weight: weight.chunk(2)[0] if "up_proj" in name else weight,
        lambda name, weight: None if ".layers.1." in name else weight,
    ],
    ids=["flattened by FSDP", "a token added", "one rank's half", "one stage's layers"],
)
def test_weights_that_contradict_their_configuration(tmp_path, edit):
    tiny_llama(layers=2).save_pretrained(tmp_path)
    assert alarms_at(tmp_path) == []
    weights = load_file(tmp_path / "model.safetensors")
    changed = {name: edit(name, weight.clone()) for name, weight in weights.items()}
    save({name: w for name, w in changed.items() if w is not None}, tmp_path, "safetensors")
    assert [code for code, _ in alarms_at(tmp_path)] == ["shape_mismatch"]


@pytest.mark.parametrize(
    ("settings", "rows", "expected"),
    [
        ({"model_type": "mllama_text_model"}, 72, []),
        ({"model_type": "mllama_text_model"}, 32, ["shape_mismatch"]),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, 32, []),
    ],
)
def test_an_architecture_may_add_rows_and_a_quantiser_may_pack(tmp_path, settings, rows, expected):
    save({"model.embed_tokens.weight": torch.randn(rows, 8)}, tmp_path, "safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings | {"vocab_size": 64}))
    assert [code for code, _ in alarms_at(tmp_path)] == expected


@pytest.mark.parametrize(
    ("shape", "is_sound"), [((8, 16), True), ((4, 16), False), ((128,), False)]
)
def test_an_adapter_has_the_rank_of_its_configuration(tmp_path, shape, is_sound):
    weights = {"q.lora_A.weight": torch.randn(shape), "q.lora_B.weight": torch.zeros(16, shape[0])}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    assert (alarms_at(tmp_path) == []) == is_sound


def test_deepspeeds_universal_format(tmp_path):
    """As `ds_to_universal` lays it out: every state is a file whose tensor is called `param`."""
    directory = ZeroTraining().run(2).save(tmp_path)
    for ranks_part in directory.glob("*_optim_states.pt"):
        ranks_part.unlink()
    states = {
        "fp32": torch.randn(8, 8),
        "exp_avg": torch.randn(8, 8),
        "exp_avg_sq": torch.ones(8, 8),
    }
    (directory / "zero/0.weight").mkdir(parents=True)
    for name, tensor in states.items():
        torch.save({"param": tensor, "cat_dim": 0}, directory / f"zero/0.weight/{name}.pt")
    torch.save({"param_groups": [{"lr": 0.1}]}, directory / "zero/optimizer_state.pt")

    assert alarms_at(directory) == []
    for lost in ("zero/0.weight/fp32.pt", "zero/0.weight/exp_avg.pt", "zero/optimizer_state.pt"):
        assert alarms_without(directory, lost) == [("missing_shard", lost)]
    torch.save({"param": -states["exp_avg_sq"]}, directory / "zero/0.weight/exp_avg_sq.pt")
    assert alarms_at(directory) == [("negative_variance", "optimizer.state.0.weight.exp_avg_sq")]
