"""Time `trainkeep slurm sync --all-jobs` on a real Slurm, beside `sacct` printing the same rows.

python -m benchmarks.slurm_sync [--rows 100000] [--reported 200]

It needs root and the packages that .ci/install-servers installs. One real job's row is copied
inside Slurm's database, with new ids, times and states.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime

from tests.support.server import Server
from tests.support.slurm import CLUSTER, Slurm
from tests.support.waiting import wait_until

FIRST_ID = 1_000
# As slurm.h numbers them: mostly COMPLETED, then CANCELLED, FAILED, TIMEOUT and PREEMPTED.
STATES = [3] * 14 + [4, 4, 5, 5, 6, 8]


def fill_accounting(slurm, rows, began):
    job = slurm.submit("true", "--nodes=2", "--gres=gpu:2", "--output=/dev/null")
    wait_until(lambda: slurm.states(job) == ["COMPLETED"])

    def sql(statement):
        socket = f"--socket={slurm.directory}/mariadb.sock"
        return slurm.run("mariadb", "--no-defaults", socket, "-N", "slurm_acct_db", "-e", statement)

    table, start = f"{CLUSTER}_job_table", f"{began} + seq * 80000 DIV {rows}"
    columns = [line.split()[0] for line in sql(f"SHOW COLUMNS FROM {table}").splitlines()]
    values = {name: f"`{name}`" for name in columns if name != "job_db_inx"} | {
        "id_job": f"{FIRST_ID} + seq",
        "job_name": "CONCAT('job', seq MOD 500)",
        "state": f"ELT(1 + seq MOD {len(STATES)}, {', '.join(map(str, STATES))})",
        **dict.fromkeys(["time_submit", "time_eligible"], f"{start} - 60"),
        "time_start": start,
        "time_end": f"{start} + 600",
    }
    sql(
        f"INSERT INTO {table} (`{'`, `'.join(values)}`) SELECT {', '.join(values.values())} "
        f"FROM {table}, seq_0_to_{rows - 1} WHERE id_job = {job}"
    )


def report_some(server, count, rows, began):
    for number in range(0, rows, rows // count):
        started_at = datetime.fromtimestamp(began + number * 80_000 // rows + 30, UTC)
        environment = {"slurm_job_id": str(FIRST_ID + number), "slurm_cluster_name": CLUSTER}
        body = {"nodes": "n[1-2]", "started_at": started_at.isoformat(), "environment": environment}
        server.post(f"runs/trainer-{number}/attempts/", body).raise_for_status()


def peak_mebibytes(process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def sync(server, *options):
    started = time.perf_counter()
    command = [sys.executable, "-m", "trainkeep", "slurm", "sync", *options]
    with subprocess.Popen(command, env=server.env, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.read().strip()
        usage = os.wait4(process.pid, 0)[2]
    seconds, memory = time.perf_counter() - started, usage.ru_maxrss / 1024
    print(f"sync {' '.join(options)}: {seconds:.1f} s, {memory:.0f} MiB. {said}", flush=True)
    return seconds, memory, said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--reported", type=int, default=200, help="jobs that a trainer reported")
    args = parser.parse_args()
    began = int(time.time()) - 82_000
    with Slurm(2) as slurm, slurm.entered(), tempfile.TemporaryDirectory() as directory:
        fill_accounting(slurm, args.rows, began)
        started = time.perf_counter()
        printed = slurm.run("sacct", "-aXDnP", "--starttime=now-1day").count("\n") + 1
        print(f"sacct alone: {printed:,} rows in {time.perf_counter() - started:.1f} s", flush=True)
        server = Server(directory, env=slurm.env).start()
        try:
            report_some(server, args.reported, args.rows, began)
            sync(server)
            seconds, memory, said = sync(server, "--all-jobs")
            web = max(map(peak_mebibytes, [server.child("web"), *server.child("web").children()]))
            print(f"the web process: {web:.0f} MiB at most")
            sync(server, "--all-jobs")
        finally:
            server.stop()
    is_whole = f"recorded: {args.rows - args.reported + 1:,}" in said
    return 0 if is_whole and seconds < 60 and max(memory, web) < 300 else 1


if __name__ == "__main__":
    sys.exit(main())
