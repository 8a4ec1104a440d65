"""The work of scripts/test-gpu, in the Python that it chose, which may lack trainkeep."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
LIMIT_SECONDS = 8 * 60
# The part of that in which an interrupted test stops its processes.
ENDING_SECONDS = 30


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def missing(requirements):
    # Those with a marker are for older Pythons or other systems.
    names = (re.match(r"[\w.-]+", each)[0] for each in requirements if ";" not in each)
    return [name for name in names if not any(metadata.distributions(name=name))]


def list_commands(folder):
    """The server's commands are entry points, which a bare checkout does not have."""
    commands = project(ROOT)["entry-points"]["trainkeep.commands"]
    lines = ["[trainkeep.commands]", *(f"{name} = {module}" for name, module in commands.items())]
    (info := folder / "trainkeep-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: trainkeep\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))


def environment(device, folder):
    path = [ROOT / "client", ROOT, folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    # Nothing here may report to the user's own server.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TRAINKEEP_")}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TRAINKEEP_TEST_DEVICE": device,
        "OMP_NUM_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",
    }


def run(arguments, env, deadline):
    if (left := deadline - time.monotonic()) <= 0:
        return "not run: the time was up"
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env) as child:
        try:
            return "FAILED" if child.wait(left) else "passed"
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(ENDING_SECONDS - 5)
            child.kill()
            return "FAILED: the time was up"


def main(device):
    began = time.monotonic()
    library = [*project(ROOT / "client")["dependencies"], "pytest"]
    server = [*library, *project(ROOT)["dependencies"]]
    nvml = [*library, *(["nvidia-ml-py"] if device != "cpu" else [])]
    options = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--confcutdir=tests/gpu",
        "--disable-warnings",
    ]
    parts = {
        "saves, resumes, guards, ranks, drills and the self-check": (
            library,
            [*options, "tests/gpu", "--ignore=tests/gpu/test_service.py", "-k", "not nvml"],
        ),
        "NVML": (nvml, [*options, "tests/gpu/test_drills.py", "-k", "nvml"]),
        "beat, the gpu queue and a worker": (server, [*options, "tests/gpu/test_service.py"]),
        "the overhead of a step": (library, ["benchmarks/device_overhead.py", "--device", device]),
    }
    print(f"{sys.executable}, torch {metadata.version('torch')}, on {device}", flush=True)
    outcomes, lacking = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        list_commands(Path(folder))
        env, deadline = environment(device, folder), began + LIMIT_SECONDS - ENDING_SECONDS
        for name, (needs, arguments) in parts.items():
            lacking.update(absent := missing(needs))
            outcomes[name] = "not run" if absent else run(arguments, env, deadline)
    print(f"\nOn {device}, in {time.monotonic() - began:.0f} s:")
    for name, outcome in outcomes.items():
        print(f"  {name}: {outcome}")
    if lacking:
        print(f"This Python lacks {' '.join(sorted(lacking))}.")
        print("Install them with pip, or into a folder on PYTHONPATH with `pip install --target`.")
    if all(each.startswith("not run") for each in outcomes.values()):
        return 2
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
