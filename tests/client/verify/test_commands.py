import json

import torch

from tests.client.verify.saves import save
from trainkeep.cli import main


def run(capsys, *arguments):
    status = main([*map(str, arguments)])
    output = capsys.readouterr()
    return status, json.loads(output.out) if "--json" in arguments else output.out + output.err


def test_verify_exits_by_the_verdict(tmp_path, capsys):
    sound = save({"fc.weight": torch.randn(8, 8)}, tmp_path / "a")
    leapt = save({"fc.weight": torch.randn(8, 8) * 1e4}, tmp_path / "b")
    status, report = run(capsys, "verify", sound, "--json", "--rate-limit", "100MiB/s")
    assert (status, report["status"], report["format"]) == (0, "verified", "torch_zip")
    assert {"severity", "code", "file", "tensor", "message"} <= report["findings"][0].keys()

    status, text = run(capsys, "verify", leapt, "--baseline", sound)
    assert status == 1 and "state.pt: fc.weight" in text and "Key: value_leap:fc.weight" in text
    assert (
        run(capsys, "verify", leapt, "--baseline", sound, "--accept", "value_leap:fc.weight")[0]
        == 0
    )
    for arguments in (
        [tmp_path / "absent"],
        ["ftp://x"],
        [sound, "--baseline", tmp_path / "absent"],
    ):
        status, report = run(capsys, "verify", *arguments, "--json")
        assert (status, report["status"]) == (2, "unreachable")


def test_names_from_a_file_cannot_drive_the_terminal(tmp_path, capsys):
    path = save({"\x1b[2J.weight": torch.tensor([float("nan")])}, tmp_path)
    for command in ("verify", "inspect"):
        text = run(capsys, command, path)[1]
        assert "\\x1b[2J" in text and "\x1b" not in text


def test_inspect_reads_data_only_when_asked(tmp_path, capsys):
    path = save({"w": torch.tensor([[1.0, -3.0, float("inf")]]), "step": torch.tensor(9)}, tmp_path)
    status, listing = run(capsys, "inspect", path, "--json")
    assert (status, listing["step"]) == (0, 9)
    assert listing["tensors"][0] == {
        "file": "state.pt",
        "name": "w",
        "dtype": "float32",
        "shape": [1, 3],
    }
    row = run(capsys, "inspect", path, "--json", "--stats", "--digests")[1]["tensors"][0]
    assert (row["max_abs"], row["inf"], row["digest"][:7]) == (3, 1, "blake3:")
    assert "max 3, 1 Inf" in run(capsys, "inspect", path, "--stats")[1]


def test_diff_sees_one_value_and_sees_through_formats(tmp_path, capsys):
    state = {"a": torch.randn(700, 700), "b": torch.ones(2), "c": torch.ones(2), "d": torch.ones(2)}
    first = save(state, tmp_path / "first")
    assert run(capsys, "diff", first, save(state, tmp_path / "same", "safetensors"))[0] == 0
    state["a"][351, 77] += 1e-3
    state |= {"b": torch.ones(3), "e": state.pop("c")}
    status, result = run(capsys, "diff", first, save(state, tmp_path / "second"), "--json")
    changes = {row["name"]: row["change"] for row in result["different"]}
    assert (status, result["same"]) == (1, 1)
    assert changes == {"a": "values", "b": "shape", "c": "removed", "e": "added"}
    first.write_bytes(first.read_bytes()[:5000])
    assert run(capsys, "diff", first, tmp_path / "second")[0] == 2


def test_diff_names_a_damaged_file_once(tmp_path, capsys):
    path = tmp_path / "state.pt"
    path.touch()
    for uri in (path, tmp_path):
        assert main(["diff", str(uri), str(uri)]) == 2
        assert capsys.readouterr().err.count("state.pt") == 1
