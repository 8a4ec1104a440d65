"""A real Slurm with accounting on this one machine. It needs root.

Slurm's daemons listen on every address, so they get a network namespace that has only loopback.
Whatever talks to them or to their jobs, trainkeep's server included, starts inside `entered()`.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.network import PrivateNetwork
from tests.support.services import NotInstalled
from tests.support.waiting import wait_until

_PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd")
GPUS_PER_NODE = 2
CLUSTER = "lab"


class Slurm:
    """A context manager. The nodes are n1, n2 and so on. Jobs in `urgent` preempt the others."""

    def __init__(self, nodes=4):
        self.path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=self.path)]:
            raise NotInstalled(f"needs a real Slurm, and so {', '.join(missing)}")
        self._network = PrivateNetwork()
        self.entered = self._network.entered
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.env = {"SLURM_CONF": str(self.directory / "slurm.conf")}
        self._daemons = {}
        self.free = list(self.nodes)

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(Exception):
            self.cancel_all()
        for name in reversed(list(self._daemons)):
            self.stop(name)
        self._network.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def run(self, *command, env=None, check=True, **options):
        """Run a command inside, and return its output. Slurm's times are in Unix seconds."""
        environment = {**(env or os.environ), **self.env, "SLURM_TIME_FORMAT": "%s"}
        environment["PATH"] = f"{environment['PATH']}:/usr/sbin:/sbin"
        with self.entered():
            done = subprocess.run(
                [*map(str, command)], env=environment, capture_output=True, text=True, **options
            )
        assert not check or done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def take(self, count):
        """Nodes that no other caller has had."""
        return [self.free.pop(0) for _ in range(count)]

    def submit(self, script, *options, **how):
        """Returns the job's id."""
        return self.run("sbatch", "--parsable", *options, input=f"#!/bin/bash\n{script}\n", **how)

    def is_queued(self, job):
        return bool(self.run("squeue", "--noheader", f"--jobs={job}", check=False))

    def states(self, job):
        """What the accounting says of each of its starts."""
        table = self.run("sacct", "-XDnP", f"--jobs={job}", "--format=State")
        return [line.split()[0] for line in table.splitlines()]

    def set_node(self, node, state, reason=None):
        because = [f"Reason={reason}"] if reason else []
        self.run("scontrol", "update", f"NodeName={node}", f"State={state}", *because)

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"), 60, "Slurm's jobs to end")

    def start(self, name):
        """Start `slurmdbd`, `slurmctld`, or a node's slurmd."""
        self._spawn(name, *(["slurmd", "-N", name] if name in self.nodes else [name]), "-D")

    def stop(self, name, kill=False):
        daemon = self._daemons.pop(name)
        daemon.kill() if kill else daemon.terminate()
        try:
            daemon.wait(30)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()

    def await_answer(self, *command):
        wait_until(lambda: self.run(*command, check=False), 120, " ".join(command))

    def _spawn(self, name, program, *arguments):
        with self.entered(), (self.directory / f"{name}.log").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                [shutil.which(program, path=self.path), *arguments],
                env={"PATH": self.path, **self.env},
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _start(self):
        home = self.directory
        self._write_settings()
        self.run("mungekey", "--create", f"--keyfile={home}/key")
        files = (f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed"))
        self._spawn("munged", "munged", "--foreground", "--force", f"--socket={home}/munge", *files)
        # A MariaDB that starts deletes the temporary tables of any other in the same directory.
        database = ("--no-defaults", "--user=root", f"--datadir={home}/mariadb", f"--tmpdir={home}")
        self.run("mariadb-install-db", *database)
        self._spawn(
            *("mariadbd", "mariadbd", *database, f"--socket={home}/mariadb.sock"),
            *("--bind-address=127.0.0.1", "--skip-grant-tables"),
            "--innodb-flush-log-at-trx-commit=0",
        )
        self.await_answer("mariadb-admin", "--no-defaults", "-S", f"{home}/mariadb.sock", "ping")
        self.start("slurmdbd")
        self.await_answer("sacctmgr", "list", "cluster")
        for name in ("slurmctld", *self.nodes):
            self.start(name)
        idle = ("sinfo", "--noheader", "--partition=train", "--states=idle", "--format=%D")
        wait_until(lambda: self.run(*idle, check=False) == str(len(self.nodes)), 120, "idle nodes")

    def _write_settings(self):
        home, host, count = self.directory, socket.gethostname().split(".")[0], len(self.nodes)
        shared = {"SlurmUser": "root", "AuthInfo": f"socket={home}/munge,cred_expire=5"}
        files = {
            "slurm.conf": {
                **shared,
                "ClusterName": CLUSTER,
                "SlurmctldHost": f"{host}(127.0.0.1)",
                "StateSaveLocation": home / "controller",
                "SlurmdSpoolDir": home / "%n",
                "SlurmctldPidFile": home / "slurmctld.pid",
                "SlurmdPidFile": home / "%n.pid",
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePass": home / "munge",
                "AccountingStorageTRES": "gres/gpu",
                "GresTypes": "gpu",
                # No cgroups, and more nodes than the machine has cores.
                "ProctrackType": "proctrack/linuxproc",
                "SelectType": "select/cons_tres",
                "SelectTypeParameters": "CR_CPU",
                "SlurmdParameters": "config_overrides",
                # Short waits, so that a day takes minutes.
                "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,sched_min_interval=0",
                "SlurmdTimeout": 20,
                "KillWait": 30,
                "ReturnToService": 0,
                "PreemptType": "preempt/partition_prio",
                "PreemptMode": "REQUEUE",
                "NodeName": f"n[1-{count}] NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 "
                f"Port=[18001-{18000 + count}] Gres=gpu:{GPUS_PER_NODE}",
                "PartitionName": "train Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE\n"
                "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF "
                "OverSubscribe=EXCLUSIVE",
            },
            "slurmdbd.conf": {
                **shared,
                "DbdHost": "localhost",
                "PidFile": home / "slurmdbd.pid",
                "StorageType": "accounting_storage/mysql",
                "StorageHost": "127.0.0.1",
                "StorageUser": "root",
            },
            # Slurm counts any device file as a GPU.
            "gres.conf": {"Name": "gpu File=/dev/zero\nName=gpu File=/dev/full"},
        }
        for name, settings in files.items():
            (home / name).write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
            (home / name).chmod(0o600)
        for name in ("controller", *self.nodes):
            (home / name).mkdir()
