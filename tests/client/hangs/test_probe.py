import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.support.waiting import wait_until
from trainkeep.hangs import probe, processes
from trainkeep.hangs.progress import movement
from trainkeep.hangs.sampling import take_sample

OBEY = "import sys\nprint(flush=True)\nfor line in sys.stdin: exec(line); print(flush=True)"


@pytest.fixture
def probes(tmp_path):
    return tmp_path / "probes"


def environment(probes, **variables):
    base = {**os.environ, **variables}
    return {**base, **probe.environment(probes, base)}


class Command:
    """A Python process that runs each line that it is given."""

    def __init__(self, process, probes):
        self.process, self.probes = process, probes
        process.stdout.readline()

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "\n"

    def sample(self, timeout=60):
        return take_sample(self.probes, self.process.pid, "n1", timeout)


@pytest.fixture
def start(probes):
    with contextlib.ExitStack() as stack:

        def start(*before, flags=(), **variables):
            process = subprocess.Popen(
                [*before, sys.executable, *flags, "-c", OBEY],
                env=environment(probes, **variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return Command(process, probes)

        yield start


def test_the_users_own_sitecustomize_and_path_still_work(probes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = (
        "import sitecustomize, sys; print(sitecustomize.MARK, sys.path[1], 'torch' in sys.modules)"
    )

    done = subprocess.run(
        [sys.executable, "-c", code],
        env=environment(probes, PYTHONPATH=str(tmp_path)),
        capture_output=True,
        text=True,
    )

    assert (done.stdout, done.stderr) == (f"theirs {tmp_path} False\n", "")
    assert list(probes.iterdir()) == []


def test_a_program_runs_though_the_probes_folder_is_gone(probes):
    variables = environment(probes)
    probes.rmdir()

    done = subprocess.run([sys.executable, "-c", "print(1)"], env=variables, capture_output=True)

    assert (done.stdout, done.stderr) == (b"1\n", b"")


def test_the_recorder_is_turned_on_unless_the_user_chose(probes):
    assert int(probe.environment(probes, {})["TORCH_FR_BUFFER_SIZE"]) > 0
    chosen = probe.environment(probes, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"})
    assert not [name for name in chosen if name.startswith("TORCH")]


def test_a_rank_is_told_from_its_shell_and_its_worker(start):
    command = start("sh", "-c", '"$@"; true', "sh", RANK="5", WORLD_SIZE="8")
    command.do(
        "import os, subprocess as s; w = s.Popen([sys.executable, '-c', 'input()'], stdin=-1)"
    )
    _, rank, _ = processes.tree(command.process.pid)

    [found] = command.sample()["ranks"]

    assert (found["rank"], found["pid"], found["answered"]) == (5, rank.pid, True)
    assert found["stack"][-1] == ["<string>", 3, "<module>"]


def test_a_stopped_rank_is_not_waited_for(start):
    command = start(RANK="3")
    command.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: processes.tree(command.process.pid)[0].state == "T")

    [found] = command.sample(timeout=10**6)["ranks"]

    assert (found["rank"], found["frozen"], found["answered"]) == (3, True, False)


def test_a_process_without_the_probe_gets_no_signal(start):
    command = start(flags=["-I"], RANK="0")

    [found] = command.sample(timeout=0.05)["ranks"]

    assert not found["asked"]
    command.do("'still alive'")


def test_the_probe_keeps_out_of_a_file_that_took_its_descriptor(start, tmp_path):
    command = start()
    command.sample()
    data = tmp_path / "data"
    data.write_text("precious")
    command.do(f"import os; os.closerange(3, 99); fs = [open('{data}', 'r+') for _ in range(4)]")

    command.sample(timeout=0.1)
    command.sample(timeout=0.1)

    command.do("assert [f.read() for f in fs] == ['precious'] * 4")


def test_a_save_is_progress_but_logs_and_the_probe_are_not(start, tmp_path):
    command = start()
    command.do(f"log = open('{tmp_path}/train.log', 'w'); print('start', file=log, flush=True)")
    before = command.sample()
    command.do("for _ in range(200): print('waiting', file=log, flush=True)")
    chatter = command.sample()
    command.do(f"open('{tmp_path}/model.pt', 'wb').write(bytes(20 << 20))")
    saved = command.sample()

    assert not movement([before], [chatter]).io
    assert movement([chatter], [saved]).io
    assert movement([before], [saved]).collectives is None
    assert abs(command.sample()["io_bytes"] - saved["io_bytes"]) < 50


def test_a_save_that_only_trickles_is_progress(start, tmp_path):
    command = start()
    command.do(f"file = open('{tmp_path}/model.pt', 'wb', 0); file.write(b'a')")
    before = command.sample()
    command.do("file.write(b'b')")

    assert movement([before], [command.sample()]).io


def test_computing_shows_as_cpu(start):
    command = start()
    before = command.sample()
    command.do("import time; t = time.process_time() + 0.3")
    command.do("while time.process_time() < t: pass")

    after = command.sample()

    assert after["cpu_seconds"] - before["cpu_seconds"] > 0.2
