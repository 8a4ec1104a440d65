"""docker-compose.yml and the settings behind TLS. No container engine is needed."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import boto3
import psycopg
import pytest
import redis
import requests

from tests.support import services
from tests.support.paths import ROOT
from tests.support.server import clean_environment
from tests.support.waiting import free_port, wait_until
from tests.trainkeep_site.checkpoints import save

pytestmark = pytest.mark.slow


def compose_config(programs, env_file):
    options = ["--file", ROOT / "docker-compose.yml", "--project-directory", env_file.parent]
    return subprocess.run(
        [programs("docker-compose"), *options, "--profile", "gpu", "config", "--format", "json"],
        env={"PATH": os.environ["PATH"], "HOME": str(env_file.parent)},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def stack(programs, tmp_path):
    """The services as Compose resolves them, with secrets from scripts/make-env."""
    subprocess.run([ROOT / "scripts/make-env", tmp_path / ".env"], check=True)
    with (tmp_path / ".env").open("a") as env:
        env.write("TRAINKEEP_LOG_LEVEL=info\n")
    done = compose_config(programs, tmp_path / ".env")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_the_stack_has_no_secret_of_its_own(programs, tmp_path):
    done = compose_config(programs, tmp_path / ".env")

    assert done.returncode and "run scripts/make-env" in done.stderr


def test_every_lasting_service_is_checked_and_none_is_exposed(stack):
    assert [name for name, s in stack.items() if "test" not in s["healthcheck"]] == ["bucket"]
    assert {port["host_ip"] for s in stack.values() for port in s.get("ports", [])} == {"127.0.0.1"}
    assert stack["gpu-worker"]["profiles"] == ["gpu"]
    assert re.findall(r"^USER (.+)", (ROOT / "Dockerfile").read_text(), re.M) == ["10001"]


class Machine:
    """Runs the stack's commands here. Only addresses and the volume's path are changed."""

    def __init__(self, stack, programs, directory, postgres):
        self.stack, self.programs, self.directory = stack, programs, directory
        seaweed = dict(zip(["8333", "9333", "8080", "8888"], services.seaweed_ports(), strict=True))
        self.ports = {"5432": postgres.port, "6379": free_port(), "8000": free_port(), **seaweed}
        self.processes = {}

    def local(self, text, name):
        text = re.sub(r"\b(postgres|redis|s3)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda m: str(self.ports[m[1]]), text)
        volume = next(iter(self.stack[name].get("volumes", [])), {"source": name})["source"]
        (self.directory / volume).mkdir(exist_ok=True)
        return re.sub(r"(?<![\w/])/data$", str(self.directory / volume), text)

    def environment(self, name):
        named = {k: self.local(v, name) for k, v in self.stack[name]["environment"].items()}
        return {**clean_environment(), **named}

    def command(self, name, words):
        program, *arguments = (self.local(word, name) for word in words)
        ours = {"python": [sys.executable], "trainkeep": [sys.executable, "-m", "trainkeep"]}
        return [*(ours.get(program) or [self.programs(program)]), *arguments]

    def run(self, name, words, **more):
        env = {**self.environment(name), **more}
        return subprocess.run(self.command(name, words), env=env, capture_output=True, text=True)

    def start(self, name):
        entrypoint = self.stack[name].get("entrypoint") or []
        with (self.directory / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                self.command(name, [*entrypoint, *self.stack[name]["command"]]),
                env=self.environment(name),
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )

    def await_healthy(self, name):
        def healthy():
            ended = name in self.processes and self.processes[name].poll() is not None
            assert not ended, (self.directory / f"{name}.log").read_text()
            return self.run(name, self.stack[name]["healthcheck"]["test"][1:]).returncode == 0

        wait_until(healthy, what=f"{name} to be healthy")

    def stop(self):
        for name, process in reversed(self.processes.items()):
            process.kill() if name == "s3" else process.terminate()
            process.wait()


@pytest.fixture
def machine(stack, programs, tmp_path, postgres):
    database = urlsplit(stack["web"]["environment"]["DATABASE_URL"])
    image = stack["postgres"]["environment"]
    assert (database.username, database.password) == (
        image["POSTGRES_USER"],
        image["POSTGRES_PASSWORD"],
    )
    # The image makes a database named after its user.
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {image['POSTGRES_USER']}")
    running = Machine(stack, programs, tmp_path, postgres)
    yield running
    running.stop()


def test_the_commands_and_environment_of_the_stack_verify_a_checkpoint_in_s3(machine, tmp_path):
    machine.start("redis")
    machine.start("s3")
    for name in ("postgres", "redis", "s3"):
        machine.await_healthy(name)
    wait_until(lambda: machine.run("bucket", machine.stack["bucket"]["command"]).returncode == 0)
    # All at once, as Compose does: they must not trip over each other's migrations.
    for name in ("web", "worker", "gpu-worker", "beat"):
        machine.start(name)
    for name in ("web", "worker", "gpu-worker", "beat"):
        machine.await_healthy(name)

    # Docker hands its proxy settings to every container.
    proxied = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    check = machine.run("web", machine.stack["web"]["healthcheck"]["test"][1:], **proxied)
    assert check.returncode == 0, check.stderr

    env = machine.environment("web")
    boto3.client(
        "s3",
        endpoint_url=env["AWS_ENDPOINT_URL"],
        aws_access_key_id=env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=env["AWS_SECRET_ACCESS_KEY"],
        region_name=env["AWS_DEFAULT_REGION"],
    ).upload_file(save(tmp_path / "1") / "model.safetensors", "checkpoints", "1/model.safetensors")
    token = machine.run(
        "web", ["trainkeep", "token", "create", "t", "--role", "trainer"]
    ).stdout.strip()
    trainer = requests.Session()
    trainer.headers["Authorization"] = f"Bearer {token}"
    api = f"{env['TRAINKEEP_PUBLIC_URL']}/api/v1"
    trainer.post(f"{api}/checkpoints/", json={"run": "r", "step": 1, "uri": "s3://checkpoints/1"})

    chosen = wait_until(lambda: trainer.get(f"{api}/runs/r/resume/").json()["checkpoint"])
    assert (chosen["step"], chosen["status"]) == (1, "verified")
    doctor = machine.run(
        "web", ["trainkeep", "doctor", "database", "broker", "workers", "beat", "storage"]
    )
    assert doctor.returncode == 0 and "PostgreSQL" in doctor.stdout, doctor.stdout
    commands = redis.Redis.from_url(env["REDIS_URL"]).info("commandstats")
    assert {"cmdstat_lpush", "cmdstat_brpop"} <= set(commands)
    assert (
        requests.get(f"{env['AWS_ENDPOINT_URL']}/checkpoints/1/model.safetensors").status_code
        == 403
    )
    trainer.close()
    lines = map(json.loads, (tmp_path / "web.log").read_text().splitlines())
    written = [line for line in lines if line.get("method") == "POST"]
    assert [(line["path"], line["status_code"]) for line in written] == [
        ("/api/v1/checkpoints/", 201)
    ]


def manage(tmp_path, *arguments):
    env = {"TRAINKEEP_DATA_DIR": str(tmp_path), "TRAINKEEP_PUBLIC_URL": "https://trainkeep.example"}
    done = subprocess.run(
        [sys.executable, ROOT / "manage.py", *arguments],
        env={**clean_environment(), **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_deployment_check_is_clean_behind_tls(tmp_path):
    manage(tmp_path, "check", "--deploy", "--fail-level", "WARNING")


def test_the_migrations_match_the_models(tmp_path):
    manage(tmp_path, "makemigrations", "--check", "--dry-run")
