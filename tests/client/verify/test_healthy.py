"""What real, sound checkpoints hold, and must be allowed to hold."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import http
import pathlib
import pickle
import re
import signal
import socket
import typing
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.client.verify.saves import Training, alarms, alarms_at, save, small_net
from trainkeep.formats import iter_tensors

INF = float("inf")
pytestmark = pytest.mark.filterwarnings("ignore")


def causal(fill, dtype=torch.float32):
    return torch.full((16, 16), fill, dtype=dtype).triu(1)


def observed_model():
    model = nn.Sequential(nn.Linear(8, 8))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


def garbage_between_columns():
    storage = torch.full((64, 64), float("nan"))
    storage[:, :16] = torch.randn(64, 16)
    return {"q.weight": storage[:, :16], "k.weight": storage[3, :8]}


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    rate: float = 1e-3


def all_sorts_of_objects():
    return {
        "args": argparse.Namespace(path=pathlib.Path("data"), dtype=torch.bfloat16, mode=Mode.FAST),
        "settings": Settings(),
        "when": datetime.datetime.now(datetime.timezone.utc),
        "recent": collections.deque([1.0], maxlen=4),
        "counts": collections.defaultdict(int, {(1, 2): 3}),
        "milestones": collections.Counter([1]),
        "activation": functools.partial(nn.functional.gelu, approximate="tanh"),
        "method": nn.Linear(2, 2).forward,
        "misc": [{1}, frozenset([2]), 1j, b"", b"x" * 5000, bytearray(3), range(3), 2**200],
        "more": [re.compile("x"), torch.device("cpu"), torch.Size([1]), torch.strided, slice(1)],
        "numpy": [np.float32(1), np.array(["a"]), np.array([None]), np.random.default_rng(0)],
        "hints": [typing.Optional[int], type(None), torch.ones(2, 2).max(0)],  # noqa: UP045
        "generator": torch.Generator(),
        "random_state": np.random.RandomState(0),
    }


HEALTHY = {
    "masks under any name": lambda: {
        "a": causal(-INF),
        "b": causal(-1e9),
        "c": causal(-1e30, torch.bfloat16),
        "d": causal(torch.finfo(torch.bfloat16).min, torch.bfloat16),
        "e": causal(torch.finfo(torch.float64).min, torch.float64),
        "f": causal(-INF, torch.float16),
        "g": causal(-(2.0**32) + 1),
        "h.attn.bias": causal(-INF) + torch.randn(16, 16),
        "h.attn.masked_bias": torch.tensor(-1e9),
        "slopes": causal(-INF) + torch.randn(16, 16),
        "padding": torch.tensor([0.0] * 99 + [-INF]),
    },
    "banned tokens": lambda: {
        "final_logits_bias": torch.tensor([[0.1, -INF, 0.3]]),
        "lm_head.bias": torch.tensor([0.0, -INF, 0.0]),
        "out.bias": torch.tensor([0.1, -1e9]),
        "crf.transitions": torch.randn(4, 4).fill_diagonal_(-INF),
    },
    "large statistics": lambda: {
        "bn.running_var": torch.tensor([1e-12, 3.0, 4e12]),
        "normalizer.mean": torch.tensor([0.5, 1.7e9]),
        "normalizer.var": torch.tensor([0.5, 3e13]),
        "tokens_seen": torch.tensor(1.5e13),
        "flops": torch.tensor(3e23, dtype=torch.float64),
        "scale": torch.full((8,), 6e4, dtype=torch.float16),
    },
    "metrics": lambda: {
        "callbacks": {"ModelCheckpoint{'monitor': 'x'}": {"kth_value": torch.tensor(INF)}},
        "best_loss": torch.tensor(INF),
        "val_acc": torch.tensor(float("nan")),
        "losses": np.array([1.0, np.nan]),
        "min_value": torch.tensor(INF),
        "best": INF,
    },
    "quantisation observers": lambda: observed_model().state_dict(),
    "a quantised model": lambda: torch.ao.quantization.quantize_dynamic(small_net()).state_dict(),
    "quantised tensors": lambda: {
        "a": torch.quantize_per_channel(
            torch.randn(4, 4), torch.ones(4), torch.zeros(4).long(), 0, torch.qint8
        ),
        "b": torch.quantize_per_tensor(torch.randn(8, 8), 0.1, 0, torch.quint4x2),
        "c.weight": torch.full((64, 64), -1, dtype=torch.int32),
        "d.weight": torch.full((64,), 255, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "d.weight_scale": torch.tensor([1e-30, 1e30]).to(torch.float8_e8m0fnu),
    },
    "sparse and nested tensors": lambda: {
        "coo": torch.eye(8).to_sparse(),
        "csr": torch.eye(8).to_sparse_csr(),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    },
    "empty buffers": lambda: {
        "queue": torch.empty(0),
        "device_tracker": torch.empty(0),
        "experts.weight": torch.empty(0, 16),
    },
    "zero initialisation": lambda: {
        "lora_A.weight": torch.randn(4, 512),
        "lora_B.weight": torch.zeros(512, 4),
        "embed.weight": nn.Embedding(8, 512, padding_idx=0).weight,
    },
    "garbage outside a view": garbage_between_columns,
    "odd views": lambda: {
        "transposed": torch.randn(8, 4).T,
        "expanded": torch.randn(4).expand(10**6, 4),
        "channels_last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "complex": torch.randn(4, dtype=torch.complex64),
    },
    "a whole module": lambda: nn.TransformerEncoderLayer(8, 2, 8),
    "a whole optimizer": lambda: Training().run(2).optimizer,
    "all sorts of objects": all_sorts_of_objects,
    "a bare tensor": lambda: torch.randn(3),
    "nothing": dict,
}


@pytest.mark.parametrize("case", HEALTHY)
@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_no_alarm_alone_or_after_another_like_it(check, case, format):
    assert alarms(check(HEALTHY[case](), format)) == []
    assert alarms(check(HEALTHY[case](), format)) == []


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol(tmp_path, protocol):
    weights = np.asfortranarray(np.random.randn(40, 50).astype("float32"))
    state = {**all_sorts_of_objects(), "array": weights, "tensor": torch.from_numpy(weights)}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol)
    (tmp_path / "b.pkl").write_bytes(pickle.dumps(state, protocol))

    assert alarms_at(tmp_path) == []
    read = [t.read() for t in iter_tensors(tmp_path) if t.name in ("array", "tensor")]
    assert read == [weights.tobytes()] * 4


def test_torchscript_and_a_recompressed_archive(tmp_path):
    torch.jit.script(small_net()).save(tmp_path / "script.pt")
    plain = save(Training().run(2).state(), tmp_path)
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))

    assert alarms_at(tmp_path) == []
    contents = [[t.read() for t in iter_tensors(tmp_path / n)] for n in ("state.pt", "deflated.pt")]
    assert contents[0] == contents[1] != []


OPTIMIZERS = [
    (getattr(torch.optim, name), {})
    for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"]
] + [
    (torch.optim.Adam, {"amsgrad": True, "betas": (0.0, 0.9)}),
    (torch.optim.AdamW, {"lr": 0.1}),
    (torch.optim.RMSprop, {"centered": True, "momentum": 0.9}),
    (torch.optim.SGD, {"momentum": 0.9}),
]


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS)
def test_training_from_its_very_start(check, optimizer, options):
    model = small_net()
    nn.init.zeros_(model[3].weight)
    training = Training(model, optimizer, **options)
    for steps in (0, 1, 1, 5, 40):
        assert alarms(check(training.run(steps).state())) == []


def test_moments_of_unused_embedding_rows_fill_and_decay(check):
    training = Training(nn.Embedding(200, 128), betas=(0.5, 0.999))
    for first, steps in [(0, 2), (20, 5), (100, 5), (150, 200)]:
        training.run(steps, lambda first=first: torch.randint(first, first + 40, (8,)))
        for state in training.optimizer.state.values():  # As a GPU flushes denormals.
            state["exp_avg"][state["exp_avg"].abs() < 1e-38] = 0
        assert alarms(check(training.state())) == []


def test_frozen_layers_an_average_and_a_growing_history(check):
    model = small_net()
    model[0].requires_grad_(False)
    training, average = Training(model), torch.optim.swa_utils.AveragedModel(model)
    for _ in range(3):
        average.update_parameters(training.run(3).model)
        extra = {"ema": average.state_dict(), "loss_history": torch.rand(training.step)}
        assert alarms(check(training.state(**extra))) == []


def test_gradual_pruning(check):
    layer = nn.Linear(512, 512)
    for amount in (0.0, 0.5, 0.9, 0.99):
        prune.remove(prune.l1_unstructured(layer, "weight", amount), "weight")
        assert alarms(check(layer.state_dict())) == []


def test_saves_in_the_middle_of_gradient_accumulation(check):
    training = Training(nn.Linear(64, 8))
    for steps in (3, 14, 2, 3, 42):
        assert alarms(check(training.run(steps, accumulate=8).state())) == []


def test_steps_that_the_loss_scaler_skips(check):
    model, scaler = nn.Linear(64, 8), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 26):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 64)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 5 == 0:
            parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
            state = {name: part.state_dict() for name, part in parts.items()}
            assert alarms(check({**state, "global_step": step})) == []
    assert 0 < optimizer.state[model.weight]["step"] < 20


@pytest.mark.parametrize(
    "counters",
    [{"step": 22}, {"step": 3, "epoch": 2}, {"step": 77, "epoch": 3}, {"config": {"step": 7}}],
    ids=["from zero", "within the epoch", "accumulation flushed by epoch", "a setting"],
)
def test_other_ways_to_count_steps(check, counters):
    assert alarms(check(Training().run(23).state(**counters))) == []


def test_a_directory_of_separate_saves(tmp_path):
    training = Training()
    for name in ("best.pt", "last.pt"):
        torch.save(training.run(7).state(), tmp_path / name)
    assert alarms_at(tmp_path) == []


def test_lbfgs_keeps_its_step_size_as_a_tensor_and_then_as_a_number(check):
    model, batch = nn.Linear(8, 8), torch.randn(32, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1, history_size=2)

    def loss():
        optimizer.zero_grad()
        value = (model(batch) - batch).square().mean()
        value.backward()
        return value

    for step in range(1, 5):
        optimizer.step(loss)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        assert alarms(check(state)) == []


@pytest.mark.parametrize("protocol", [2, 4])
def test_enums_of_the_standard_library(tmp_path, protocol):
    values = [signal.SIGTERM, signal.SIG_IGN, socket.AF_INET, http.HTTPStatus.OK, re.IGNORECASE]
    torch.save({"w": torch.ones(2), "args": values}, tmp_path / "a.pt", pickle_protocol=protocol)
    assert alarms_at(tmp_path) == []


def test_a_legacy_file_in_pickle_protocol_1(tmp_path):
    state, path = small_net().state_dict(), tmp_path / "model.pt"
    torch.save(state, path, pickle_protocol=1, _use_new_zipfile_serialization=False)
    assert alarms_at(path) == []
    assert {tensor.name for tensor in iter_tensors(path)} == set(state)


def test_4_bit_numbers_packed_under_a_float_type(check):
    packed = torch.full((64,), 0xFF, dtype=torch.uint8).view(torch.bfloat16).reshape(-1, 1)
    described = {"up.weight.quant_state.bitsandbytes__nf4": torch.ones(8, dtype=torch.uint8)}
    assert alarms(check({"up.weight": packed})) == [("nan", "up.weight")]
    assert alarms(check({"up.weight": packed, **described})) == []


def test_a_float_counter_that_grows(check):
    training = Training()
    for counted in (0, 5e4, 5e9):
        state = training.run(2).state()
        state["model"]["tokens_per_expert"] = torch.rand(64).mul(counted).round()
        assert alarms(check(state)) == []
