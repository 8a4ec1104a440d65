"""Names of tensors and files that suggest one thing and mean another."""

import pytest
import torch

from tests.client.verify.saves import FORMATS, alarms, alarms_at, save, small_net

NAN, INF = float("nan"), float("inf")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def holding(value):
    tensor = torch.randn(8, 8)
    tensor[3, 3] = value
    return tensor


@pytest.mark.parametrize("value", [NAN, INF, -1.7e37])
def test_parameters_named_like_records_or_masks(check, value):
    names = [
        "s4.log_step", "reward_model.layers.0.mixer.A_log", "score_net.W", "val_proj.w",
        "time_step_embed.table", "mask_decoder.w", "logit_scale", "low_rank_A", "experts.bias",
        "experts.gate_up_proj_bias",
    ]  # fmt: skip
    report = check({name: holding(value) for name in names})
    assert [name for _, name in alarms(report)] == names


def test_only_nan_counts_against_a_record_inside_a_layer(check):
    state = {
        "blocks.0.step_size": holding(NAN),
        "blocks.0.best_loss": torch.tensor(INF),
        "metrics.blocks.0.norm": holding(NAN),
        "loss_head.avg": torch.tensor(NAN),
        "best_model_score": torch.tensor(INF),
    }
    assert alarms(check(state)) == [("nan", "blocks.0.step_size")]


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["model_rank1.pt", "model_rank2.pt", "model_rank3.pt"], ["model_rank0.pt"]),
        (["consolidated.00.pth", "consolidated.02.pth"], ["consolidated.01.pth"]),
        (["lora_rank0.pt", "lora_rank2.pt"], ["lora_rank1.pt"]),
        (["lora_rank8.pt", "lora_rank16.pt"], []),
    ],
)
def test_numbers_that_are_ranks_and_ones_that_are_not(tmp_path, names, missing):
    for name in names:
        torch.save({"w": torch.ones(1)}, tmp_path / name)
    assert alarms_at(tmp_path) == [("missing_rank", name) for name in missing]


def test_the_best_weights_so_far_may_be_from_an_earlier_step(tmp_path):
    torch.save({"model": small_net().state_dict(), "step": 40}, tmp_path / "last.pt")
    torch.save({"ema": small_net().state_dict(), "step": 30}, tmp_path / "best_ema.pt")
    assert alarms_at(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "size", "code"),
    [("checkpoint.pth.tar", 9000, "bad_header"), ("checkpoint", 0, "empty_file")],
)
def test_a_file_that_was_never_written(tmp_path, name, size, code):
    (tmp_path / name).write_bytes(bytes(size))
    assert alarms_at(tmp_path) == [(code, name)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [NAN, INF, -INF, 1.7e37, -1.7e37])
def test_a_models_own_tensors_are_judged_whatever_their_names(check, format, value):
    names = ["seed_vectors", "loss.proxies", "relative_position_bias", "mask_emb", "attn.r_w_bias"]
    model = {name: holding(value) for name in names}
    model |= {"loss.log_vars": holding(value)[3].clone(), "bn.running_mean": holding(value)[3] + 0}
    damaged = sorted(model)
    model |= {"fc.weight": torch.randn(8, 8), "best_loss": torch.tensor(INF)}
    model |= {"loss_history": torch.tensor([1, NAN]), "val_metrics.mse.total": torch.tensor(NAN)}

    report = check(model if format == "safetensors" else {"model": model}, format)

    assert sorted(name.removeprefix("model.") for _, name in alarms(report)) == damaged


@pytest.mark.parametrize("format", ["zip", "dcp"])
def test_a_best_score_beside_the_model_may_have_any_name(check, format):
    model = {**small_net().state_dict(), "temperature": torch.tensor(INF)}
    beside = {
        "fid": torch.tensor(INF),
        "wer": torch.tensor(torch.finfo().max),
        "top": torch.tensor([0.3, INF]),
        "loss": {"train": torch.tensor([1, NAN])},
        "loss_by_epoch_and_task": holding(NAN),
        "seed_vectors": holding(NAN),
        "log_alpha": torch.tensor(NAN),
        "dual": torch.tensor(1.7e37),
    }
    assert sorted(alarms(check({"model": model, **beside}, format))) == [
        ("impossible_value", "dual"),
        ("inf", "model.temperature"),
        ("nan", "log_alpha"),
        ("nan", "seed_vectors"),
    ]


@pytest.mark.parametrize(
    ("states", "is_square"), [("m v", True), ("m v step", True), ("v", False), ("m v n", False)]
)
def test_v_is_a_square_only_in_adam(check, states, is_square):
    state = {name: -torch.rand(8) for name in states.split()}
    expected = [("negative_variance", "optimizer.state.0.v")] if is_square else []
    assert alarms(check({"optimizer": {"state": {0: state}}})) == expected


def test_a_generation_config_beside_weights_implies_their_config(tmp_path):
    save(small_net().state_dict(), tmp_path, "safetensors")
    assert alarms_at(tmp_path) == []
    (tmp_path / "generation_config.json").write_text("{}")
    assert alarms_at(tmp_path) == [("missing_file", "config.json")]


def test_a_lone_negative_infinity_is_damage_in_a_learnt_factor(check):
    learnt = ["head.scale", "logit_bias", "logit_scale", "temperature"]
    meant = ["attn.masked_bias", "fill_value", "log_zero", "running_max"]
    model = {name: torch.tensor(-INF) for name in learnt + meant}
    model |= {"fc.weight": torch.ones(2, 2), "head.logit_bias": torch.tensor([0.5, -INF])}
    assert alarms(check(model)) == [("inf", name) for name in learnt]


@pytest.mark.parametrize(
    ("name", "end", "is_sound"),
    [
        ("ds_config.json", "}", True),
        ("ds_config.json", "", False),
        ("tokenizer_config.json", "}", False),
    ],
)
def test_a_whole_configuration_may_hold_comments(tmp_path, name, end, is_sound):
    save(small_net().state_dict(), tmp_path)
    (tmp_path / name).write_text('{\n  // ZeRO\n  "zero_optimization": {"stage": 2},\n' + end)
    assert alarms_at(tmp_path) == ([] if is_sound else [("bad_json", name)])
