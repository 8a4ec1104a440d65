"""Real PostgreSQL, Redis and S3 servers on loopback, which a test may stop and start again."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import psycopg
import redis

from tests.support.paths import ROOT
from tests.support.waiting import free_port, wait_until

TOOLS = ROOT / ".tools" / "bin"


class NotInstalled(Exception):
    pass


def find_program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([str(TOOLS), *map(str, debian), os.environ["PATH"]])
    if found := shutil.which(name, path=path):
        return found
    raise NotInstalled(f"needs {name}, on PATH or in .tools/bin")


class Service:
    """A context manager. Its data outlives `stop()` and `start()`."""

    program = None
    stop_signal = signal.SIGTERM
    user = None

    def __init__(self):
        self.executable = find_program(self.program)
        self.directory = Path(tempfile.mkdtemp(prefix=f"trainkeep-{self.program}-"))
        self.port = free_port()
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("a") as log:
            self.process = subprocess.Popen(
                [self.executable, *self.arguments()],
                cwd=self.directory,
                env={**os.environ, **self.env},
                stdout=log,
                stderr=log,
                user=self.user,
            )
        wait_until(lambda: self.process.poll() is not None or self.answers(), what=self.program)
        assert self.process.poll() is None, log_path.read_text()[-4000:]
        return self

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None


class Postgres(Service):
    program = "postgres"
    stop_signal = signal.SIGINT  # "Fast" shutdown: it does not wait for clients to leave.
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    env = {}

    def __init__(self):
        super().__init__()
        self.url = f"postgresql://trainkeep@127.0.0.1:{self.port}/postgres"
        if self.user:
            shutil.chown(self.directory, self.user)
        subprocess.run(
            [find_program("initdb"), "-Ddata", "-Utrainkeep", "-Atrust", "-EUTF8", "--no-sync"],
            cwd=self.directory,
            user=self.user,
            check=True,
            capture_output=True,
        )

    def arguments(self):
        return ["-Ddata", f"-p{self.port}", "-h127.0.0.1", "-k", ""]

    def answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True

    def create_database(self, name=None):
        """The URL of a new, empty database."""
        name = name or f"db_{uuid.uuid4().hex}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"


class Redis(Service):
    program = "redis-server"
    env = {}

    def __init__(self):
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None)

    def arguments(self):
        return ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def answers(self):
        with contextlib.suppress(redis.RedisError):
            return self.client.ping()


class S3(Service):
    """SeaweedFS. `env` points boto3 at it; `bucket` exists, and `client` is a boto3 client."""

    program = "weed"
    stop_signal = signal.SIGKILL  # It lingers for ten seconds after SIGTERM.
    bucket = "checkpoints"

    def __init__(self):
        super().__init__()
        self.port, *self._inner_ports = seaweed_ports()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            aws_access_key_id="test",
            aws_secret_access_key="testsecret",
            region_name="us-east-1",
            config=botocore.config.Config(retries={"max_attempts": 0}),
        )

    def arguments(self):
        master, volume, filer = self._inner_ports
        return (
            f"server -dir={self.directory} -ip=127.0.0.1 -ip.bind=127.0.0.1 "
            f"-master.telemetry=false -master.port={master} -volume.port={volume} "
            f"-filer.port={filer} -s3 -s3.port={self.port} -s3.port.iceberg=0 "
            "-master.volumeSizeLimitMB=256 -volume.max=100"
        ).split()

    def answers(self):
        failures = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        with contextlib.suppress(*failures):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key=".ready", Body=b"1" * 4096)

    def upload(self, source, prefix):
        """Copy a file or a directory to `prefix` in the bucket, and return its URI."""
        source = Path(source)
        for path in [source] if source.is_file() else source.rglob("*"):
            if path.is_file():
                key = prefix if path == source else f"{prefix}/{path.relative_to(source)}"
                self.client.upload_file(str(path), self.bucket, key)
        return f"s3://{self.bucket}/{prefix}"


def seaweed_ports():
    """Four free ports. SeaweedFS also listens 10,000 above each."""
    while True:
        ports = random.SystemRandom().sample(range(12000, 22000), 4)
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
                socket.create_server(("127.0.0.1", port + 10000)).close()
            return ports
