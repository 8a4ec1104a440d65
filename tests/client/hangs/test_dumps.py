import json
import os
import pickle

import pytest

from trainkeep.cli import main


def dump(count, *, state="scheduled", retired=False, size=None, **more):
    entry = {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": count,
        "profiling_name": "nccl:all_reduce",
        "state": state,
        "retired": retired,
    }
    config = {"0": {"name": "0", "ranks": str(list(range(size)))}} if size else {}
    return {"version": "2.4", "pg_config": config, "entries": [entry], **more}


def finished(count, **more):
    return dump(count, state="completed", retired=True, **more)


def write(folder, dumps):
    folder.mkdir(exist_ok=True)
    for rank, one in dumps.items():
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(one))


@pytest.fixture
def diagnose(capsys, tmp_path):
    def diagnose():
        assert main(["diagnose", "--json", str(tmp_path)]) == 0
        return json.loads(capsys.readouterr().out)

    return diagnose


def test_the_last_rank_is_missed_though_no_file_hints_at_it(tmp_path, diagnose):
    write(tmp_path, {rank: dump(5, size=600) for rank in range(599)})

    answer = diagnose()

    assert answer["rank"] == 599
    assert answer["hang"]["summary"].startswith("Rank 599 left no readable dump")


@pytest.mark.parametrize("kept", [0, 40])
def test_a_dump_that_was_cut_short_counts_as_missing(tmp_path, diagnose, kept):
    write(tmp_path, {rank: dump(5) for rank in range(3)})
    os.truncate(tmp_path / "nccl_trace_rank_2", kept)

    answer = diagnose()

    assert (answer["rank"], answer["hang"]["dumps_unreadable"]) == (2, 1)


def test_a_few_dumps_of_a_large_job_accuse_nobody(tmp_path, diagnose):
    write(tmp_path, {rank: dump(5, size=64) for rank in range(8)})

    assert diagnose()["hang"]["ranks"] == []


def test_a_pickle_is_not_run(tmp_path, diagnose):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, {0: dump(5, extra=Trap()), 1: finished(4)})

    assert diagnose()["rank"] == 1
    assert not (tmp_path / "ran").exists()


def test_the_dumps_of_a_healthy_job_show_no_hang(tmp_path, diagnose):
    write(tmp_path, {0: finished(5), 1: finished(6)})

    assert diagnose()["cause"] == "none"


def test_after_a_timeout_on_gloo_the_counts_give_a_likely_culprit(tmp_path, diagnose):
    write(tmp_path, {rank: dump(count, retired=True) for rank, count in enumerate([5, 4, 5])})

    answer = diagnose()

    assert (answer["rank"], answer["sure"]) == (1, False)


def test_a_cause_in_the_logs_beside_the_dumps_comes_first(tmp_path, diagnose):
    write(tmp_path / "traces", {0: dump(5), 1: finished(4)})
    (tmp_path / "gpu07.dmesg").write_text("NVRM: Xid (PCI:0000:9a:00): 79, fallen off the bus.\n")

    answer = diagnose()

    assert (answer["cause"], answer["node"], answer["hang"]["ranks"]) == ("gpu", "gpu07", [1])


def test_only_the_newest_attempts_dumps_are_read(tmp_path, diagnose):
    write(tmp_path / "a", {0: dump(5), 1: finished(4)})
    write(tmp_path / "b", {0: finished(8), 1: dump(9)})
    for path in (tmp_path / "a").iterdir():
        os.utime(path, (0, 0))

    assert diagnose()["rank"] == 0


def test_json_that_is_no_dump_is_read_as_a_log(tmp_path, diagnose):
    (tmp_path / "worker_0.json").write_text('{"entries": 3, "message": "CUDA out of memory."}\n')

    answer = diagnose()

    assert answer["cause"] == "gpu_oom"
    assert "hang" not in answer
