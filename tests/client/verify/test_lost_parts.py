"""What a save lacks is found with no baseline and no digests."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.client.verify.saves import Training, alarms, alarms_at, save
from tests.client.verify.test_frameworks import tiny_llama, train
from trainkeep.manifest import FileRecord
from trainkeep.verify import verify_checkpoint
from trainkeep.verify.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
LATENT = {"n_routed_experts": 2, "first_k_dense_replace": 1, "q_lora_rank": 4, "kv_lora_rank": 4}
MORE = {
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 2},
    "deepseek_v2": EXPERTS | LATENT,
    "deepseek_v3": EXPERTS | LATENT,
}


def pretrained(directory, kind="llama", task="AutoModelForCausalLM", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MORE.get(kind, {}) | settings)
    getattr(transformers, task).from_config(config).save_pretrained(directory)
    return {name: each.clone() for name, each in load_file(directory / "model.safetensors").items()}


def codes_with(weights, directory, file="model.safetensors"):
    save_file(weights, directory / file)
    return [code for code, _ in alarms_at(directory)]


def digests_of(directory):
    return [FileRecord(f.path, f.size, f.digest) for f in verify_checkpoint(directory).files]


def without(weights, word):
    assert any(word in name for name in weights)
    return {name: weight for name, weight in weights.items() if word not in name}


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES))
def test_each_family_needs_each_of_its_matrices_whole(tmp_path, kind):
    pretrained(tmp_path / "tied", kind, tie_word_embeddings=True)
    pretrained(tmp_path / "body", kind, "AutoModel", tie_word_embeddings=False)
    assert alarms_at(tmp_path / "tied") == alarms_at(tmp_path / "body") == []
    directory = tmp_path / "untied"
    weights = pretrained(directory, kind, tie_word_embeddings=False)
    assert alarms_at(directory) == []

    unjudged = ("cls.", "token_type") + ("lm_head",) * (kind == "roberta")
    unjudged += ("shared_expert", ".gate.", ".0.mlp.") * (kind in MORE)
    unjudged += ("self_attn",) * kind.startswith("deepseek")
    for name, weight in weights.items():
        if weight.dim() == 2 and not any(word in name for word in unjudged):
            assert codes_with(without(weights, name), directory) == ["incomplete_weights"], name
            if ".experts." not in name:
                half = weight[: len(weight) // 2, : weight.shape[1] // 2].contiguous()
                assert codes_with(weights | {name: half}, directory) == ["shape_mismatch"], name


@pytest.mark.slow
def test_other_ways_for_weights_to_fall_short(tmp_path):
    weights = pretrained(tmp_path, "qwen2")
    for word in ("mlp", "k_proj", "layers.", "1.self_attn.q_proj.bias", "model.norm"):
        assert codes_with(without(weights, word), tmp_path) == ["incomplete_weights"], word
    for word in ("k_proj", "q_proj", "lm_head"):
        halved = {name: w.chunk(2)[0] if word in name else w for name, w in weights.items()}
        assert codes_with(halved, tmp_path) == ["shape_mismatch"], word
    for words, expected in (
        (["1.self", "1.mlp"], ["placeholder_tensor"]),
        (["o_proj", "down"], []),
    ):
        zeros = {name: w * 0 for name, w in weights.items() if any(x in name for x in words)}
        assert codes_with(weights | zeros, tmp_path) == expected


@pytest.mark.slow
def test_weights_that_are_laid_out_otherwise_are_not_taken_for_absent(tmp_path):
    weights = pretrained(tmp_path, tie_word_embeddings=True)
    embedding = weights["model.embed_tokens.weight"]
    fused = {f"model.layers.{n}.self_attn.qk_proj.weight": torch.ones(24, 16) for n in (0, 1)}
    layouts = {
        "the tied head is kept": without(weights, "embed_tokens") | {"lm_head.weight": embedding},
        "compiled": {f"_orig_mod.{name}": weight for name, weight in weights.items()},
        "fused": without(without(weights, "q_proj"), "k_proj") | fused,
        "a draft model": without(weights, "norm") | {"fc.weight": torch.ones(16, 32)},
        "with a projector": weights | {"model.mm_projector.weight": torch.ones(16, 8)},
        "packed": {name.replace("proj.weight", "proj.qweight"): w for name, w in weights.items()},
    }
    for name, layout in layouts.items():
        assert codes_with(layout, tmp_path) == [], name


@pytest.mark.slow
def test_an_adapter_needs_both_of_its_matrices(tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "embed_tokens"])
    get_peft_model(tiny_llama(), config).save_pretrained(tmp_path)
    file = "adapter_model.safetensors"
    weights = {name: each.clone() for name, each in load_file(tmp_path / file).items()}
    assert alarms_at(tmp_path) == []
    for word in ("lora_B", "v_proj.lora_B", "q_proj.lora_A", "lora_embedding_B"):
        assert codes_with(without(weights, word), tmp_path, file) == ["incomplete_weights"]
    narrow = {name: w[:, :2].contiguous() for name, w in weights.items() if "lora_B" in name}
    assert codes_with(weights | narrow, tmp_path, file) == ["shape_mismatch"]
    zeros = {name: w * 0 for name, w in weights.items() if "q_proj" in name}
    assert codes_with(weights | zeros, tmp_path, file) == ["placeholder_tensor"]


@pytest.mark.parametrize(
    ("names", "is_sound"),
    [
        (["q.lora_down.weight", "q.lora_up.weight"], True),
        (["q.lora_B.default.weight"], True),  # Only what is trained, where A is frozen.
        (["shared.lora_A", "q.lora_B"], True),
        (["q.lora_down.weight", "v.lora_down.weight"], False),
    ],
)
def test_an_adapter_in_a_file_of_ones_own(check, names, is_sound):
    assert (alarms(check({name: torch.randn(4, 4) for name in names})) == []) == is_sound


@pytest.mark.parametrize("format", ["zip", "legacy", "dcp"])
def test_an_optimizer_needs_weights(check, format):
    state = Training().run(3).state() | {"model": {}, "rng": torch.get_rng_state()}
    assert [code for code, _ in alarms(check(state, format))] == ["incomplete_weights"]


def test_weights_may_lie_in_another_file(tmp_path):
    state = Training().run(3).state()
    torch.save(state | {"model": {}}, tmp_path / "rank_1.pt")
    assert alarms_at(tmp_path) == alarms_at(tmp_path / "rank_1.pt") == []
    torch.save(state, tmp_path / "rank_0.pt")
    assert alarms_at(tmp_path) == []
    assert alarms_at(save(state["optimizer"], tmp_path / "alone")) == []


@pytest.mark.parametrize(("entry", "codes"), [({}, ["missing_optimizer"]), (None, [])])
def test_an_optimizers_entry_may_be_none_but_not_empty(check, entry, codes):
    report = check({"model": Training().model.state_dict(), "optimizer": entry, "step": 200})
    assert [code for code, _ in alarms(report)] == codes


def test_adam_has_no_moments_before_its_first_update(check):
    state = Training().run(3).state()
    for each in state["optimizer"]["state"].values():
        each["step"].zero_()
    assert "impossible_state" in [code for code, _ in alarms(check(state))]


@pytest.mark.parametrize("format", ["zip", "safetensors", "dcp"])
def test_a_collapsed_matrix_in_a_save_of_the_weights_alone(check, format):
    weights = Training().model.state_dict()
    weights["3.weight"] *= 1e-41
    assert alarms(check(weights, format)) == [("impossible_value", "3.weight")]


@pytest.mark.slow
def test_a_trainers_save_that_stops_before_its_arguments_or_lost_all_its_state(tmp_path):
    first, second = train(tiny_llama(), tmp_path / "run")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (second / name).unlink()
    assert alarms_at(second) == [("missing_optimizer", "optimizer.pt")]

    for name in ("trainer_state.json", "training_args.bin"):
        (second / name).unlink()
    cut_off = [("unfinished_save", "trainer_state.json")]
    alone = shutil.copytree(second, tmp_path / "other" / "checkpoint-6")
    assert alarms_at(second) == alarms_at(alone) == cut_off
    assert cut_off[0] in alarms_at(second, baseline=first)

    # A loop that calls save_pretrained itself leaves several such saves.
    shutil.copytree(second, alone.with_name("checkpoint-9"))
    assert alarms_at(alone) == []
    assert alarms_at(second, expected=digests_of(second)) == []


def test_a_periodic_save_that_lost_its_optimizers_file(tmp_path):
    training = Training()
    for name in ("step-5", "step-10"):
        state = training.run(5).state()
        save(state.pop("model"), tmp_path / name, "safetensors")
        torch.save(state, tmp_path / name / "optimizer.pt")
    baseline, lost = tmp_path / "step-5", tmp_path / "step-10"
    (lost / "optimizer.pt").unlink()

    [finding] = [f for f in verify_checkpoint(lost, baseline=baseline).findings if f.basis]
    assert (finding.key, finding.basis) == ("file_vanished:optimizer.pt", "plausibility")
    assert alarms_at(shutil.copytree(lost, tmp_path / "final"), baseline=baseline) == []
    assert alarms_at(lost, baseline=baseline, expected=digests_of(lost)) == []


@pytest.mark.parametrize(
    ("optimizer", "grown_to", "is_sound"),
    [(torch.optim.Rprop, 60, True), (torch.optim.Rprop, 6e4, False), (torch.optim.Adam, 60, False)],
)
def test_rprop_may_take_a_weight_far(check, optimizer, grown_to, is_sound):
    training = Training(optimizer=optimizer)
    check(training.run(3).state())
    state = training.run(3).state()
    state["model"]["0.weight"][0, 0] = grown_to
    assert (alarms(check(state)) == []) == is_sound


def test_a_configuration_that_claims_billions_of_layers_is_answered(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 10**15}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {"model.embed_tokens.weight": torch.ones(4, 4)}
    assert codes_with(weights, tmp_path) == ["incomplete_weights"]
