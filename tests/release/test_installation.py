"""Both distributions, installed outside the checkout from a wheel and from a git URL.

These take minutes and need a package index, so they run only with TRAINKEEP_TEST_RELEASE=1.
The git URL gives the last commit, not the working tree.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.server import clean_environment
from tests.support.sign_in import assert_static_files_load, signed_in
from tests.support.waiting import free_port, wait_until
from tests.trainkeep_site.checkpoints import save

LOCKED = ["--no-compile", "--constraint", ROOT / "constraints.txt"]

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("TRAINKEEP_TEST_RELEASE"), reason="needs TRAINKEEP_TEST_RELEASE=1"
    ),
    pytest.mark.timeout(1800),
]


class Environment:
    def __init__(self, directory, python=sys.executable):
        self.directory = directory
        self.variables = {k: v for k, v in clean_environment().items() if k != "PYTHONPATH"}
        subprocess.run([python, "-m", "venv", directory / "venv"], check=True)

    def command(self, program, *arguments):
        return [self.directory / "venv/bin" / program, *map(str, arguments)]

    def run(self, *words, check=True, **options):
        done = subprocess.run(
            self.command(*words),
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            text=True,
            **options,
        )
        assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each is built from its source archive, which shows that the archive is whole too."""
    output = tmp_path_factory.mktemp("dist")
    for project in (ROOT, ROOT / "client"):
        subprocess.run([sys.executable, "-m", "build", "--outdir", output, project], check=True)
    return {wheel.name.partition("-")[0]: wheel for wheel in output.glob("*.whl")}


@pytest.fixture(scope="module")
def server_environment(tmp_path_factory):
    """One for both sources: installing torch is most of the time."""
    directory = tmp_path_factory.mktemp("server")
    yield Environment(directory)
    shutil.rmtree(directory / "venv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_server_plays_the_demo_and_serves_its_pages(
    source, wheels, server_environment, tmp_path
):
    outside = server_environment
    outside.run("pip", "uninstall", "--yes", "trainkeep")
    outside.run(
        "pip",
        "install",
        *LOCKED,
        wheels["trainkeep"] if source == "wheel" else f"git+file://{ROOT}",
    )
    port, log = free_port(), tmp_path / "log"
    with log.open("w") as output:
        serve = subprocess.Popen(
            outside.command("trainkeep", "serve", "--demo", "--port", port),
            cwd=tmp_path,
            env=outside.variables,
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: "Ctrl-C" in log.read_text() or serve.poll() is not None, timeout=900)
        told = log.read_text()
        assert serve.poll() is None and "Traceback" not in told and "demo failed" not in told, told

        url = f"http://127.0.0.1:{port}"
        with signed_in(url, re.search(r"with the password (\S+)", told)[1]) as browser:
            drills = browser.get(f"{url}/api/v1/drills/").json()["results"]
            passed = {drill["kind"] for drill in drills if drill["status"] == "passed"}
            assert passed >= {"resume", "double_run"}, told
            assert_static_files_load(browser, url)
        assert "serve" in outside.run("trainkeep", "--help").stdout
    finally:
        serve.terminate()
        serve.wait()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_client_works_alone_on_the_oldest_python(source, wheels, programs, tmp_path):
    outside = Environment(tmp_path, programs("python3.10"))
    from_git = f"git+file://{ROOT}#subdirectory=client"
    outside.run("pip", "install", wheels["trainkeep_client"] if source == "wheel" else from_git)

    installed = outside.run("pip", "list", "--format=freeze").stdout.lower()
    assert not re.search("^(django|celery|torch|boto3)", installed, re.M)
    assert "verify" in outside.run("trainkeep", "--help").stdout
    outside.run("python", "-c", "from trainkeep import *")
    without_torch = outside.run("python", "-c", "import trainkeep; trainkeep.start()", check=False)
    assert "trainkeep.start needs its framework: No module named 'torch'" in without_torch.stderr
    outside.run("python", "-m", "compileall", "-q", *tmp_path.glob("venv/lib/*/*/trainkeep"))
    checkpoint = save(tmp_path / "checkpoint")
    outside.run("trainkeep", "verify", checkpoint)
    os.truncate(checkpoint / "model.safetensors", 100)
    assert outside.run("trainkeep", "verify", checkpoint, check=False).returncode == 1
    log = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
    diagnosis = outside.run("trainkeep", "diagnose", "-", "--json", input=log)
    assert json.loads(diagnosis.stdout)["cause"] == "gpu"
