"""Jobs of one or more real processes. Forking them saves seconds of imports for each."""

import atexit
import os
import re
import runpy
import signal
import sys
import traceback

import torch

from tests.support.paths import ROOT
from tests.support.waiting import free_port, wait_until

EXAMPLES = ROOT / "examples"


class Job:
    def __init__(self, processes, logs):
        self.processes = processes
        self._logs = logs

    @property
    def output(self):
        return "".join(log.read_text() for log in self._logs if log.exists())

    @property
    def digest(self):
        return re.search(r"final weights (\S+)", self.output)[1]

    def wait_for(self, line):
        """Until every rank has printed it."""

        def all_printed():
            return self.output.splitlines().count(line) == len(self.processes)

        wait_until(lambda: all_printed() or not self.processes[0].is_alive(), 240)
        assert all_printed(), self.output

    def wait(self, status=0):
        """The status is that of every rank; None accepts any."""
        for process in self.processes:
            process.join(240)
        found = {process.exitcode for process in self.processes}
        assert None not in found and (status is None or found == {status}), f"{found} {self.output}"
        return self

    def wait_for_a_death(self):
        """And then end the other ranks, as a launcher does."""

        def killed():
            return any(process.exitcode == -signal.SIGKILL for process in self.processes)

        # A rank that has nothing left to do may end before the one that is killed.
        wait_until(lambda: killed() or not any(each.is_alive() for each in self.processes), 240)
        assert killed(), self.output
        self.kill()
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


class Launcher:
    def __init__(self, context, logs):
        self._context = context
        self._logs = logs
        self._jobs = []
        logs.mkdir()

    def __call__(self, target, *arguments, ranks=1, env=None, before=None):
        """`target` is an example's file name, or a function; `before` runs first on each rank."""
        port, processes, logs = free_port(), [], []
        for rank in range(ranks):
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            if ranks > 1:
                environment |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_RANK": "0"}
                environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
                environment |= {"TRAINKEEP_NODE": f"{os.environ.get('TRAINKEEP_RUN', 'n')}-{rank}"}
                environment |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "1"}
                environment |= {"GROUP_RANK": str(rank), "GROUP_WORLD_SIZE": str(ranks)}
                environment |= {"TORCHELASTIC_RUN_ID": "none"}
            logs.append(self._logs / f"{len(self._jobs)}-{rank}.log")
            work = (target, arguments, before, environment | (env or {}), logs[-1])
            processes.append(self._context.Process(target=_main, args=work))
            processes[-1].start()
        self._jobs.append(Job(processes, logs))
        return self._jobs[-1]

    def kill_all(self):
        for job in self._jobs:
            job.kill()


def _main(target, arguments, before, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    atexit._clear()
    try:
        if before:
            before()
        if isinstance(target, str):
            sys.argv = [target, *map(str, arguments)]
            runpy.run_path(str(EXAMPLES / target), run_name="__main__")
        else:
            if "RANK" in environment:
                torch.distributed.init_process_group("gloo")
            target(*arguments)
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
        sys.exit(1)
    finally:
        # As the interpreter would; a forked process leaves without running them.
        atexit._run_exitfuncs()
