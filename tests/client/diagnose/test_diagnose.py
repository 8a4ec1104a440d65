import bz2
import gzip
import hashlib
import io
import json
import lzma
import re
import subprocess
import sys
import tracemalloc
from datetime import datetime, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client.diagnose.cases import TIMEOUT, read_cases
from trainkeep.causes import CAUSES
from trainkeep.cli import main
from trainkeep.diagnose import (
    LogError,
    Signature,
    SignatureError,
    builtin_signatures,
    diagnose,
    diagnose_files,
    load_signatures,
    mask_secrets,
)
from trainkeep.diagnose.catalogue import PatternSet
from trainkeep.diagnose.fallback_rules import topics
from trainkeep.diagnose.reading import read_text

XID = "Mar  3 04:00:00 gpu217 kernel: NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus."
CRASH = f"step 1 loss 2.0\n{XID}\n[rank0]:{TIMEOUT.replace('[E ', '[E303 04:10:01.5 ')}\n"
NOW = datetime(2025, 6, 1, tzinfo=timezone.utc)


def steps(first, last):
    return "".join(
        f"step {step} loss 2.0 lr 0.0003 tokens/s 41000\n" for step in range(first, last)
    )


@pytest.mark.parametrize("case", read_cases(), ids=lambda case: f"{case.cause}: {case.name}")
def test_cause_and_node(case):
    found = diagnose(case.log)
    assert (found.cause, found.node) == (case.cause, case.node)


@pytest.mark.parametrize("signatures", [builtin_signatures, topics])
def test_both_engines_find_the_same_signatures(signatures, monkeypatch):
    logs = [case.log.encode() for case in read_cases()]
    answers = []
    for patience in (float("inf"), -1):
        monkeypatch.setattr("trainkeep.diagnose.catalogue._WARM_UP_SECONDS", patience)
        patterns = PatternSet(signatures())
        answers.append([patterns.matching(log) for log in logs])
    assert answers[0] == answers[1]
    assert sum(map(bool, answers[0])) > len(logs) / 2


def test_signatures_too_many_for_the_prefilter_still_match(monkeypatch):
    monkeypatch.setattr("trainkeep.diagnose.catalogue._WARM_UP_SECONDS", -1)
    wordings = [hashlib.sha256(str(number).encode()).hexdigest() for number in range(500)]
    signatures = [Signature(f"s{n}", f"rank [0-3]: {text}") for n, text in enumerate(wordings)]

    found = PatternSet(signatures).matching(f"rank 2: {wordings[7]}".encode())

    assert found == [signatures[7]]


@pytest.mark.parametrize(
    "setting", ['"warmup_steps": 2,', "max_steps = 3", "Total optimization steps = 4", "iters: 2"]
)
def test_a_number_of_steps_is_no_step_time(setting):
    steady = "".join(f"step {step} loss 2.0 step_time 90.0\n" for step in range(4))
    assert diagnose(f"{setting}\n{steady}").cause == "none"


@pytest.mark.parametrize(
    "line",
    [
        "Iteration:  40%|####      | {step}/9000 [1:00:00<11:{minute}:00,  3.00s/it]",
        "step 400 micro-batch {step} eta: 11:{minute}:00 tokens/s 41000",
    ],
)
def test_the_time_left_is_no_time_stamp(line):
    log = "\n".join(line.format(step=3600 + n, minute=50 - n) for n in range(6))
    assert diagnose(log).cause == "none"


@pytest.mark.parametrize("name", ["cases.jsonl", "field_cases.jsonl"])
def test_reference_cases(shared, name):
    cases = [json.loads(line) for line in (shared / "logs" / name).read_text().splitlines()]
    found = [(case, diagnose(case["log"])) for case in cases]
    assert [c["id"] for c, one in found if one.cause not in (c["cause"], *c["also_ok"])] == []
    assert [c["id"] for c, one in found if one.node != c.get("node")] == []


@pytest.mark.parametrize(
    ("name", "cause", "counts"),
    [
        ("dmesg-with-xid-119.log", "gpu", {"Xid 119": 5}),
        ("dmesg-iso-xid-13-43-oom.log", "software", {"Xid 13": 16, "Xid 43": 1}),
        ("dmesg-xid-79-sxid-20034.log", "gpu", {"Xid 79": 1, "SXid 20034": 8}),
        ("dmesg-iso-nccl-segfault.log", "software", {}),
        ("kmsg.1.log", "none", {}),
        ("kmsg.2.peermem.log", "none", {}),
    ],
)
def test_every_xid_in_real_kernel_logs(shared, name, cause, counts):
    found, seen = diagnose_files([shared / "data/dmesg" / name]), {}
    for xid in found.xids:
        seen[f"{xid.kind} {xid.code}"] = seen.get(f"{xid.kind} {xid.code}", 0) + xid.count
    assert (found.cause, found.node, seen) == (cause, None, counts)
    for code in counts:
        assert any(f"): {code.split()[1]}," in line.text for line in found.evidence)


def test_times_and_whether_only_the_timeout_noticed():
    found = diagnose(CRASH, zone="Asia/Shanghai", now=NOW)
    assert found.title == "GPU fell off the bus (Xid 79) on gpu217"
    assert found.occurred_at.isoformat() == "2025-03-02T20:00:00+00:00"
    assert (found.detected_at - found.occurred_at).total_seconds() == 601.5
    assert found.timeout_only
    assert [(line.line, line.text) for line in found.evidence][0] == (2, XID)

    at_once = diagnose("[rank7]: RuntimeError: CUDA error: uncorrectable ECC error encountered")
    assert (at_once.rank, at_once.timeout_only, at_once.occurred_at) == (7, False, None)


def test_a_hang_began_a_timeout_before_it_was_noticed():
    found = diagnose(f"2025-03-03 04:10:00 [rank0]:{TIMEOUT}")
    assert (found.cause, found.rank, found.occurred_at.minute) == ("hang", None, 0)


@pytest.mark.parametrize(
    "pack",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress((text + TIMEOUT * 9).encode())[:-12],
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-32")),
        lambda text: text.replace("loss", "损失 loss").encode("gbk"),
        lambda text: text.replace("loss", "coût loss").encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("Xid", "\x1b[1;31mXid\x1b[0m"),
        lambda text: "\0" * 5000 + text,
        lambda text: "\n".join(json.dumps({"log": f"{line}\n"}) for line in text.splitlines()),
        io.StringIO,
    ],
)
def test_packing_and_encoding_change_nothing(pack):
    found = diagnose(pack(CRASH))
    assert (found.cause, found.node) == ("gpu", "gpu217")
    assert (found.evidence[0].line, found.evidence[0].text) == (2, XID)


def test_a_cut_byte_costs_one_character_and_not_the_line():
    line = "训练中断 45%|████▌ | 显卡掉线\n".encode()
    assert read_text(line[:2] + line[3:]) == "\ufffd练中断 45%|████▌ | 显卡掉线\n"


@pytest.mark.parametrize(
    "encoding, words", [("gbk", "显卡掉线"), ("cp1251", "сбой"), ("shift_jis", "故障です")]
)
def test_a_named_encoding_is_used_unless_the_log_is_marked_or_is_text(encoding, words):
    line = f"{XID} {words}"
    for log in (line.encode(encoding), line.encode("utf-16"), line, io.StringIO(line)):
        assert diagnose(log, encoding=encoding).evidence[0].text == line


def test_an_unknown_encoding_is_refused():
    with pytest.raises(LogError, match="'klingon' is not an encoding"):
        diagnose(b"", encoding="klingon")


def test_one_line_in_the_middle_of_a_long_log_is_found_in_bounded_memory(tmp_path):
    log = tmp_path / "long.log"
    log.write_text(steps(0, 200_000) + XID + f"\n[rank1]:{TIMEOUT}" * 60_000)
    tracemalloc.start()
    found = diagnose_files([log])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.cause, found.evidence[0].line) == ("gpu", 200_001)
    assert peak < log.stat().st_size / 4


def test_the_fault_that_ended_a_long_run_wins_over_those_it_survived():
    oom = "torch.OutOfMemoryError: CUDA out of memory\n"
    survived = "".join(oom + steps(start, start + 3000) for start in range(0, 30_000, 3000))
    assert diagnose(survived).cause == "none"
    found = diagnose(survived + oom + f"[rank1]:{TIMEOUT}\n" * 5000)
    assert (found.cause, found.evidence[0].line) == ("gpu_oom", 30_011)


def test_a_progress_bar_that_never_ends_its_line():
    bar = "".join(f"\r{step}/90000 [01:00<02:00,  2.00it/s, loss=1.9]" for step in range(9000))
    found = diagnose(f"start\n{bar}OSError: [Errno 28] No space left on device\n")
    assert (found.cause, found.evidence[0].line) == ("storage", 2)


def test_the_frame_that_tells_may_lie_far_above_the_exception():
    frames = '  File "/env/kit/wrap.py", line 1, in inner\n    return call()\n' * 60
    log = (
        f'Traceback (most recent call last):\n  File "a.py", line 1, in resume\n{frames}EOFError\n'
    )
    assert diagnose(log).cause == "checkpoint"


def test_an_optional_file_that_is_not_found_is_no_fault():
    assert diagnose("INFO loading\nencoder/model.safetensors not found\n").cause == "none"


def test_a_fault_that_the_job_got_over_is_marked():
    found = diagnose(f"{XID}\nResuming from /ckpt/9\n{steps(9, 12)}")
    assert (found.cause, found.recovered) == ("gpu", True)


def test_one_file_a_rank(tmp_path):
    (tmp_path / "rank_0.log").write_text(f"2025-03-03 04:10:00 {TIMEOUT}\n")
    (tmp_path / "rank_9.log.gz").write_bytes(
        gzip.compress(b"2025-03-03 04:00:00 RuntimeError: CUDA error: uncorrectable ECC error\n")
    )
    (tmp_path / "launcher.log").write_text("  host      : dgx2\n  rank      : 9 (local_rank: 1)\n")
    (tmp_path / "train.py").write_text("print('CUDA out of memory')\n")
    found = diagnose_files([tmp_path])
    assert (found.cause, found.rank, found.node) == ("gpu_memory", 9, "dgx2")
    assert found.evidence[0].file.endswith("rank_9.log.gz")


@pytest.mark.slow
def test_a_real_torchrun_crash(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import io, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1:\n"
        "    torch.save(torch.ones(999), saved := io.BytesIO())\n"
        "    torch.load(io.BytesIO(saved.getvalue()[:2000]))\n"
        "dist.barrier()\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    crash = subprocess.run([*launcher, *rendezvous, script], capture_output=True)
    found = diagnose(crash.stderr)
    assert (found.cause, found.rank) == ("checkpoint", 1), crash.stderr.decode()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([line for case in read_cases() for line in case.log.splitlines()])
        | st.text(max_size=30),
        max_size=12,
    ),
    st.binary(max_size=20),
)
def test_any_mixture_of_lines_gets_an_answer(lines, noise):
    found = diagnose("\n".join(["Not an archive's first bytes", *lines]).encode() + noise)
    assert found.cause in {*CAUSES, "none"}
    assert found.evidence or found.cause in ("none", "unknown")
    json.dumps(found.to_dict(), ensure_ascii=False).encode()


def test_what_cannot_be_read_is_named():
    with pytest.raises(LogError, match="zip archive"):
        diagnose(b"PK\x03\x04....")
    with pytest.raises(LogError, match="over the limit of 1 MiB"):
        diagnose(gzip.compress(b"x\n" * 2**22), limit=2**20)


@pytest.mark.parametrize(
    "line",
    [
        "export HF_TOKEN=SECRETSECRET",
        "AWS_SECRET_ACCESS_KEY: SECRET/SECRET+1",
        '{"wandb_api_key": "SECRETSECRET", "lr": 1}',
        r'{"log": "{\"password\": \"SECRET SECRET\"}"}',
        "train.py --hub-token SECRETSECRET --lr 1",
        "  hf_token ........................ SECRETSECRET",
        "Authorization: Bearer SECRET.SECRET",
        "redis://:SECRET@cache:6379/0",
        "postgres://me:SECRET@SECRET@db/x",
        "GET /k?X-Amz-Signature=SECRET&x=1",
        "using hf_" + "SECRET" * 6,
        "using tk_" + "SECRET" * 8,
        "-----BEGIN RSA PRIVATE KEY-----\nSECRET\nSECRET\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_masked(line):
    masked = mask_secrets(f"before\n{line}\nafter")
    assert "SECRET" not in masked.replace("AWS_SECRET_", "")
    assert masked.count("\n") == line.count("\n") + 2 and masked.endswith("after")
    assert mask_secrets(masked) == masked


def test_what_only_sounds_secret_is_kept():
    text = "tokens/s: 41000 ms/token: 12.5 pad_token=<|endoftext|> hub_token=None KeyError: 'lr' 中"
    assert mask_secrets(text) == text
    assert mask_secrets("caf\udce9 password=abc") == "caf\udce9 password=[masked]"


def test_evidence_is_masked():
    (line,) = diagnose("ValueError: bad login with password=hunter2hunter2").evidence
    assert line.text == "ValueError: bad login with password=[masked]"


def test_builtin_signatures_are_sound():
    signatures = builtin_signatures() + topics()
    ids = [signature.id for signature in signatures]
    assert len(ids) == len(set(ids))
    for signature in signatures:
        signature.check()
        assert set(signature.clears) <= set(ids)
        assert signature.title or not signature.names_cause


def test_own_signatures_win_and_cannot_backtrack():
    own = [
        Signature("pdu", r"pdu of (?P<node>\S+) tripped", "host"),
        Signature("nested", r"^(a+)+$", "software"),
        Signature("xid-79", "fallen off", role="benign"),
    ]
    found = diagnose(f"{XID}\n{'a' * 5000}!\nPDU of r9 tripped\n", own)
    assert (found.cause, found.node, found.signature) == ("host", "r9", "pdu")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("pattern = '(?<=a)b'", "no look-around"),
        ("pattern = 'x*'", "matches an empty line"),
        ("pattern = 'a.{0,999}b'", "too complex"),
        ("pattern = 'a'\ncause = 'gremlins'", "cause 'gremlins' is not one of"),
        ("patern = 'a'", "'patern' is not a field"),
        ("pattern = 3", "must be text"),
        ("", "lacks pattern"),
    ],
)
def test_a_bad_signature_file_is_refused_with_the_reason(tmp_path, fields, reason):
    (tmp_path / "own.toml").write_text(f"[[signature]]\nid = 'mine'\n{fields}\n")
    with pytest.raises(SignatureError, match=f"signature mine: .*{re.escape(reason)}"):
        load_signatures(tmp_path / "own.toml")


def test_the_command(tmp_path, capsys):
    answer = subprocess.run(
        [sys.executable, "-m", "trainkeep", "diagnose", "-", "--json"],
        input=gzip.compress(CRASH.encode()),
        capture_output=True,
        check=True,
    )
    found = json.loads(answer.stdout)
    assert (found["cause"], found["node"], found["evidence"][0]["line"]) == ("gpu", "gpu217", 2)
    assert "Drain the node" in found["advice"]

    (tmp_path / "job.log").write_text(CRASH)
    assert main(["diagnose", str(tmp_path / "job.log")]) == 0
    assert f"line 2: {XID}" in capsys.readouterr().out
    assert main(["diagnose", str(tmp_path / "absent.log")]) == 1
    assert "No such file" in capsys.readouterr().err


def test_no_break_spaces_read_as_spaces():
    line = "gpu7 kernel: NVRM: Xid (PCI:0000:3b:00): 48, pid=1, DBE"
    found = diagnose(line.replace(" ", "\N{NO-BREAK SPACE}"))

    assert (found.cause, found.node) == ("gpu_memory", "gpu7")
