"""Pickles that would run code are reported, and never run."""

import functools
import operator
import os
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.client.verify.saves import alarms_at, save


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced

    def __call__(self):
        """Makes this picklable in the place of a function."""


def own_function(path):
    pathlib.Path(path).touch()


CALLS = {
    "system": Call(os.system, "touch RAN"),
    "popen": Call(subprocess.Popen, ["touch", "RAN"]),
    "eval": Call(eval, "open('RAN', 'w')"),
    "a method": Call(pathlib.Path.touch, pathlib.Path("RAN")),
    "a bound method": Call(pathlib.Path("RAN").touch),
    "a partial": Call(Call(functools.partial, own_function, "RAN")),
    "through map": Call(list, Call(map, own_function, ["RAN"])),
    "through iter": Call(list, Call(iter, functools.partial(own_function, "RAN"), None)),
    "methodcaller": Call(Call(operator.methodcaller, "touch"), pathlib.Path("RAN")),
    "through torch": Call(torch._tensor._rebuild_from_type_v2, own_function, list, ("RAN",), {}),
    "numpy": Call(np.savetxt, "RAN", [1]),
    "the writer's own": Call(own_function, "RAN"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("writer", ["zip", "legacy", "dcp", 0, 4])
@pytest.mark.filterwarnings("ignore")
def test_code_is_reported_and_not_run(tmp_path, monkeypatch, call, writer):
    monkeypatch.chdir(tmp_path)
    if isinstance(writer, int):
        (tmp_path / "state.pkl").write_bytes(pickle.dumps({"extra": CALLS[call]}, writer))
    else:
        save({"w": torch.ones(2), "extra": CALLS[call]}, tmp_path, writer)
    assert [code for code, _ in alarms_at(tmp_path)] == ["unsafe_pickle"]
    assert not (tmp_path / "RAN").exists()


def test_code_before_a_break_in_the_pickle_is_still_reported(tmp_path):
    (tmp_path / "state.pt").write_bytes(pickle.dumps([CALLS["system"]], 2)[:-2] + b"\xff")
    assert [code for code, _ in alarms_at(tmp_path)] == ["unsafe_pickle", "bad_pickle"]


def test_verifying_imports_neither_torch_nor_boto3(tmp_path):
    save({"w": torch.ones(2)}, tmp_path)
    script = (
        "import sys; from trainkeep.cli import main; status = main(['verify', sys.argv[1]]);"
        "assert status == 0 and not {'torch', 'boto3', 'django'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
