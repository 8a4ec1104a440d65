"""How recipes are read and run. The commands here are real, but most need no torch."""

import json
import shutil
import sys
import textwrap
import types

import psutil
import pytest

from tests.client.drill import lab
from trainkeep_site.core.config import ConfigError
from workers.drills.recipes import load_recipes


def python(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *arguments]


@pytest.fixture
def checkpoint(bench, healthy):
    return bench.register(healthy)


def test_a_recipe_gets_a_copy_a_scratch_directory_no_shell_and_no_secrets(
    bench, healthy, monkeypatch
):
    monkeypatch.setenv("DATABASE_URL", "sqlite://")
    for name in ("TRAINKEEP_TOKEN", "AWS_SECRET_ACCESS_KEY", "NEW_KIND", "WANTED"):
        monkeypatch.setenv(name, "x")
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], os.getcwd(), [*os.environ]]))"
    bench.recipe(python(show, "{checkpoint}", "{scratch}", "{run}"), pass_env=["WANTED"])
    run = "a b; $(touch x) {step}"

    drill = bench.drill(bench.register(healthy, run=run))

    (staged, scratch, named), directory, names = json.loads(drill["runs"][0]["log"])
    assert staged.startswith(str(bench.scratch)) and staged.endswith("/step-4")
    assert (scratch, named) == (directory, run)
    assert "WANTED" in names
    assert not {"DATABASE_URL", "TRAINKEEP_TOKEN", "AWS_SECRET_ACCESS_KEY", "NEW_KIND"} & {*names}
    assert (drill["status"], drill["code"]) == ("inconclusive", "recipe")


def test_in_place_hands_over_the_checkpoint_itself(bench, checkpoint, healthy):
    bench.recipe(["echo", "{checkpoint}"], in_place=True)
    assert bench.drill(checkpoint)["runs"][0]["log"].strip() == str(healthy.path)


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        (["no-such-program"], "recipe", "no-such-program"),
        (python("import apex"), "recipe", "No module named 'apex'"),
        (python("import os; os.write(os.open('/dev/full', 1), b'x')"), "disk_full", "disk"),
        (python("raise RuntimeError('CUDA out of memory.')"), "out_of_memory", "memory"),
        (python("import os; os.kill(os.getpid(), 9)"), "recipe", "signal 9"),
    ],
)
def test_trouble_on_the_worker_is_not_the_checkpoints_fault(bench, checkpoint, command, code, said):
    bench.recipe(command)
    drill = bench.drill(checkpoint)
    assert (drill["status"], drill["code"], drill["incident"]) == ("inconclusive", code, None)
    assert said in drill["summary"]
    assert bench.get("runs/toy-run/resume/")["checkpoint"]["id"] == checkpoint


def test_a_checkpoint_that_does_not_fit_the_scratch_disk_is_not_copied(
    bench, checkpoint, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    assert bench.drill(checkpoint)["code"] == "disk_full"


def test_the_time_limit_ends_even_a_child_that_ignores_signals_in_its_own_session(
    bench, checkpoint
):
    child = "setsid sh -c 'trap \"\" TERM; echo $$; sleep 600' & wait"
    bench.recipe(["sh", "-c", child], time_limit="2s")
    drill = bench.drill(checkpoint)
    assert (drill["status"], drill["code"]) == ("inconclusive", "time_limit")
    pid = int(drill["runs"][0]["log"].split()[0])
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_script_that_crashes_on_a_missing_layer_names_it(bench):
    (saved,) = lab.train(bench.storage, "--damage=layer")
    bench.recipe([*lab.SCRIPT, "--strict"])
    drill = bench.drill(bench.register(saved))
    assert drill["status"] == "failed"
    assert drill["result"]["findings"][0]["tensor"] == "block.linear2.weight"


def test_a_long_log_keeps_its_ends_and_loses_its_secrets(bench, checkpoint):
    bench.recipe(
        python("print('first'); print('x\\n' * 200_000); print('password=hunter2hunter2')")
    )
    log = bench.drill(checkpoint)["runs"][0]["log"]
    assert log.startswith("first") and "password" in log and "hunter2" not in log
    assert len(log) < 70_000


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('command = "train.py > log"', "without a shell"),
        ('command = "train.py {chekpoint}"', "{chekpoint} is not one of"),
        ('command = "train.py \'a"', "quotation"),
        ("command = []", "command must be"),
        ('command = "x"\ntimelimit = 3', "unknown key 'timelimit'"),
        ('command = "x"\ntime_limit = "soon"', "soon"),
        ('command = "x"\nsteps = 2', "steps must lie between 3"),
        ('command = "x"\nin_place = "yes"', "true or false"),
        ('command = "x"\nignore = ["loss"]', "cannot ignore 'loss'"),
    ],
)
def test_a_wrong_recipe_is_refused_by_name(tmp_path, monkeypatch, table, problem):
    (tmp_path / "config").write_text(f"[recipes.llama]\n{table}")
    monkeypatch.setenv("TRAINKEEP_CONFIG", str(tmp_path / "config"))
    with pytest.raises(ConfigError, match="recipe 'llama'") as refused:
        load_recipes()
    assert problem in str(refused.value)
