import pytest

from tests.client.diagnose.cases import TIMEOUT
from trainkeep.cli import main
from trainkeep.diagnose import Signature, diagnose, diagnose_logs

XID = "gpu7 kernel: NVRM: Xid (PCI:0000:9b:00): 79, GPU has fallen off the bus."
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
LINK = "gpu7 kernel: mlx5_core 0000:5e:00.0 ib0: Link down"


def summary(host, rank):
    return f"  host      : {host}\n  rank      : {rank} (local_rank: 1)\n"


@pytest.mark.parametrize(
    ("log", "cause", "node"),
    [
        (f"{XID}\n{TIMEOUT}", "gpu", "gpu7"),
        ("srun: error: Node failure on gpu7", "host", "gpu7"),
        (f"[rank9]: {ECC}\n{summary('gpu7', 9)}", "gpu_memory", "gpu7"),
        (ECC, "gpu_memory", None),
        ("OSError: [Errno 28] No space left on device", "storage", None),
    ],
)
def test_a_specific_message_is_proof(log, cause, node):
    found = diagnose(log)
    assert (found.cause, found.node, found.sure) == (cause, node, True)


@pytest.mark.parametrize(
    ("log", "cause", "node"),
    [
        pytest.param("step 1 loss 2.0", "none", None, id="healthy"),
        pytest.param("KeyError: 'a'\nImportError: no b", "software", None, id="another bug"),
        pytest.param(TIMEOUT, "hang", None, id="a timeout"),
        pytest.param(f"{LINK}\n{TIMEOUT}", "network", "gpu7", id="a warning"),
        pytest.param("host=gpu7 ERROR the accelerator is unhealthy", "gpu", "gpu7", id="a topic"),
        pytest.param("host=gpu7 RuntimeError: CUDA unknown error", "gpu", "gpu7", id="a symptom"),
        pytest.param(
            f"{ECC}\nsrun: error: gpu7: task 1: Exited with exit code 1",
            "gpu_memory",
            "gpu7",
            id="a node found by elimination",
        ),
        pytest.param(
            f"{summary('gpu3', 9)}[rank9]: {ECC}\n{summary('gpu7', 9)}",
            "gpu_memory",
            "gpu7",
            id="a rank that was on two nodes",
        ),
        pytest.param(
            f"[default1]:{ECC}\n{summary('gpu7', 1)}", "gpu_memory", "gpu7", id="a local rank"
        ),
    ],
)
def test_a_likely_reading_is_no_proof(log, cause, node):
    found = diagnose(log)
    assert (found.cause, found.node, found.sure) == (cause, node, False)


def test_a_signature_can_say_that_it_proves_nothing():
    own = [Signature("pdu", r"pdu of (?P<node>\S+) hums", "host", sure=False)]
    found = diagnose("PDU of r9 hums", own)
    assert (found.node, found.sure) == ("r9", False)


@pytest.mark.parametrize(("log", "shown"), [(XID, "sure      yes"), (LINK, "sure      no")])
def test_the_command_says_how_sure_it_is(tmp_path, capsys, log, shown):
    (tmp_path / "job.log").write_text(log)
    main(["diagnose", str(tmp_path / "job.log")])
    assert shown in capsys.readouterr().out


BUG = "2026-03-03 04:00:05 Traceback (most recent call last):\nKeyError: 'labels'"
STEPS = "step 1 loss 2.0\nstep 2 loss 1.9\n"
EXIT = "srun: error: gpu7: task 0: Exited with exit code 1"
LAUNCH = "Setting OMP_NUM_THREADS environment variable for each process to be 1"


@pytest.mark.parametrize(("day", "cause"), [("01-02", "software"), ("03-03", "gpu")])
def test_a_kernel_line_from_long_before_the_job_is_not_blamed(day, cause):
    kernel = f"2026-{day} 04:00:00 {XID}"
    for found in diagnose(f"{kernel}\n{BUG}"), diagnose_logs([("dmesg", kernel), ("out", BUG)]):
        assert (found.cause, found.sure) == (cause, cause == "gpu")


def test_a_fault_before_a_hang_of_days_is_still_blamed():
    end = "slurmstepd: error: *** JOB 1 ON gpu1 CANCELLED AT 2026-03-06T04:00:00 DUE TO TIME LIMIT"
    assert diagnose(f"2026-03-03 04:00:00 {XID}\n{end}").cause == "gpu"


@pytest.mark.parametrize(("steps", "cause"), [(STEPS, "software"), ("", "gpu")])
def test_a_start_after_sruns_exit_line_is_a_new_launch_unless_a_node_was_slow(steps, cause):
    found = diagnose(f"{steps}{XID}\n{EXIT}\n{LAUNCH}\nKeyError: 'labels'")
    assert (found.cause, found.sure) == (cause, cause == "gpu")


@pytest.mark.parametrize(
    ("line", "cause", "sure"),
    [
        ('prompt: What does "NVRM: Xid 79, GPU has fallen off the bus" mean?', "none", False),
        ('the check said "NVRM: Xid 79, GPU has fallen off the bus"', "gpu", False),
        (XID, "gpu", True),
    ],
)
def test_a_quoted_fault_proves_nothing_in_a_run_that_completes(line, cause, sure):
    found = diagnose(f"{STEPS}{line}\nTraining completed successfully.")
    assert (found.cause, found.sure) == (cause, sure)
