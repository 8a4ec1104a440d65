"""At each release, keep its library, what it stored and what it answered, beside its script.

python -m tests.compatibility.record tests/compatibility/release_2_0

The library is that of the last commit.
"""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.paths import ROOT
from tests.support.server import Server

RUN = "kept"


def try_script(release, server, directory, steps, **env):
    return subprocess.run(
        [sys.executable, "client_script.py", directory, str(steps)],
        cwd=release,
        env=server.env | {"TRAINKEEP_RUN": RUN, "TRAINKEEP_NODE": "node1"} | env,
        capture_output=True,
        text=True,
    )


def run_script(release, server, directory, steps, **env):
    done = try_script(release, server, directory, steps, **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def fill(release, server):
    """Returns the routes whose answers must not change."""
    run_script(release, server, server.storage_root / RUN, steps=12)
    server.wait_until(lambda: not server.get("checkpoints/?status=pending").json()["results"])
    newest, _, oldest = server.get("checkpoints/").json()["results"]
    spike = {"title": "Spike", "cause": "numerics", "run": RUN, "suspect_since": newest["saved_at"]}
    incident = server.post("incidents/", spike).json()["id"]
    server.post(f"incidents/{incident}/comments/", {"text": "Rolled back."}).raise_for_status()
    server.post(f"incidents/{incident}/acknowledge/", {}).raise_for_status()
    repeat = server.post("incidents/", {"title": "Loss is high", "run": RUN}).json()["id"]
    server.post(f"incidents/{repeat}/merge/", {"into": incident}).raise_for_status()
    best = {"metric": "accuracy", "mode": "max"}
    server.put(f"runs/{RUN}/aliases/best/", best).raise_for_status()
    drill = server.post(f"checkpoints/{oldest['id']}/drills/", {"kind": "load"}).json()["id"]
    server.wait_until(lambda: server.get(f"drills/{drill}/").json()["status"] == "passed")
    return [
        *("checkpoints/", f"checkpoints/{oldest['id']}/", f"drills/{drill}/"),
        *(f"runs/{RUN}/attempts/", f"runs/{RUN}/resume/", "incidents/?q=显卡"),
        *(f"incidents/{incident}/timeline/", f"incidents/{incident}/taint/", "nodes/"),
        *(f"incidents/?merged_into={incident}", f"runs/{RUN}/aliases/"),
    ]


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    release = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory:
        server = Server(directory, env={"TRAINKEEP_NODE": "worker1"})
        try:
            routes = fill(release, server.start())
            answers = {route: server.get(route) for route in routes}
            assert all(answer.ok for answer in answers.values())
            # Made aside, so that its entry in the audit log names no one's checkout.
            server.command("backup", backup := Path(directory, "backup.tar.gz"))
            shutil.copyfile(backup, release / backup.name)
        finally:
            server.stop()
        database = server.data_dir / "trainkeep.sqlite3"
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM")
        with tarfile.open(release / "data.tar.gz", "w:gz") as archive:
            archive.add(database, f"data/{database.name}", filter=anonymous)
            archive.add(server.storage_root, "storage", filter=anonymous)
    library = ["-9", f"--output={release / 'library.tar.gz'}", "HEAD:client", "trainkeep"]
    subprocess.run(["git", "archive", *library], cwd=ROOT, check=True)
    kept = {"token": server.token, "answers": {key: each.json() for key, each in answers.items()}}
    (release / "answers.json").write_text(json.dumps(kept, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
