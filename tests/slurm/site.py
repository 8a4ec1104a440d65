"""A real Slurm and a real server, as a team that uses both sees them."""

import json
import shlex
import sys
from pathlib import Path

from tests.support.server import clean_environment, trainkeep
from tests.support.waiting import wait_until
from trainkeep.times import parse_time

TRAINER = Path(__file__).with_name("trainer.py")


def seconds(text):
    return parse_time(text).timestamp()


class Site:
    def __init__(self, slurm, server):
        self.slurm, self.server = slurm, server
        base = {**clean_environment(), **slurm.env, "TRAINKEEP_URL": server.url}
        base["PATH"] = f"{Path(sys.executable).parent}:{base['PATH']}"
        self.oncall_env = {**base, "TRAINKEEP_TOKEN": server.create_token("oncall")}
        self.trainer_env = {
            **base,
            "TRAINKEEP_TOKEN": server.create_token("trainer"),
            "TRAINKEEP_RESUME_WAIT": "4m",
            "TRAINKEEP_CLOSING_WAIT": "4m",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def trainer(self, style, *options):
        """The command of one task. `style` is `library` or `wrapper`."""
        command = shlex.join([sys.executable, str(TRAINER), style, *map(str, options)])
        if style == "library":
            return command
        return f'trainkeep run --checkpoint-dir "$CHECKPOINTS" --watch -- {command}'

    def submit(self, name, script, nodes, *options, count=None):
        """A job named `name` on `count` of these nodes. Its files go to a folder of that name."""
        home = self.server.storage_root / name
        home.mkdir(exist_ok=True)
        others = ",".join(node for node in self.slurm.nodes if node not in nodes)
        return self.slurm.submit(
            f'export CHECKPOINTS="$PWD/saves$SLURM_ARRAY_TASK_ID"\n{script}',
            *(f"--job-name={name}", f"--nodes={count or len(nodes)}", f"--exclude={others}"),
            *("--open-mode=append", *options),
            env=self.trainer_env,
            cwd=home,
        )

    def journal(self, name, task=""):
        """What the job's first task has done, by its own account: a list for each start."""
        path = self.server.storage_root / name / f"journal{task}"
        starts = []
        for line in path.read_text().splitlines(keepends=True) if path.exists() else []:
            if line.endswith("\n"):
                entry = json.loads(line)
                starts += [[]] if entry["event"] == "training" else []
                starts[-1].append(entry)
        return starts

    def has_reached(self, name, step):
        return any(entry["step"] >= step for start in self.journal(name) for entry in start)

    def output(self, name):
        return "".join(path.read_text() for path in (self.server.storage_root / name).glob("*.out"))

    def wait(self, condition, *names):
        try:
            return wait_until(condition, 500)
        except TimeoutError as error:
            ends = "".join(f"\n{name}: {self.output(name)[-3000:]}" for name in names)
            raise TimeoutError(f"{error}{ends}") from None

    def await_attempt(self, run):
        """The first one, once it is on record. A job does not wait for its reports."""
        self.wait(lambda: self.server.get(f"runs/{run}/attempts/").json().get("results"), run)
        return self.attempts(run)[0]

    def await_end(self, job):
        self.wait(lambda: not self.slurm.is_queued(job))
        self.wait(lambda: not {"RUNNING", "PENDING"} & set(self.slurm.states(job)))

    def sync(self, *options, **how):
        return trainkeep("slurm", "sync", *options, env=self.oncall_env, **how)

    def get(self, path):
        answer = self.server.get(path)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def attempts(self, run):
        """Oldest first."""
        listed = self.get(f"runs/{run}/attempts/")["results"][::-1]
        return [self.get(f"runs/{run}/attempts/{each['id']}/") for each in listed]

    def reasons(self, run):
        return [each["reason"] for each in self.attempts(run)]

    def incidents(self, **query):
        """Those that stand, oldest first."""
        words = "&".join(f"{name}={value}" for name, value in query.items())
        listed = self.get(f"incidents/?{words}")["results"][::-1]
        return [each for each in listed if each["status"] in ("open", "resolved")]

    def faults(self, **query):
        return [(each["cause"], each["nodes"]) for each in self.incidents(**query)]

    def account(self, **query):
        """The incidents in words, with the ends of their logs, for the message of a failed test."""
        lines = []
        for each in self.incidents(**query):
            lines.append(f"{each['occurred_at']} {each['source']}: {each['title']}")
            for log in self.get(f"incidents/{each['id']}/evidence/")["results"]:
                lines.append(self.server.get(f"evidence/{log['id']}/content/").text[-1500:])
        return "\n".join(lines)
